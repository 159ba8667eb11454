# Your own .npz with MedMNIST's keys. Add --data.path FILE.
data:
  class_path: humble_lightning.NPZ
  prior_init_args: keep
trainer: {max_epochs: 20}
