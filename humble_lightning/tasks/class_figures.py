"""How classification is measured. The metrics are imported late: that is slow, and a deployed Predictor needs none."""

import functools
import math
from typing import Any

from torch import Tensor

from humble_lightning.core.aims import Costs
from humble_lightning.core.task import Measures, Prediction
from humble_lightning.core.trees import Rows
from humble_lightning.tasks.probabilities import is_class

DIAGRAM_BINS = 15
#: A class's share is misjudged if its mean probability is off by this factor, and by this many standard errors.
SHARE_FACTOR = 1.5
SHARE_ERRORS = 5


def measures(prediction: Prediction, target: Tensor, costs: Costs | None, missing: str | None) -> Measures:
    """The metrics of one label a row, of its sets and of its costs."""
    from humble_lightning import metrics
    from humble_lightning.metrics.classification import Cost, Missed, Overconfidence

    probs = prediction.probs
    log_loss = functools.partial(metrics.NegativeLogLikelihood, log=True)
    classwise = functools.partial(metrics.ClasswiseCalibrationError, num_classes=probs.shape[1])
    found: Measures = {
        "accuracy": (metrics.Accuracy, probs, target),
        "nll": (log_loss, prediction.log_probs, target),
        "brier": (metrics.BrierScore, probs, target),
        "ece": (metrics.ExpectedCalibrationError, probs, target),
        "overconfidence": (Overconfidence, probs, target),
        "ece_equal_mass": (functools.partial(metrics.ExpectedCalibrationError, binning="mass"), probs, target),
        "ece_classwise": (classwise, probs, target),
    }
    if (unscaled := prediction.unscaled_log_probs) is not None:
        found["ece_unscaled"] = (metrics.ExpectedCalibrationError, unscaled.exp(), target)
        found["nll_unscaled"] = (log_loss, unscaled, target)
    if prediction.label_set is not None:
        found["set_coverage"] = (metrics.SetCoverage, prediction.label_set, target)
        found["set_size"] = (metrics.SetSize, prediction.label_set)
    if prediction.draws is not None:
        found["draws"] = (Cost, prediction.draws.float())
    if missing:
        counted = target == 1 if missing == "positives" else slice(None)
        found["missed"] = (Missed, prediction.label_set[counted], target[counted])
    if costs:
        said = is_class(probs, prediction.label).float().where(prediction.label[:, None] >= 0, math.nan)
        found["accuracy"] = (metrics.Accuracy, said, target)
        # Without a cost of deferral, it is the mean over the answered rows.
        paid = probs.new_tensor(costs.errors)[target, prediction.label]
        review = math.nan if costs.deferral is None else costs.deferral
        found["cost"] = (Cost, paid.masked_fill(prediction.deferred, review))
    return found


def row_values(prediction: Prediction, target: Tensor) -> Rows:
    """The few numbers that are kept for each row."""
    from humble_lightning.metrics.classification import brier_losses, log_losses

    rows = {
        "error": (prediction.label != target).float(),
        "nll": log_losses(prediction.log_probs, target),
        "brier": brier_losses(prediction.probs, target),
        "target": target,
        **{name: getattr(prediction, name) for name in ("label", "confidence", "aleatoric", "epistemic")},
    }
    if prediction.label_set is not None:
        rows["covered"] = prediction.label_set.gather(1, target[:, None])[:, 0]
    return rows


def reliability(rows: Rows) -> dict[str, Any]:
    """The accuracy in each bin of the label's confidence."""
    from humble_lightning.metrics.calibration import bin_sums

    valid = ~rows["confidence"].isnan()
    right = rows["error"][valid, None] == 0
    sums = bin_sums(rows["confidence"][valid, None], right, DIAGRAM_BINS)[:, 0]
    count, confidence, hits, _ = sums[:, sums[0] > 0]
    return {
        "stated": (confidence / count).tolist(),
        "hits": hits.tolist(),
        "rows": count.tolist(),
        "axes": ["Confidence", "Accuracy"],
    }


def misjudged_share(sums: Tensor) -> tuple[int, float, float] | None:
    """The class whose mean probability is furthest from its share of the rows, with both. ``None`` if none is far.

    Args:
        sums: Those of ``ClasswiseCalibrationError``.
    """
    rows, stated, actual, squares = sums.sum(2)
    factors = (stated.clamp(min=1) / actual.clamp(min=1)).log().abs()
    is_shown = (stated - actual).abs() > SHARE_ERRORS * (squares + 1).sqrt()
    factor, label = (factors * is_shown).max(0)
    if factor <= math.log(SHARE_FACTOR):
        return None
    return int(label), float(stated[label] / rows[label]), float(actual[label] / rows[label])


def beats_chance(rows: Rows, classes: int) -> bool:
    """By its accuracy; or, since always naming the commonest class is hard to beat, by telling the classes apart."""
    from humble_lightning.metrics.detection import auroc
    from humble_lightning.metrics.intervals import Z, rate_estimate

    target = rows["target"]
    counts = target.bincount()
    right = rows["error"] == 0
    if rate_estimate(int(right.sum()), len(target)).low > float(counts.max()) / len(target):
        return True
    if classes == 2:
        return auroc(rows["confidence"].where(rows["label"] == 1, 1 - rows["confidence"]), target == 1).low > 0.5
    # Against the shares of the classes, and against labels that are as common but have nothing to do with the rows.
    gains = (-(counts / len(target)).log()[target] - rows["nll"]).nan_to_num(0)
    said = rows["label"].clamp(min=0).bincount(minlength=classes) / len(target)
    surprises = (right.double() - said[target]) / counts[target]
    return any(bool(each.sum() > 1.5 * Z * (each.var() * len(each)).sqrt()) for each in (gains, surprises))
