"""Calibration error: how far stated confidence lies from observed accuracy, averaged over bins."""

import math
from typing import Any, Literal, override

import numpy as np
import torch
from torch import Tensor

from humble_lightning.errors import HumbleError, check_choice, check_count
from humble_lightning.metrics.base import Estimator, joined
from humble_lightning.metrics.classification import checked
from humble_lightning.metrics.intervals import Estimate, Z

# Binning has a fixed cost, which small batches share until they hold this many rows.
WAITING_ROWS = 4096


def bin_sums(confidence: Tensor, right: Tensor, edges: Tensor | int) -> Tensor:
    """Sums each column's rows by their bin ``(low, high]`` of confidence.

    Args:
        confidence: Probabilities of shape ``(rows, columns)``.
        right: Whether each came true, of the same shape.
        edges: The inner edges, of shape ``(bins - 1,)``; or the number of bins of equal width.

    Returns:
        Of shape ``(4, columns, bins)``: the sums of 1, of ``confidence``, of ``right``, and of their squared gap.
    """
    columns = confidence.shape[1]
    if isinstance(edges, int):
        bins = edges
        slots = equal_width_bins(confidence, bins)
    else:
        bins = len(edges) + 1
        slots = torch.bucketize(confidence.contiguous(), edges.to(confidence))
    # In NumPy, whose small operations cost a third of torch's. The wrong and the right get slots of their own.
    places = 2 * (slots.numpy(force=True) + bins * np.arange(columns)) + right.numpy(force=True)
    values = confidence.numpy(force=True).astype(np.float64).ravel()
    count, total, squares = (
        np.bincount(places.ravel(), weights, 2 * columns * bins).reshape(columns, bins, 2)
        for weights in (None, values, values * values)
    )
    hits = count[:, :, 1]
    sums = np.stack([count.sum(2), total.sum(2), hits, hits - 2 * total[:, :, 1] + squares.sum(2)], dtype=np.float64)
    return torch.from_numpy(sums).to(confidence.device)


def equal_width_bins(confidence: Tensor, bins: int) -> Tensor:
    """Returns the number of each confidence's bin ``(low, high]``, of ``bins`` equal parts of [0, 1]."""
    return (confidence * bins).ceil_().nan_to_num_(bins).clamp_(1, bins).long().sub_(1)


def equal_mass_edges(confidence: Tensor, bins: int) -> Tensor:
    """Returns the ``bins - 1`` inner edges that cut ``confidence``, of shape ``(rows,)``, into equal numbers of rows.

    Equal confidences share a bin, so the order of rows does not matter.
    """
    ranks = (torch.arange(1, bins) * len(confidence) + bins - 1) // bins  # rounded up
    return confidence.sort().values[ranks - 1]


def calibration_error(sums: Tensor) -> Estimate:
    """Returns the mean over columns of ``sum(|hits - confidence|) / rows``, the sum being over bins.

    Noise in a bin can only add to its absolute gap on average, so the interval reaches further down than up: by the
    gaps that a perfectly calibrated model would show.

    Args:
        sums: What ``bin_sums`` returns.
    """
    count, confidence, hits, squares = sums
    rows = float(count[0].sum())
    if not rows:
        return Estimate()
    gaps = hits - confidence
    variance = (squares - gaps**2 / count.clamp(min=1)).clamp(min=0)
    variance += count > 0  # a bin may have missed one error

    value = gaps.abs().sum(1)
    bias = math.sqrt(2 / math.pi) * variance.sqrt().sum(1)  # the mean of a normal variable's absolute value
    noise = Z * variance.sum(1).sqrt()
    low = (value - bias - noise).clamp(min=0)
    high = (value + noise).clamp(max=rows)
    return Estimate(*(float(part.mean()) / rows for part in (value, low, high)))


