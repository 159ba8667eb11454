trainer:
  callbacks+:
    - class_path: humble_lightning.DeepEnsemble
      init_args: {members: 5}
