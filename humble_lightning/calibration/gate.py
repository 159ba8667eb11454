"""Deferral thresholds. An input is answered when its score is at most the threshold, so a NaN score never is."""

import math

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

GRID_POINTS = 100
STARTS = 5


def deferral_threshold(scores: Tensor, deferral: float) -> float:
    """The threshold that defers the largest share of ``scores`` that ties allow without passing ``deferral``."""
    if deferral in (0, 1):
        return math.inf if deferral == 0 else -math.inf
    scores = scores.nan_to_num(nan=math.inf, posinf=math.inf, neginf=-math.inf)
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


def risk_threshold(scores: Tensor, wrong: Tensor, grid: Tensor, max_risk: float, confidence: float) -> float:
    """The largest threshold in ``grid`` whose risk is shown to be at most ``max_risk``, or minus infinity.

    Learn-then-Test (Angelopoulos et al., 2021). The error budget is shared between a
    few starting points and handed up the rising grid for as long as tests pass. This fallback procedure bounds the
    chance of any false claim without assuming that risk rises with the threshold.
    """
    valid = ~scores.isnan()
    scores, order = scores[valid].sort()
    answered = torch.searchsorted(scores, grid.to(scores), right=True)
    errors = F.pad(wrong[valid][order].double().cumsum(0), (1, 0))[answered]
    p_values = _p_values(errors.numpy(), answered.numpy(), max_risk, exact=wrong.dtype == torch.bool)
    starts = np.bincount(np.arange(STARTS) * len(grid) // STARTS, minlength=len(grid))
    best = -math.inf
    budget = 0.0
    for threshold, p_value, shares in zip(grid.tolist(), p_values, starts, strict=True):
        budget += shares * (1 - confidence) / STARTS
        if budget and p_value <= budget:
            best = threshold
        else:
            budget = 0.0
    return best


def _p_values(errors: np.ndarray, rows: np.ndarray, risk: float, exact: bool) -> np.ndarray:
    """Binomial for losses of 0 or 1, and for shares the bound of Hoeffding and Bentkus (Bates et al., 2021)."""
    from scipy.special import rel_entr
    from scipy.stats import binom

    if exact:
        return binom.cdf(errors, rows, risk)
    mean = np.minimum(errors / np.maximum(rows, 1), risk)
    hoeffding = np.exp(-rows * (rel_entr(mean, risk) + rel_entr(1 - mean, 1 - risk)))
    return np.minimum(hoeffding, math.e * binom.cdf(np.ceil(errors), rows, risk))
