trainer:
  callbacks+:
    - class_path: humble_lightning.SGMCMC
      init_args: {samples: 12}
