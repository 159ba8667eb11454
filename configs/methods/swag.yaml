trainer:
  callbacks+:
    - class_path: humble_lightning.SWAG
      init_args: {samples: 30}
