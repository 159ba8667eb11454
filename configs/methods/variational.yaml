model:
  class_path: humble_lightning.VariationalCNN
  prior_init_args: keep
