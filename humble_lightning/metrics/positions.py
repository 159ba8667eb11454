"""Metrics over positions, such as pixels, tokens or labels. Their intervals count rows, since a row's err together.

Each keeps its sums apart for a fixed number of groups of rows, and so needs constant memory. The interval is that of
the delete-a-group jackknife (Kott, 2001). Every tensor that they take has the shape ``(rows, positions)``.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any, Literal, override

import torch
from scipy.special import stdtrit
from torch import Tensor

from humble_lightning.metrics.base import Estimator, joined, tied_groups
from humble_lightning.metrics.calibration import equal_width_bins
from humble_lightning.metrics.intervals import TAIL, Estimate, rate_estimate

GROUPS = 32
CALIBRATION_BINS = 15
#: Doubts are ranked by their logarithm, in steps of 0.5% down to e⁻²⁰.
DOUBT_BINS = 4000
LEAST_LOG_DOUBT = -20


class Pooled(Estimator):
    """A function of sums over rows. ``update`` takes ``units``: a number for each row, which decides its group.

    Args:
        shape: Of the sums.
        highest: The most that the value can be. The least is 0.
    """

    sums: Tensor
    rows: Tensor

    def __init__(self, shape: Sequence[int], highest: float = 1.0, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.highest = highest
        self.add_state("sums", torch.zeros(GROUPS, *shape, dtype=torch.float64), "sum")
        self.add_state("rows", torch.zeros(GROUPS, dtype=torch.int64), "sum")

    def value_of(self, sums: Tensor) -> Tensor:
        """One value for each entry along the first axis."""
        raise NotImplementedError

    def _add(self, units: Tensor, *histograms: tuple[Tensor, Tensor | None]) -> None:
        """Takes a slot for each position, -1 for none, and perhaps a weight: one such pair for each row of the sums."""
        groups = units % GROUPS
        self.rows += groups.bincount(minlength=GROUPS)
        width = self.sums.shape[2] + 1
        for number, (slots, weights) in enumerate(histograms):
            places = (slots + (groups * width + 1)[:, None]).flatten()
            counts = places.bincount(None if weights is None else weights.flatten().double(), GROUPS * width)
            self.sums[:, number] += counts.view(GROUPS, width)[:, 1:]

    def _replicates(self) -> Tensor:
        """The sums without each group in turn."""
        return self.sums.sum(0) - self.sums[self.rows > 0]

    @override
    def _estimate(self) -> Estimate:
        value = float(self.value_of(self.sums.sum(0, keepdim=True)))
        return _around(value, self.value_of(self._replicates()), int(self.rows.sum()), self.highest)


class PositionMean(Pooled):
    """The mean of a value over the positions that count. NaN values are left out."""

    def __init__(self, highest: float = 1.0, **kwargs: Any) -> None:
        super().__init__((2, 1), highest, **kwargs)

    def update(self, values: Tensor, counted: Tensor, *, units: Tensor) -> None:
        """Adds numbers and booleans."""
        counted = counted & ~values.isnan()
        totals = values.where(counted, 0).sum(1, keepdim=True, dtype=torch.float64)
        slots = torch.zeros_like(totals, dtype=torch.int64)
        self._add(units, (slots, totals), (slots, counted.sum(1, keepdim=True)))

    @override
    def value_of(self, sums: Tensor) -> Tensor:
        return sums[:, 0, 0] / sums[:, 1, 0]


class PositionCalibrationError(Pooled):
    """The gap between the top probability and accuracy, over bins of equal width. NaN positions are left out."""

    def __init__(self, **kwargs: Any) -> None:
        super().__init__((3, CALIBRATION_BINS), **kwargs)

    def update(self, confidence: Tensor, right: Tensor, counted: Tensor, *, units: Tensor) -> None:
        """Adds probabilities and two sets of booleans."""
        bins = equal_width_bins(confidence, CALIBRATION_BINS)
        bins = bins.where(counted & ~confidence.isnan(), -1)
        self._add(units, (bins, None), (bins, confidence), (bins, right))

    def diagram(self) -> dict[str, list[float]]:
        """Of each bin in use: the mean ``stated`` confidence, ``hits``, ``rows``, and the accuracy's interval."""
        count, confidence, hits = self.sums.sum(0)
        replicates = self._replicates()
        used = count.nonzero()[:, 0].tolist()
        estimates = [
            _around(float(hits[bin] / count[bin]), replicates[:, 2, bin] / replicates[:, 0, bin], int(count[bin]), 1.0)
            for bin in used
        ]
        return {
            "stated": (confidence / count)[used].tolist(),
            "hits": hits[used].tolist(),
            "rows": count[used].tolist(),
            "low": [0.0 if math.isnan(each.low) else each.low for each in estimates],
            "high": [1.0 if math.isnan(each.high) else each.high for each in estimates],
        }

    @override
    def value_of(self, sums: Tensor) -> Tensor:
        return self._gaps(sums).abs().sum(1)

    def _gaps(self, sums: Tensor) -> Tensor:
        return (sums[:, 2] - sums[:, 1]) / sums[:, 0].sum(1, keepdim=True)

    @override
    def _estimate(self) -> Estimate:
        """Noise in a bin can only add to its absolute gap on average, so the interval reaches further down."""
        estimate = super()._estimate()
        if math.isnan(estimate.low):
            return estimate
        gaps = self._gaps(self._replicates()).nan_to_num()
        bias = math.sqrt(2 / math.pi) * float(_jackknife_error(gaps).sum())
        return estimate._replace(low=max(0.0, estimate.low - bias))


