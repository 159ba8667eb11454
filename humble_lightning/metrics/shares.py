"""Intervals for a mean of shares, where rows may come in groups that err together."""

import torch
from scipy.special import stdtrit
from torch import Tensor

from humble_lightning.metrics.intervals import TAIL, Estimate, Z, rate_estimate, share_interval

#: With fewer groups than this that show an outcome, a sample says little of groups that show nothing else.
FEW_GROUPS = 10


def share_estimate(values: Tensor, groups: Tensor | None = None, weights: Tensor | None = None) -> Estimate:
    """The mean of booleans or shares of shape ``(rows,)``.

    With groups it has the interval of Korn and Graubard (1998): Clopper and Pearson's, for as many independent rows as
    would vary as much.
    """
    values = values.double()
    if groups is None or not len(values):
        total = float(values.sum())
        squares = float(values @ values)
        return rate_estimate(total, len(values)) if squares == total else share_interval(len(values), total, squares)
    mean, variance, totals, sizes = _clustered(values, groups, weights)
    count = len(totals)
    if count == len(values) and weights is None:
        return share_estimate(values)
    effective = float(count)
    if count > 1 and 0 < mean < 1:
        effective = min(len(values), mean * (1 - mean) / max(variance, 1e-30)) * (Z / stdtrit(count - 1, 1 - TAIL)) ** 2
    _, low, high = rate_estimate(mean * effective, effective)
    unseen = 1 - TAIL ** (1 / count)
    if (totals > 0).sum() < FEW_GROUPS:
        high = max(high, mean + unseen * (1 - mean))
    if (totals < sizes).sum() < FEW_GROUPS:
        low = min(low, mean * (1 - unseen))
    return Estimate(mean, low, high)


def design_effect(values: Tensor, groups: Tensor) -> float:
    """How many times the variance of their mean is that of independent rows, allowing for few groups. At least 1."""
    finite = values.isfinite()
    values = values[finite].double()
    if len(values) < 2:
        return 1.0
    _, variance, totals, _ = _clustered(values, groups[finite], None)
    independent = float(values.var()) / len(values)
    if len(totals) < 2 or not independent:
        return len(values) / len(totals)
    return max(1.0, variance / independent * (stdtrit(len(totals) - 1, 1 - TAIL) / Z) ** 2)


def _clustered(values: Tensor, groups: Tensor, weights: Tensor | None) -> tuple[float, float, Tensor, Tensor]:
    """The mean, its variance, and each group's total and size."""
    weights = torch.ones_like(values) if weights is None else weights.double()
    _, numbers = groups.unique(return_inverse=True)
    totals = numbers.bincount(values * weights)
    sizes = numbers.bincount(weights)
    mean = float(totals.sum() / sizes.sum())
    # Each group's residual as if it had been left out, which allows for large groups.
    residuals = (totals - mean * sizes) / (sizes.sum() - sizes).clamp(min=1e-30)
    return mean, float(residuals.square().sum()) * (len(totals) - 1) / len(totals), totals, sizes
