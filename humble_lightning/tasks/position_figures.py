"""How classes at positions are measured. The metrics are imported late, since a deployed Predictor needs none."""

import functools
import math

from torch import Tensor

from humble_lightning.core.labels import IGNORED
from humble_lightning.core.task import Measures, Prediction
from humble_lightning.tasks.probabilities import of_class


def measures(prediction: Prediction, target: Tensor) -> Measures:
    """The metrics over all labelled positions."""
    from humble_lightning.metrics.positions import ErrorDetection, PositionCalibrationError, PositionMean

    counted = (target != IGNORED).flatten(1)
    right = (prediction.label == target).flatten(1)
    of_target = of_class(prediction.log_probs, target).flatten(1)
    brier = (2 * prediction.log_probs).exp_().sum(1).flatten(1) - 2 * of_target.exp() + 1
    doubt = -of_class(prediction.log_probs, prediction.label).flatten(1).expm1()
    return {
        "accuracy": (PositionMean, right.float(), counted),
        "nll": (functools.partial(PositionMean, math.inf), -of_target, counted),
        "brier": (functools.partial(PositionMean, 2.0), brier, counted),
        "ece": (PositionCalibrationError, prediction.confidence.flatten(1), right, counted),
        "error_auroc": (ErrorDetection, doubt, right, counted),
    }


def set_measures(coverage: Tensor, sizes: Tensor, target: Tensor, bounds_misses: bool) -> Measures:
    """From each row's ``coverage``, and the size of the set at each position."""
    from humble_lightning.metrics.deferral import MeanShare
    from humble_lightning.metrics.positions import PositionMean

    counted = (target != IGNORED).flatten(1)
    found: Measures = {"set_coverage": (MeanShare, coverage)}
    if bounds_misses:
        found["missed"] = (MeanShare, 1 - coverage)
    return found | {"set_size": (functools.partial(PositionMean, math.inf), sizes.flatten(1).float(), counted)}
