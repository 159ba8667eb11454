# The residual backbone and its recipe, for any of the CNN modules. Put it after the method's config.
model:
  init_args:
    backbone: residual
    widths: [32, 64, 128]
    hidden: 0
    dropout: 0.0
    optimizer: sgd
    schedule: one_cycle
    lr: 0.1
    weight_decay: 0.0005
mixed_precision: true
