# The protocol of "Knowing the weights: four Bayesian lenses on uncertainty", with a control and Laplace added.
title: The published CIFAR-10 comparison, reproduced
common:
  config: [cifar10]
  test:
    monitor:
      ood: {class_path: humble_lightning.CIFAR100}
      attacks:
        # Their 0.03 and 0.007 in normalised units.
        - &transfer
          class_path: humble_lightning.TransferPGD
          init_args: {source: "${baseline}", epsilon: 1.54/255, step_size: 0.36/255, steps: 40}
runs:
  # The attacked network itself, for which the same attack is a direct one.
  - name: baseline
    monitor: {deferral: 0}
    test: &direct
      monitor:
        attacks:
          - class_path: humble_lightning.PGD
            init_args: {epsilon: 1.54/255, step_size: 0.36/255, steps: 40}
  - {name: baseline + confidence, fit_of: baseline, test: *direct, monitor: {deferral: 0.25}}
  - {name: baseline + boundary distance, fit_of: baseline, config: [boundary_distance], test: *direct, monitor: {deferral: 0.25}}

  # Gated on confidence, the default, and put through everything that the study left open.
  - name: control
    test: &everything
      monitor:
        shifts:
          - {class_path: humble_lightning.Shift, init_args: {name: noise, severities: [2]}}
          - {class_path: humble_lightning.Shift, init_args: {name: blur, severities: [3]}}
        attacks:
          - *transfer
          - class_path: humble_lightning.PGD
            init_args: {epsilon: 1.54/255, steps: 10, rows: 1000, sweep: [8/255]}
          - class_path: humble_lightning.AdaptivePGD
            init_args: {epsilon: 1.54/255, steps: 10, rows: 1000}
  - {name: MC dropout, fit_of: control, config: [mc_dropout], test: *everything}
  - {name: Laplace, fit_of: control, config: [laplace], test: *everything}
  - {name: ensemble, config: [ensemble], test: *everything}
  - name: SWAG
    trainer: {callbacks+: [{class_path: humble_lightning.SWAG, init_args: {start: 10}}]}
    test: *everything
  - {name: variational, config: [variational], test: *everything}
  - {name: multi-head, config: [multi_head], test: *everything}
  - {name: evidential, config: [evidential], test: *everything}

  # The same checkpoints under the published scores.
  - {name: MC dropout + variance, fit_of: control, config: [mc_dropout], test: &variance {monitor: {score: variance}}}
  - {name: Laplace + variance, fit_of: control, config: [laplace], test: *variance}
  - {name: ensemble + variance, fit_of: ensemble, test: *variance}
  - {name: SWAG + variance, fit_of: SWAG, test: *variance}
  - {name: variational + variance, fit_of: variational, test: *variance}
  - {name: multi-head + variance, fit_of: multi-head, test: *variance}
  - {name: evidential + vacuity, fit_of: evidential, test: {monitor: {score: vacuity}}}

  # The remaining scores, on one set of draws.
  - {name: ensemble + entropy, fit_of: ensemble, test: {monitor: {score: entropy}}}
  - {name: ensemble + mutual information, fit_of: ensemble, test: {monitor: {score: mutual_information}}}
