"""Regression metrics. Wherever ``(rows, targets)`` is taken, ``(rows,)`` stands for one target."""

import math
from typing import override

import torch  # noqa: F401 - for the examples
from torch import Tensor

from humble_lightning.errors import HumbleError
from humble_lightning.metrics.base import Mean
from humble_lightning.metrics.intervals import Estimate, rate_estimate


def _columns(*tensors: Tensor) -> list[Tensor]:
    """Each as ``(rows, targets)``. Shapes that would broadcast are refused."""
    columns = [tensor[:, None] if tensor.ndim == 1 else tensor for tensor in tensors]
    if len({tensor.shape for tensor in columns}) > 1:
        raise HumbleError(f"The shapes differ: {[tuple(tensor.shape) for tensor in tensors]}.")
    return columns


def squared_errors(mean: Tensor, target: Tensor) -> Tensor:
    """Returns each row's ``(mean - target) ** 2``, averaged over targets: ``(rows, targets)`` to ``(rows,)``."""
    mean, target = _columns(mean, target)
    return (mean.double() - target).square().mean(1)


def gaussian_losses(means: Tensor, variances: Tensor, target: Tensor) -> Tensor:
    """Minus the log density under an equal mixture of Gaussians, within each of which targets are independent.

    Args:
        means: Of shape ``(rows, draws, targets)``, or ``(rows, targets)`` for one Gaussian.
        variances: Of the same shape.
        target: Of shape ``(rows, targets)``.

    Returns:
        ``-log(mean over draws of N(target | means, variances))`` in nats, of shape ``(rows,)``.
    """
    if means.ndim < 3:
        means, variances = _columns(means, variances)
        means = means[:, None]
        variances = variances[:, None]
    _, _, target = _columns(means[:, 0], variances[:, 0], target)
    variances = variances.double()
    standardised_squares = (target[:, None].double() - means).square() / variances
    log_densities = -0.5 * (standardised_squares + (2 * math.pi * variances).log()).sum(2)
    draws = log_densities.shape[1]
    return math.log(draws) - log_densities.logsumexp(1)


class RMSE(Mean):
    """The root of the mean of ``(mean - target) ** 2`` over rows and targets.

    >>> RMSE()(torch.tensor([1.0, 2.0]), torch.tensor([4.0, 6.0]))
    tensor(3.5355)
    """

    plausible = (0.0, 0.0)

    def update(self, mean: Tensor, target: Tensor) -> None:
        """Adds predictions and targets of shape ``(rows, targets)``."""
        self._add(squared_errors(mean, target))

    @override
    def _estimate(self) -> Estimate:
        squared = super()._estimate()
        return Estimate(*map(math.sqrt, squared))


class GaussianNLL(Mean):
    """The mean of ``gaussian_losses``: nats for each row, all its targets together.

    >>> GaussianNLL()(torch.zeros(1), torch.ones(1), torch.zeros(1))
    tensor(0.9189)
    """

    def update(self, means: Tensor, variances: Tensor, target: Tensor) -> None:
        """Adds Gaussians of shape ``(rows, draws, targets)`` or ``(rows, targets)``, and ``(rows, targets)``."""
        self._add(gaussian_losses(means, variances, target))


class IntervalCoverage(Mean):
    """The share of targets with ``lower <= target <= upper``. A row's targets err together, so each row counts once.

    >>> IntervalCoverage()(torch.zeros(2), torch.ones(2), torch.tensor([0.5, 2.0]))
    tensor(0.5000)
    """

    higher_is_better = True

    def update(self, lower: Tensor, upper: Tensor, target: Tensor) -> None:
        """Adds the intervals' ends and the targets, each of shape ``(rows, targets)``."""
        lower, upper, target = _columns(lower, upper, target)
        inside = (lower <= target) & (target <= upper)
        self._add(inside.double().mean(1))

    @override
    def _estimate(self) -> Estimate:
        rows, hits, _ = self.moments.tolist()
        return rate_estimate(hits, rows)


class IntervalWidth(Mean):
    """The mean of ``upper - lower`` over rows and targets.

    >>> IntervalWidth()(torch.zeros(2), torch.tensor([1.0, 2.0]))
    tensor(1.5000)
    """

    def update(self, lower: Tensor, upper: Tensor) -> None:
        """Adds the intervals' ends, each of shape ``(rows, targets)``."""
        lower, upper = _columns(lower, upper)
        self._add((upper - lower).mean(1))
