# The published comparison's data, deferral and attack, with a better network.
title: CIFAR-10 with a residual network, and with adversarial training
common:
  config: [cifar10]
runs:
  # As in the published study, which shares these fits when both have one --output.
  - name: baseline
    monitor: {deferral: 0}
  - name: control
    test: &everything
      monitor:
        temperature: true
        ood: {class_path: humble_lightning.CIFAR100}
        attacks:
          - class_path: humble_lightning.TransferPGD
            init_args: {source: "${baseline}", epsilon: 1.54/255, step_size: 0.36/255, steps: 40}
          - class_path: humble_lightning.PGD
            init_args: {epsilon: 1.54/255, steps: 10, rows: 1000, sweep: [8/255]}
          - class_path: humble_lightning.AdaptivePGD
            init_args: {epsilon: 1.54/255, steps: 10, rows: 1000}

  - name: residual
    config: [residual]
    model: {init_args: {widths: [48, 96, 192]}}
    data: &held_out {init_args: {batch_size: 128, validation: 1000}}
    test: *everything
  - {name: residual + Laplace, fit_of: residual, config: [laplace], test: *everything}

  # Narrower and shorter, with and without attacked batches.
  - {name: small residual, config: [residual], data: *held_out, trainer: {max_epochs: 10}, test: *everything}
  - name: robust
    config: [residual]
    data: *held_out
    trainer:
      max_epochs: 10
      callbacks+: [{class_path: humble_lightning.AdversarialTraining, init_args: {epsilon: 2/255, start: 3}}]
    test: *everything
