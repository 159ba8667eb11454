data:
  class_path: humble_lightning.FashionMNIST
  prior_init_args: keep
  init_args: {flip: true, shift: 2, validation: 3000, calibration: 3000}
trainer: {max_epochs: 10}
