"""95% intervals for the sampling of evaluation rows. They say nothing of how another training run would differ."""

import math
from typing import NamedTuple

from scipy.special import betaincinv, gammaincinv

#: The chance that an interval misses on one given side.
TAIL = 0.025
#: The standard normal quantile of ``1 - TAIL``.
Z = 1.959963984540054


class Estimate(NamedTuple):
    """A value and the ends of its 95% interval. NaN stands for undefined."""

    value: float = math.nan
    low: float = math.nan
    high: float = math.nan


def rate_estimate(hits: float, rows: float) -> Estimate:
    """Returns ``hits / rows`` with the exact interval of Clopper and Pearson (1934), or undefined without rows.

    The ends are quantiles of ``Beta(hits, misses + 1)`` and ``Beta(hits + 1, misses)``.
    """
    if not rows:
        return Estimate()
    misses = rows - hits
    low = betaincinv(hits, misses + 1, TAIL) if hits > 0 else 0.0
    high = betaincinv(hits + 1, misses, 1 - TAIL) if misses > 0 else 1.0
    return Estimate(hits / rows, float(low), float(high))


def share_interval(rows: float, total: float, squares: float) -> Estimate:
    """A mean of shares. ``mean_estimate`` suits those near 0, so those near 1 are counted from there."""
    if rows and total > rows / 2:
        value, low, high = share_interval(rows, rows - total, rows - 2 * total + squares)
        return Estimate(1 - value, 1 - high, 1 - low)
    value, low, high = mean_estimate(rows, total, squares, 0.0, 1.0)
    return Estimate(value, low, min(high, 1.0))


def mean_estimate(rows: float, total: float, squares: float, lowest: float, highest: float) -> Estimate:
    """A mean with the gamma interval of Fay and Feuer (1997). It suits losses, whose mean hangs on a few large values.

    The values' total excess over ``lowest`` is taken as a gamma variable of the observed mean and variance. The upper
    end allows for one more value as large as ``highest``, which a sample may well have missed.

    Args:
        rows: The number of values.
        total: Their sum.
        squares: The sum of their squares.
        lowest: The lowest value that is seen or plausible.
        highest: The highest one.

    Returns:
        The estimate. It has no interval with one value, or with an infinite one.
    """
    if not rows:
        return Estimate()
    mean = total / rows
    if rows < 2 or not math.isfinite(squares):
        return Estimate(mean)
    excess = total - rows * lowest
    excess_variance = max(0.0, squares - total * mean) * rows / (rows - 1)
    largest_excess = highest - lowest

    def quantile(centre: float, variance: float, level: float) -> float:
        if centre <= 0 or variance <= 0:
            return mean
        shape = centre**2 / variance
        scale = variance / centre
        return lowest + float(gammaincinv(shape, level)) * scale / rows

    low = quantile(excess, excess_variance, TAIL)
    high = quantile(excess + largest_excess, excess_variance + largest_excess**2, 1 - TAIL)
    return Estimate(mean, min(low, mean), max(high, mean))