class Overlap(Pooled):
    """The mean over classes of Dice, which is F1, or of the intersection over the union.

    Each class's figure is of all rows' positions together. One that is neither true nor said anywhere is left out.

    Args:
        classes: Their number.
        kind: Which of the two.
        left_out: Classes that never count, such as a background.
    """

    higher_is_better = True

    def __init__(self, classes: int, kind: Literal["dice", "iou"], left_out: Sequence[int] = (), **kwargs: Any) -> None:
        super().__init__((3, classes), **kwargs)
        self.kind = kind
        self.scored = [label for label in range(classes) if label not in left_out]

    def update(self, said: Tensor, true: Tensor, *, units: Tensor) -> None:
        """Adds classes, with -1 for none."""
        self._add(units, (true.where(said == true, -1), None), (said, None), (true, None))

    def by_class(self) -> Iterator[tuple[int, int, dict[str, Estimate]]]:
        """Each class that is true anywhere, at how many positions, and its ``misses`` and its Dice or IoU."""
        sums = torch.cat([self.sums.sum(0, keepdim=True), self._replicates()])
        both, _, true = sums.unbind(1)
        figures = {"misses": 1 - both / true, self.kind: self._of_each(sums)}
        rows = int(self.rows.sum())
        for label in true[0].nonzero()[:, 0].tolist():
            own = {name: _around(float(each[0, label]), each[1:, label], rows, 1.0) for name, each in figures.items()}
            yield label, int(true[0, label]), own

    def commonest_share(self) -> float:
        """The accuracy of always saying the commonest class."""
        true = self.sums[:, 2].sum(0)
        return float(true.max() / true.sum())

    @override
    def value_of(self, sums: Tensor) -> Tensor:
        return self._of_each(sums)[:, self.scored].nanmean(1)

    def _of_each(self, sums: Tensor) -> Tensor:
        both, said, true = sums.unbind(1)
        return 2 * both / (said + true) if self.kind == "dice" else both / (said + true - both)


class ErrorDetection(Pooled):
    """The AUROC with which doubt finds the wrong positions. Doubts within 0.5% of each other count as ties."""

    higher_is_better = True

    def __init__(self, **kwargs: Any) -> None:
        super().__init__((2, DOUBT_BINS), **kwargs)

    def update(self, doubt: Tensor, right: Tensor, counted: Tensor, *, units: Tensor) -> None:
        """Adds one minus the top probability, and two sets of booleans."""
        heights = (1 - doubt.log() / LEAST_LOG_DOUBT).nan_to_num(nan=1).clamp(0, 1)
        bins = (heights * (DOUBT_BINS - 1)).long().where(counted, -1)
        self._add(units, (bins.where(right, -1), None), (bins.where(~right, -1), None))

    @override
    def value_of(self, sums: Tensor) -> Tensor:
        right, wrong = sums.unbind(1)
        beaten = right.cumsum(1) - right / 2
        return (wrong * beaten).sum(1) / wrong.sum(1) / right.sum(1)


class MacroAUROC(Estimator):
    """The mean over labels of each one's AUROC. A label without both outcomes is left out. It keeps every row.

    The interval is that of DeLong et al. (1988), with each row's influence summed over its labels.
    """

    higher_is_better = True
    scores: list[Tensor]
    targets: list[Tensor]

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.add_state("scores", [], "cat")
        self.add_state("targets", [], "cat")

    def update(self, scores: Tensor, target: Tensor) -> None:
        """Adds scores, and targets that are 0, 1, or negative where they are missing."""
        self.scores.append(scores.detach())
        self.targets.append(target.masked_fill(scores.isnan(), -1).clamp(min=-1).to(torch.int8))

    @override
    def _estimate(self) -> Estimate:
        scores = joined(self.scores)
        targets = joined(self.targets)
        influence = torch.zeros(len(scores), dtype=torch.float64)
        areas = []
        for score, target in zip(scores.t(), targets.t(), strict=True):
            known = target >= 0
            positive = target[known] == 1
            if positive.any() and not positive.all():
                area, own_influence = _area_and_influence(score[known].contiguous(), positive)
                areas.append(area)
                influence[known] += own_influence
        if not areas:
            return Estimate()
        value = sum(areas) / len(areas)
        error = float(influence.square().sum().sqrt()) / len(areas)
        return _with_error(value, error, len(scores) - 1, len(scores), 1.0)


def _area_and_influence(score: Tensor, positive: Tensor) -> tuple[float, Tensor]:
    distinct, rows, positives_at = tied_groups(score, positive.double())
    negatives_at = rows - positives_at
    positives = positives_at.sum()
    negatives = negatives_at.sum()
    place = torch.searchsorted(distinct, score)
    beats = (negatives_at.cumsum(0) - negatives_at / 2)[place] / negatives
    is_beaten = 1 - (positives_at.cumsum(0) - positives_at / 2)[place] / positives
    area = beats[positive].mean()
    return float(area), torch.where(positive, (beats - area) / positives, (is_beaten - area) / negatives)


def _jackknife_error(replicates: Tensor) -> Tensor:
    return (replicates.var(0, correction=0) * (len(replicates) - 1)).sqrt()


def _around(value: float, replicates: Tensor, rows: int, highest: float) -> Estimate:
    replicates = replicates[replicates.isfinite()]
    if math.isnan(value) or len(replicates) < 2:
        return Estimate(value)
    return _with_error(value, float(_jackknife_error(replicates)), len(replicates) - 1, rows, highest)


def _with_error(value: float, error: float, freedom: int, rows: int, highest: float) -> Estimate:
    if error < 1e-12 and highest == 1:  # rows that all agree do not show that every row will
        return rate_estimate(value * rows, rows)
    reach = float(stdtrit(freedom, 1 - TAIL)) * error
    return Estimate(value, max(0.0, value - reach), min(highest, value + reach))
