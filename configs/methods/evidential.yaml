model:
  class_path: humble_lightning.EvidentialCNN
  prior_init_args: keep
