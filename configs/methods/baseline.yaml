# A plain network, gated on its confidence.
model:
  class_path: humble_lightning.BaselineCNN
  prior_init_args: keep
