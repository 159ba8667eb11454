"""Each method's mathematics, in plain PyTorch."""
