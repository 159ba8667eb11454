"""95% intervals for the sampling of evaluation rows. They say nothing of how another training run would differ."""

import math
from typing import NamedTuple

from scipy.special import betaincinv, gammaincinv

TAIL = 0.025
Z = 1.959963984540054


class Estimate(NamedTuple):
    """NaN stands for undefined."""

    value: float = math.nan
    low: float = math.nan
    high: float = math.nan


def rate_estimate(hits: float, rows: float) -> Estimate:
    """With the exact interval of Clopper and Pearson."""
    if not rows:
        return Estimate()
    low = betaincinv(hits, rows - hits + 1, TAIL) if hits > 0 else 0.0
    high = betaincinv(hits + 1, rows - hits, 1 - TAIL) if hits < rows else 1.0
    return Estimate(hits / rows, float(low), float(high))


def mean_estimate(rows: float, total: float, squares: float, lowest: float, highest: float) -> Estimate:
    """For losses, whose mean hangs on a few large values: the gamma interval of Fay and Feuer (1997).

    Its upper end allows for one more value as large as ``highest``, which a sample may well have missed.
    """
    if not rows:
        return Estimate()
    mean = total / rows
    if rows < 2 or not math.isfinite(squares):
        return Estimate(mean)
    spread, excess, reach = (
        max(0.0, squares - total * mean) * rows / (rows - 1),
        total - rows * lowest,
        highest - lowest,
    )

    def quantile(centre: float, variance: float, level: float) -> float:
        if centre <= 0 or variance <= 0:
            return mean
        return lowest + float(gammaincinv(centre**2 / variance, level)) * variance / centre / rows

    low, high = quantile(excess, spread, TAIL), quantile(excess + reach, spread + reach**2, 1 - TAIL)
    return Estimate(mean, min(low, mean), max(high, mean))
