"""One file for each kind of prediction."""
