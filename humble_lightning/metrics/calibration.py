"""Calibration error: how far stated confidence lies from observed accuracy, averaged over bins."""

import functools
import math
from typing import Any, Literal

import torch
from torch import Tensor
from torchmetrics.utilities import dim_zero_cat

from humble_lightning.errors import HumbleError, check_choice, check_count
from humble_lightning.metrics.base import Estimator
from humble_lightning.metrics.classification import checked
from humble_lightning.metrics.intervals import Estimate, Z

# Binning has a fixed cost, which small batches share until they hold this many rows.
WAITING_ROWS = 4096


def bin_sums(confidence: Tensor, right: Tensor, edges: Tensor) -> Tensor:
    """For each column of ``confidence`` and each bin ``(low, high]``: rows, confidence, hits and squared gaps.

    Takes ``(rows, columns)`` and the inner edges, and returns ``(4, columns, bins)``.
    """
    columns, bins = confidence.shape[1], len(edges) + 1
    slots = torch.bucketize(confidence.contiguous(), edges.to(confidence))
    if columns > 1:
        slots += bins * torch.arange(columns, device=slots.device)
    confidence, right = confidence.double(), right.double()
    values = torch.stack([torch.ones_like(right), confidence, right, (right - confidence).square_()]).flatten(1)
    return (
        values.new_zeros(4, columns * bins)
        .scatter_add_(1, slots.reshape(1, -1).expand(4, -1), values)
        .view(4, columns, bins)
    )


@functools.cache
def equal_width_edges(bins: int) -> Tensor:
    return torch.arange(1, bins, dtype=torch.float64) / bins


def equal_mass_edges(confidence: Tensor, bins: int) -> Tensor:
    """Equal confidences share a bin, so the order of rows does not matter."""
    return confidence.sort().values[(torch.arange(1, bins) * len(confidence) + bins - 1) // bins - 1]


def calibration_error(sums: Tensor) -> Estimate:
    """The mean over columns of the binned error, from ``bin_sums``.

    Noise in a bin can only add to its absolute gap on average, so the interval reaches further down than up: by the
    gaps that a perfectly calibrated model would show.
    """
    count, confidence, hits, squares = sums
    if not (rows := float(count[0].sum())):
        return Estimate()
    gaps = hits - confidence
    variance = (squares - gaps**2 / count.clamp(min=1)).clamp(min=0) + (count > 0)  # a bin may have missed one error
    value, bias = gaps.abs().sum(1), math.sqrt(2 / math.pi) * variance.sqrt().sum(1)
    noise = Z * variance.sum(1).sqrt()
    low, high = (value - bias - noise).clamp(min=0), (value + noise).clamp(max=rows)
    return Estimate(*(float(part.mean()) / rows for part in (value, low, high)))


class ExpectedCalibrationError(Estimator):
    """The gap between the top probability and accuracy. NaN rows are left out and counted in ``invalid``.

    Args:
        bins: The number of bins.
        binning: ``width`` for bins of equal width; ``mass`` for bins with equally many rows, which keeps every row.

    >>> ExpectedCalibrationError(bins=10)(torch.tensor([[0.95, 0.05], [1.0, 0.0]]), torch.tensor([0, 1]))
    tensor(0.4750)
    """

    sums: Tensor
    #: Confidences that are in no bin yet, negative where the answer was wrong.
    waiting: list[Tensor]
    invalid: Tensor

    def __init__(self, bins: int = 15, binning: Literal["width", "mass"] = "width", **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.bins, self.binning = check_count("bins", bins), check_choice("binning", binning, ("width", "mass"))
        self.add_state("invalid", torch.tensor(0), "sum")
        self.add_state("sums", torch.zeros(4, 1, bins, dtype=torch.float64), "sum")
        self.add_state("waiting", [], "cat")

    def update(self, probs: Tensor, target: Tensor) -> None:
        probs, target = checked(probs, target)
        confidence, label = probs.max(1)
        signed = confidence.where(label == target, -confidence)
        if math.isnan(signed.sum()):
            self.invalid, signed = self.invalid + signed.isnan().sum(), signed[~signed.isnan()]
        if len(self.waiting) * len(signed) >= WAITING_ROWS:
            self._bin_waiting()
        self.waiting.append(signed)

    def forward(self, *args: Any, **kwargs: Any) -> Tensor:
        self._bin_waiting()  # or it would copy them all at each call
        return super().forward(*args, **kwargs)

    def sync(self, *args: Any, **kwargs: Any) -> None:
        self._bin_waiting()  # so that a process without rows sends tensors of the same type
        super().sync(*args, **kwargs)

    def _bin_waiting(self) -> None:
        if self.binning == "width":
            self.sums, self.waiting = self.binned(), []

    def binned(self) -> Tensor:
        """The ``bin_sums`` of every row that this process has seen, those that wait for a bin among them."""
        if not len(self.waiting) or not len(signed := dim_zero_cat(self.waiting)):
            return self.sums
        confidence = signed.abs()
        edges = equal_width_edges(self.bins) if self.binning == "width" else equal_mass_edges(confidence, self.bins)
        return self.sums + bin_sums(confidence[:, None], signed[:, None] > 0, edges)

    def _estimate(self) -> Estimate:
        return calibration_error(self.binned())


class ClasswiseCalibrationError(Estimator):
    """The calibration error of each class's probability, averaged over classes (Kull et al., 2019)."""

    sums: Tensor

    def __init__(self, num_classes: int, bins: int = 15, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        shape = (4, check_count("num_classes", num_classes, 2), check_count("bins", bins))
        self.add_state("sums", torch.zeros(shape, dtype=torch.float64), "sum")

    def update(self, probs: Tensor, target: Tensor) -> None:
        probs, target = checked(probs, target)
        _, classes, bins = self.sums.shape
        if probs.shape[1] != classes:
            raise HumbleError(f"num_classes is {classes}, and probs has {probs.shape[1]} columns.")
        valid = ~probs.amax(1).isnan()
        right = target[valid, None] == torch.arange(classes, device=target.device)
        self.sums = self.sums + bin_sums(probs[valid], right, equal_width_edges(bins))

    def _estimate(self) -> Estimate:
        return calibration_error(self.sums)
