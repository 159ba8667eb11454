# A small vision transformer, pretrained on ImageNet-21k, and a recipe to fine-tune it in batches of about 32. Needs timm.
model:
  init_args:
    backbone: timm/vit_small_patch16_224.augreg_in21k_ft_in1k
    fixed_size: 128
    hidden: 0
    dropout: 0.0
    schedule: one_cycle
    warm_up: 0.1
    lr: 0.00015
    weight_decay: 0.01
mixed_precision: true
