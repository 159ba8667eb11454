model:
  class_path: humble_lightning.MultiHeadCNN
  prior_init_args: keep
