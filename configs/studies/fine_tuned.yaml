# The published comparison's data and deferral, with a pretrained network. It downloads 88 MB of weights.
title: CIFAR-10 with a pretrained transformer
runs:
  - name: ViT-S/16
    config: [cifar10, vit]
    data: {init_args: {batch_size: 32, shift: 2, validation: 250, eval_batch_size: 50}}
    # Less than a third of one pass over the training images, in parts that can be resumed.
    trainer: {max_epochs: 5, limit_train_batches: 90, gradient_clip_val: 1.0}
    monitor: {temperature: true}
