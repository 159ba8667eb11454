title: Every kind of test, on handwritten digits
common:
  config: [digits]
  data: {init_args: {calibration: 0.25}}
  model: {init_args: {widths: [16, 32], hidden: 64, lr: 0.005}}
runs:
  - {name: source, monitor: {deferral: 0}}
  - name: control
    test: &everything
      monitor:
        temperature: true
        conformal: {coverage: 0.95}
        # Any second data set will do: --monitor.ood FOLDER, or an .npz with `images`.
        ood: {class_path: humble_lightning.Scraps, init_args: {test: 0.75}}
        shifts: [noise, blur, contrast, rotation, jpeg]
        attacks:
          - class_path: humble_lightning.TransferPGD
            init_args: {source: "${source}", epsilon: 24/255, steps: 10, sweep: [12/255, 48/255]}
          - class_path: humble_lightning.PGD
            init_args: {epsilon: 24/255, steps: 10, restarts: 2, sweep: [12/255, 48/255], rows: 200}
          - class_path: humble_lightning.AdaptivePGD
            init_args: {epsilon: 24/255, steps: 10, sweep: [12/255, 48/255], rows: 200}
          - class_path: humble_lightning.AdaptivePGD
            init_args: {epsilon: 0.75, norm: l2, steps: 10, rows: 200}
  - {name: control with a risk bound, fit_of: control, monitor: {max_risk: 0.02}, test: *everything}
  - {name: boundary distance, fit_of: control, config: [boundary_distance], test: *everything}
  - {name: Laplace, fit_of: control, config: [laplace], test: *everything}
  - {name: ensemble, config: [ensemble], test: *everything}
  - {name: multi-head, config: [multi_head], test: *everything}
  - {name: evidential, config: [evidential], test: *everything}
  - name: adversarially trained
    trainer: {callbacks+: [{class_path: humble_lightning.AdversarialTraining, init_args: {epsilon: 24/255}}]}
    test: *everything
