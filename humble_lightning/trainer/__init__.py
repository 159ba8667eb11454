"""What the callbacks, modules and workers share in dealing with a Trainer: its data, ranks, checkpoints and seeds."""
