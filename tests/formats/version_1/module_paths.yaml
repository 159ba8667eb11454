# lightning.pytorch==2.6.6
seed_everything: 0
trainer:
  accelerator: cpu
  strategy: auto
  devices: auto
  num_nodes: 1
  precision: null
  logger: null
  callbacks:
  - class_path: humble_lightning.callbacks.adversarial.AdversarialTraining
    init_args:
      epsilon: 2/255
      steps: 1
      start: 0
      share: 1.0
      bounds:
      - 0.0
      - 1.0
      mean: 0.0
      std: 1.0
      key: null
  - class_path: humble_lightning.MCDropout
    init_args:
      samples: 3
  fast_dev_run: false
  max_epochs: 2
  min_epochs: null
  max_steps: -1
  min_steps: null
  max_time: null
  limit_train_batches: null
  limit_val_batches: null
  limit_test_batches: null
  limit_predict_batches: null
  overfit_batches: 0.0
  val_check_interval: null
  check_val_every_n_epoch: 1
  num_sanity_val_steps: null
  log_every_n_steps: null
  enable_checkpointing: null
  enable_progress_bar: false
  enable_model_summary: null
  accumulate_grad_batches: 1
  gradient_clip_val: null
  gradient_clip_algorithm: null
  deterministic: null
  benchmark: null
  inference_mode: true
  use_distributed_sampler: true
  profiler: null
  detect_anomaly: false
  barebones: false
  plugins: null
  sync_batchnorm: false
  reload_dataloaders_every_n_epochs: 0
  default_root_dir: null
  enable_autolog_hparams: true
  model_registry: null
model:
  class_path: humble_lightning.BaselineCNN
  init_args:
    num_classes: 10
    in_channels: 1
    image_size:
    - 8
    - 8
    backbone: plain
    widths:
    - 4
    hidden: 8
    dropout: 0.3
    mean: null
    std: null
    lr: 0.02
    optimizer: adam
    schedule: constant
    weight_decay: 0.0
data:
  class_path: humble_lightning.Digits
  init_args:
    flip: false
    shift: 0
    batch_size: 64
    eval_batch_size: 250
    validation: 0.05
    calibration: 0.15
    test: 0.3
    calibration_from: train
    seed: 0
monitor:
  deferral: null
  max_risk: null
  score:
    class_path: humble_lightning.inference.BoundaryDistance
    init_args:
      max_distance: 0.25
      steps: 3
      bounds:
      - 0.0
      - 1.0
  attacks:
  - class_path: humble_lightning.AdaptivePGD
    init_args:
      epsilon: 2/255
      steps: 1
      step_size: null
      norm: linf
      restarts: 1
      random_start: false
      bounds:
      - 0.0
      - 1.0
      mean: 0.0
      std: 1.0
      key: null
      rows: 9
      sweep: null
  output: null
  adapter:
    inputs: 0
    target: 1
    forward: null
    output: null
    check: true
  temperature: false
  conformal:
    coverage: 0.8
    method: aps
    per_class: false
  confidence: 0.95
  shifts:
  - class_path: humble_lightning.evaluation.shifts.Shift
    init_args:
      name: noise
      severities:
      - 4
      mean: 0.0
      std: 1.0
      key: null
  ood:
    class_path: humble_lightning.Scraps
    init_args:
      flip: false
      shift: 0
      batch_size: 64
      eval_batch_size: 250
      validation: 0.1
      calibration: 0.1
      test: 0.2
      calibration_from: train
      seed: 0
  names: null
  name: null
  output_dir: null
  report: false
  trust_split: false
optimizer: null
lr_scheduler: null
ckpt_path: null
