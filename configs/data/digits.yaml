# scikit-learn's handwritten digits. No download.
data:
  class_path: humble_lightning.Digits
  prior_init_args: keep
  init_args: {validation: 0.05, calibration: 0.15, test: 0.3}
trainer: {max_epochs: 15, log_every_n_steps: 10}
