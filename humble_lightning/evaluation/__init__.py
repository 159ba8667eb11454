"""Runs a Predictor under several conditions and records the outcome. Nothing here imports Lightning."""

from humble_lightning.evaluation.conditions import Condition, conditions_for
from humble_lightning.evaluation.evaluator import Evaluator
from humble_lightning.evaluation.results import Results
from humble_lightning.evaluation.shifts import Shift

__all__ = ["Condition", "Evaluator", "Results", "Shift", "conditions_for"]
