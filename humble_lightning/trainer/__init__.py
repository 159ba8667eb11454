"""What is read from a Trainer: its data, ranks, checkpoints and steps."""
