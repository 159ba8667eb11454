trainer:
  callbacks+:
    - class_path: humble_lightning.Laplace
      init_args: {samples: 100}
