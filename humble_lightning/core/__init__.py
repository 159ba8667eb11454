"""Batches, networks, draws and the Predictor, with the contracts of tasks and scores."""
