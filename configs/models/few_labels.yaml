# A small network and strong warping, for tens of handwritten characters. Put it after the data's config.
model:
  init_args:
    backbone: residual
    widths: [16, 32, 64]
    hidden: 0
    dropout: 0.0
    schedule: one_cycle
    lr: 0.01
    weight_decay: 0.01
data:
  init_args: {warp: 1.0, batch_size: 32, validation: 0, calibration: 100, calibration_from: test}
trainer: {max_epochs: -1, max_steps: 600, enable_progress_bar: false}
