title: Six ways to defer on handwritten digits
common:
  config: [digits]
  model: {init_args: {widths: [16, 32], hidden: 64, lr: 0.005}}
  test:
    monitor:
      shifts: [{class_path: humble_lightning.Shift, init_args: {name: noise, severities: [4]}}]
      attacks:
        - &transfer
          class_path: humble_lightning.TransferPGD
          init_args: {source: "${baseline}", epsilon: 20/255, steps: 10}
        - &adaptive
          class_path: humble_lightning.AdaptivePGD
          init_args: {epsilon: 20/255, steps: 5, rows: 100}
runs:
  # The source of the transferred attack, which cannot be its target too.
  - {name: baseline, monitor: {deferral: 0}, test: {monitor: {attacks: [*adaptive]}}}
  - {name: control}
  - {name: MC dropout, config: [mc_dropout]}
  - {name: ensemble, config: [ensemble]}
  - {name: SWAG, config: [swag]}
  - {name: variational, config: [variational]}
