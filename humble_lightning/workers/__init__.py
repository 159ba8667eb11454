"""Ensemble members that train in worker processes, each under a real single-device Trainer.

The parent hands out permits that name a position in training. A worker runs up to its latest permit and only there
reads the next message, so it may lag the parent but never leads it, and a request for a checkpoint is answered at
the parent's own position.
"""
