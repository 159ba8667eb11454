trainer:
  callbacks+:
    - class_path: humble_lightning.SNGP
      init_args: {samples: 30}
