"""Scores for the gate that need more than the outputs of the draws."""
