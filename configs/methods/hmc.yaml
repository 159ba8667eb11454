# For a small network. For a large one add --trainer.callbacks.layers with its last layer, such as [head.3].
trainer:
  callbacks+:
    - class_path: humble_lightning.HMC
      init_args: {samples: 200}
