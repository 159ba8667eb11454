trainer:
  callbacks+:
    - class_path: humble_lightning.AdversarialTraining
      init_args: {epsilon: 2/255}
