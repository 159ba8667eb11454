"""Split conformal prediction: thresholds that cover a new exchangeable row with a stated probability."""

import bisect
import math

import numpy as np
import torch
from torch import Tensor

from humble_lightning.calibration.bounds import bets, log_gains, p_value, unit_weights
from humble_lightning.core.tensors import nan_as_largest


def conformal_quantile(
    scores: Tensor,
    coverage: float,
    units: Tensor | None = None,
    weights: Tensor | None = None,
    confidence: float | None = None,
) -> float:
    """The least threshold under which a new unit has ``coverage`` of its scores. Infinity where units are too few.

    With ``L_i`` the share of unit ``i``'s scores above it, that is where ``(sum(L_i) + 1) / (n + 1) <= 1 - coverage``
    (conformal risk control; Angelopoulos et al., 2024). With one score a unit, it is the score of rank
    ``ceil((n + 1) * coverage)``.

    Args:
        scores: Of shape ``(scores,)``.
        coverage: The share.
        units: Which scores belong to one sample, such as an image or a patient. By default each is its own.
        weights: Of each score within its unit.
        confidence: With which the promise holds for this very calibration (Bates et al., 2021), and not on average.
    """
    scores = nan_as_largest(scores)
    numbers, weights, count = (None, None, len(scores)) if units is None else unit_weights(units, weights)
    if numbers is None or weights is None or count == len(scores):
        rank = _rank(count, coverage, confidence)
        return float(np.partition(scores.numpy(), rank)[rank]) if rank < count else math.inf
    scores, order = scores.sort()
    numbers = numbers[order]
    weights = weights[order]
    if confidence is None:
        rank = int((weights.cumsum(0) < (count + 1) * coverage - 1e-9).sum())
    else:
        stakes = bets(1 - coverage, count, confidence)

        def is_shown(rank: int) -> bool:
            covered = numbers[: rank + 1].bincount(weights[: rank + 1], count)
            return p_value(log_gains(covered - coverage, stakes)) <= 1 - confidence

        rank = bisect.bisect_left(range(len(scores)), True, key=is_shown)
    return float(scores[rank]) if rank < len(scores) else math.inf


def _rank(count: int, coverage: float, confidence: float | None) -> int:
    """Counted from 0."""
    if confidence is None:
        return math.ceil((count + 1) * coverage - 1e-9) - 1
    from scipy.stats import binom

    return int(binom.ppf(confidence, count, coverage)) if count else 0


def nonconformity(log_probs: Tensor, method: str) -> Tensor:
    """How badly each class fits each row, rising with ``1 - p`` for LAC and with the mass down to the class for APS.

    Both are kept in forms that do not round to 1 for a confident network. The classes are the second axis.
    """
    if method == "lac":
        return -log_probs
    ascending, order = log_probs.exp().sort(dim=1)
    less_likely = torch.cat([torch.zeros_like(ascending[:, :1]), ascending.cumsum(1)[:, :-1]], dim=1)
    return torch.zeros_like(less_likely).scatter(1, order, -less_likely)


def too_few_rows(coverage: float, confidence: float | None = None, grouped: bool = False) -> str:
    """The start of a note on a calibration set that is too small for ``coverage``."""
    needed = coverage / (1 - coverage) if confidence is None else math.log1p(-confidence) / math.log(coverage)
    units = "groups" if grouped else "rows"
    return f"Coverage of {coverage:.0%} needs at least {math.ceil(needed - 1e-9)} calibration {units}"
