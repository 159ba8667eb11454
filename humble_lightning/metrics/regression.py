"""Regression metrics. Tensors have shape ``(rows,)`` or ``(rows, targets)``; a row's targets are averaged."""

import math

import torch  # noqa: F401 - for the examples
from torch import Tensor

from humble_lightning.errors import HumbleError
from humble_lightning.metrics.base import Mean
from humble_lightning.metrics.intervals import Estimate, rate_estimate


def _columns(*tensors: Tensor) -> list[Tensor]:
    columns = [tensor[:, None] if tensor.ndim == 1 else tensor for tensor in tensors]
    if len({tensor.shape for tensor in columns}) > 1:
        raise HumbleError(f"The shapes differ: {[tuple(tensor.shape) for tensor in tensors]}.")
    return columns


def squared_errors(mean: Tensor, target: Tensor) -> Tensor:
    mean, target = _columns(mean, target)
    return (mean.double() - target).square().mean(1)


def gaussian_losses(means: Tensor, variances: Tensor, target: Tensor) -> Tensor:
    """Minus the log density of each row under a mixture of shape ``(rows, draws, targets)``, or one Gaussian."""
    if means.ndim < 3:
        means, variances = (part[:, None] for part in _columns(means, variances))
    _, _, target = _columns(means[:, 0], variances[:, 0], target)
    variances = variances.double()
    logs = -0.5 * ((target[:, None].double() - means).square() / variances + (2 * math.pi * variances).log()).sum(2)
    return math.log(logs.shape[1]) - logs.logsumexp(1)


class RMSE(Mean):
    """
    >>> RMSE()(torch.tensor([1.0, 2.0]), torch.tensor([4.0, 6.0]))
    tensor(3.5355)
    """

    plausible = (0.0, 0.0)

    def update(self, mean: Tensor, target: Tensor) -> None:
        self._add(squared_errors(mean, target))

    def _estimate(self) -> Estimate:
        return Estimate(*map(math.sqrt, super()._estimate()))


class GaussianNLL(Mean):
    """In nats for each row, all its targets together.

    >>> GaussianNLL()(torch.zeros(1), torch.ones(1), torch.zeros(1))
    tensor(0.9189)
    """

    def update(self, means: Tensor, variances: Tensor, target: Tensor) -> None:
        self._add(gaussian_losses(means, variances, target))


class IntervalCoverage(Mean):
    """The share of targets inside their intervals. A row's targets err together, so each row counts once."""

    higher_is_better = True

    def update(self, lower: Tensor, upper: Tensor, target: Tensor) -> None:
        lower, upper, target = _columns(lower, upper, target)
        self._add(((lower <= target) & (target <= upper)).double().mean(1))

    def _estimate(self) -> Estimate:
        rows, hits, _ = self.moments.tolist()
        return rate_estimate(hits, rows)


class IntervalWidth(Mean):
    def update(self, lower: Tensor, upper: Tensor) -> None:
        lower, upper = _columns(lower, upper)
        self._add((upper - lower).mean(1))
