"""Calibrates a Predictor, and measures it under attacks, shifts and unfamiliar inputs. Plain PyTorch."""

from humble_lightning.evaluation.calibrating import calibrate
from humble_lightning.evaluation.evaluating import evaluate
from humble_lightning.evaluation.results import Results
from humble_lightning.evaluation.shifts import Shift

__all__ = ["Results", "Shift", "calibrate", "evaluate"]