class ExpectedCalibrationError(Estimator):
    """The gap between the top probability and accuracy (Naeini et al., 2015; Guo et al., 2017).

    It is the sum over bins of ``share of rows * |accuracy - mean confidence|``. NaN rows are left out and counted in
    ``invalid``.

    Args:
        bins: The number of bins.
        binning: ``width`` for bins of equal width; ``mass`` for bins with equally many rows, which keeps every row.

    >>> ExpectedCalibrationError(bins=10)(torch.tensor([[0.95, 0.05], [1.0, 0.0]]), torch.tensor([0, 1]))
    tensor(0.4750)
    """

    #: Of the rows that are binned so far. Read ``binned()``, which has them all.
    sums: Tensor
    #: Confidences that are in no bin yet, negative where the answer was wrong.
    waiting: list[Tensor]
    invalid: Tensor

    def __init__(self, bins: int = 15, binning: Literal["width", "mass"] = "width", **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.bins = check_count("bins", bins)
        self.binning = check_choice("binning", binning, ("width", "mass"))
        self.add_state("invalid", torch.tensor(0), "sum")
        self.add_state("sums", torch.zeros(4, 1, bins, dtype=torch.float64), "sum")
        self.add_state("waiting", [], "cat")

    def update(self, probs: Tensor, target: Tensor) -> None:
        """Adds probabilities of shape ``(rows, classes)`` and classes of shape ``(rows,)``."""
        probs, target = checked(probs, target)
        confidence, label = probs.max(1)
        signed = confidence.copysign((label == target).to(confidence) - 0.5)
        if math.isnan(signed.sum()):
            invalid = signed.isnan()
            self.invalid = self.invalid + invalid.sum()
            signed = signed[~invalid]
        if len(self.waiting) * len(signed) >= WAITING_ROWS:
            self._bin_waiting()
        self.waiting.append(signed)

    @override
    def forward(self, *args: Any, **kwargs: Any) -> Tensor:
        """Adds a batch as ``update`` does, and returns that batch's own error."""
        self._bin_waiting()  # or it would copy them all at each call
        return super().forward(*args, **kwargs)

    @override
    def sync(self, *args: Any, **kwargs: Any) -> None:
        """Joins the states of all processes."""
        self._bin_waiting()  # so that only sums travel
        super().sync(*args, **kwargs)

    def binned(self) -> Tensor:
        """Returns the ``bin_sums`` of every row that this process has seen, of shape ``(4, 1, bins)``."""
        signed = joined(self.waiting)
        if not len(signed):
            return self.sums
        confidence = signed.abs()
        right = signed > 0
        return self.sums + bin_sums(confidence[:, None], right[:, None], self._edges(confidence))

    def _edges(self, confidence: Tensor) -> Tensor | int:
        if self.binning == "width":
            return self.bins
        return equal_mass_edges(confidence, self.bins)

    def _bin_waiting(self) -> None:
        if self.binning == "width":  # edges of equal mass are known only when all rows are in
            self.sums = self.binned()
            self.waiting = []

    @override
    def _estimate(self) -> Estimate:
        return calibration_error(self.binned())


class ClasswiseCalibrationError(Estimator):
    """The calibration error of each class's probability, averaged over classes (Kull et al., 2019).

    NaN rows are left out.

    Args:
        num_classes: The number of classes.
        bins: The number of bins, which have equal width.

    >>> ClasswiseCalibrationError(2)(torch.tensor([[0.75, 0.25]]), torch.tensor([0]))
    tensor(0.2500)
    """

    sums: Tensor

    def __init__(self, num_classes: int, bins: int = 15, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        shape = (4, check_count("num_classes", num_classes, 2), check_count("bins", bins))
        self.add_state("sums", torch.zeros(shape, dtype=torch.float64), "sum")

    def update(self, probs: Tensor, target: Tensor) -> None:
        """Adds probabilities of shape ``(rows, classes)`` and classes of shape ``(rows,)``."""
        probs, target = checked(probs, target)
        _, classes, bins = self.sums.shape
        if probs.shape[1] != classes:
            raise HumbleError(f"num_classes is {classes}, and probs has {probs.shape[1]} columns.")
        valid = ~probs.amax(1).isnan()
        right = target[valid, None] == torch.arange(classes, device=target.device)
        self.sums = self.sums + bin_sums(probs[valid], right, bins)

    @override
    def _estimate(self) -> Estimate:
        return calibration_error(self.sums)
