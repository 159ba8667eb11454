# All 50,000 training images; 2,000 test images calibrate, and 8,000 evaluate.
data:
  class_path: humble_lightning.CIFAR10
  prior_init_args: keep
  init_args: {flip: true, shift: 4, validation: 0, calibration: 2000, calibration_from: test}
trainer: {max_epochs: 20}
