# UCI concrete strength. Add --data.path FILE; for a standard split, --data.test_rows FILE --data.fold N too.
data:
  class_path: humble_lightning.CSV
  prior_init_args: keep
  init_args: {target: strength, validation: 0, calibration: 0.1, batch_size: 128}
model:
  class_path: humble_lightning.TabularMLP
  prior_init_args: keep
  init_args: {hidden: [256, 256], dropout: 0.2, lr: 0.01, schedule: one_cycle, weight_decay: 0.01}
trainer:
  max_epochs: 200
  callbacks+:
    - class_path: humble_lightning.MCDropout
