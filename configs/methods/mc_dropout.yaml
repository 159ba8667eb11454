trainer:
  callbacks+:
    - class_path: humble_lightning.MCDropout
      init_args: {samples: 50}
