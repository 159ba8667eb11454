title: Whether the heads of a multi-head network stay apart
common:
  config: [cifar10, multi_head]
  model: {init_args: {widths: [8, 16, 32], hidden: 64}}
  trainer: {max_epochs: 8}
  monitor: {score: variance}
runs:
  - {name: own hidden layers}
  - {name: linear heads, model: {init_args: {share_hidden: true}}}
