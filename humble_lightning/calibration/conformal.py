"""Split conformal prediction: thresholds that cover a new exchangeable row with a stated probability."""

import math

import torch
from torch import Tensor


def conformal_quantile(scores: Tensor, coverage: float) -> float:
    """The ``ceil((n + 1) * coverage)``-th smallest score, or infinity where there are too few."""
    rank = math.ceil((len(scores) + 1) * coverage - 1e-9)
    if rank > len(scores):
        return math.inf
    return float(scores.nan_to_num(nan=math.inf, posinf=math.inf, neginf=-math.inf).kthvalue(rank).values)


def pooled_quantile(scores: Tensor, counted: Tensor, coverage: float) -> float:
    """The least threshold under which a new row has, on average, ``coverage`` of its positions.

    Conformal risk control (Angelopoulos et al., 2024): with ``L_i`` the share of row ``i``'s scores above it, that is
    where ``(sum(L_i) + 1) / (n + 1) <= 1 - coverage``. With one position a row it is ``conformal_quantile``.

    Args:
        scores: ``(rows, positions)``.
        counted: Which of them count. A row without any is left out.
        coverage: The share.
    """
    counts = counted.sum(1, keepdim=True)
    weights = (1 / counts.double()).expand_as(counted)[counted]
    scores, order = scores[counted].nan_to_num(nan=math.inf, posinf=math.inf, neginf=-math.inf).sort()
    needed = (int(counts.count_nonzero()) + 1) * coverage - 1e-9
    rank = int((weights[order].cumsum(0) < needed).sum())
    return float(scores[rank]) if rank < len(scores) else math.inf


def nonconformity(log_probs: Tensor, method: str) -> Tensor:
    """How badly each class fits each row, rising with ``1 - p`` for LAC and with the mass down to the class for APS.

    Both are kept in forms that do not round to 1 for a confident network. The classes are the second axis.
    """
    if method == "lac":
        return -log_probs
    ascending, order = log_probs.exp().sort(dim=1)
    less_likely = torch.cat([torch.zeros_like(ascending[:, :1]), ascending.cumsum(1)[:, :-1]], dim=1)
    return torch.zeros_like(less_likely).scatter(1, order, -less_likely)


def too_few_rows(coverage: float) -> str:
    """The start of a note on a calibration set that is too small for ``coverage``."""
    return f"Coverage of {coverage:.0%} needs at least {math.ceil(coverage / (1 - coverage) - 1e-9)} calibration rows"
