# Your own table, with a small network for it. Add --data.path FILE --data.target COLUMN.
data:
  class_path: humble_lightning.CSV
  prior_init_args: keep
  init_args: {validation: 0.05, calibration: 0.15}
model:
  class_path: humble_lightning.TabularMLP
  prior_init_args: keep
  init_args: {lr: 0.01, schedule: one_cycle, weight_decay: 0.01}
trainer: {max_epochs: 100}
