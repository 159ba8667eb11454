"""Deferral thresholds. An input is answered when its score is at most the threshold, so a NaN score never is."""

import math

import numpy as np
import torch
from torch import Tensor

from humble_lightning.calibration.bounds import bets, log_gains, p_value, unit_weights
from humble_lightning.core.tensors import nan_as_largest

GRID_POINTS = 100
STARTS = 5


def deferral_threshold(scores: Tensor, deferral: float) -> float:
    """The threshold that defers the largest share of ``scores`` that ties allow without passing ``deferral``."""
    if deferral in (0, 1):
        return math.inf if deferral == 0 else -math.inf
    scores = nan_as_largest(scores)
    last = scores.kthvalue(len(scores) - math.floor(len(scores) * deferral + 1e-9)).values
    above = scores[(scores > last) & scores.isfinite()]
    if not len(above):  # a little higher, so that rows tied at it are answered in any precision
        return float(last) + 1e-5 * abs(float(last))
    # Halfway to the next score, so that rounding at another batch size does not flip the row at the threshold.
    middle = last + (above.min() - last) / 2
    return float(middle if middle < above.min() else last)


def rows_needed(max_risk: float, confidence: float) -> int:
    """The fewest answered rows, all right, that can show a risk of at most ``max_risk``."""
    return math.ceil(math.log(1 - confidence) / math.log1p(-max_risk))


def risk_grid(scores: Tensor, tested_rows: int, max_risk: float, confidence: float) -> Tensor:
    """Candidate thresholds from rows that take no part in the test, leaving out those too low ever to pass it."""
    scores = scores[scores.isfinite()].sort().values
    if not len(scores):
        return torch.tensor([math.inf])
    lowest = min(1.0, rows_needed(max_risk, 1 - (1 - confidence) / STARTS) / max(1, tested_rows))
    positions = (torch.linspace(lowest, 1, GRID_POINTS) * (len(scores) - 1)).round().long()
    return torch.cat([scores[positions[:-1]], scores.new_tensor([math.inf])]).unique()


def risk_threshold(
    scores: Tensor, wrong: Tensor, grid: Tensor, max_risk: float, confidence: float, groups: Tensor | None = None
) -> float:
    """The largest threshold in ``grid`` whose risk is shown to be at most ``max_risk``, or minus infinity.

    Learn-then-Test (Angelopoulos et al., 2021). The error budget is shared between a few starting points and handed up
    the rising grid for as long as tests pass. This fallback procedure bounds the chance of any false claim without
    assuming that risk rises with the threshold. With ``groups``, the risk is that of a random row of a new group.
    """
    # The first threshold under which each row is answered.
    steps = torch.bucketize(scores, grid.to(scores)).masked_fill(scores.isnan(), len(grid))
    if wrong.dtype == torch.bool and (groups is None or len(groups.unique()) == len(groups)):
        p_values = _binomial_p_values(steps, wrong, len(grid), max_risk)
    else:
        units = torch.arange(len(scores)) if groups is None else groups
        p_values = _betting_p_values(steps, wrong, units, len(grid), max_risk, confidence)
    starts = np.bincount(np.arange(STARTS) * len(grid) // STARTS, minlength=len(grid))
    best = -math.inf
    budget = 0.0
    for threshold, chance, shares in zip(grid.tolist(), p_values, starts, strict=True):
        budget += shares * (1 - confidence) / STARTS
        if budget and chance <= budget:
            best = threshold
        else:
            budget = 0.0
    return best


def _binomial_p_values(steps: Tensor, wrong: Tensor, thresholds: int, risk: float) -> list[float]:
    from scipy.stats import binom

    answered, errors = (each.bincount(minlength=thresholds).cumsum(0)[:thresholds] for each in (steps, steps[wrong]))
    return binom.cdf(errors.numpy(), answered.numpy(), risk).tolist()


def _betting_p_values(
    steps: Tensor, wrong: Tensor, units: Tensor, thresholds: int, risk: float, confidence: float
) -> list[float]:
    """The risk is below ``risk`` just if a unit's mean of ``answered * (risk - wrong)`` is expected to be positive."""
    numbers, weights, count = unit_weights(units)
    stakes = bets(risk, count, confidence)
    gaps = weights.new_zeros(count)
    log_wealth = torch.zeros_like(stakes)
    p_values = []
    for rows in steps.argsort().split(steps.bincount(minlength=thresholds).tolist())[:thresholds]:
        changed = numbers[rows].unique()
        log_wealth -= log_gains(gaps[changed], stakes)
        gaps.index_add_(0, numbers[rows], weights[rows] * (risk - wrong[rows].double()))
        log_wealth += log_gains(gaps[changed], stakes)
        p_values.append(p_value(log_wealth))
    return p_values
