# A pretrained ResNet-18 and a recipe to fine-tune it, for any of the CNN modules. Needs timm.
# --model.backbone takes another of timm's hub names, or a folder. Transformers usually need a lower --model.lr.
model:
  init_args:
    backbone: timm/resnet18.a1_in1k
    min_size: 128
    hidden: 0
    dropout: 0.2
    schedule: one_cycle
    lr: 0.001
    weight_decay: 0.01
mixed_precision: true
