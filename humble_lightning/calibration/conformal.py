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


def nonconformity(log_probs: Tensor, method: str) -> Tensor:
    """How badly each class fits each row, rising with ``1 - p`` for LAC and with the mass down to the class for APS.

    Both are kept in forms that do not round to 1 for a confident network. Takes and returns ``(rows, classes)``.
    """
    if method == "lac":
        return -log_probs
    ascending, order = log_probs.exp().sort(dim=1)
    less_likely = torch.cat([torch.zeros_like(ascending[:, :1]), ascending.cumsum(1)[:, :-1]], dim=1)
    return torch.zeros_like(less_likely).scatter(1, order, -less_likely)


def too_few_rows(coverage: float) -> str:
    """The start of a note on a calibration set that is too small for ``coverage``."""
    return f"Coverage of {coverage:.0%} needs at least {math.ceil(coverage / (1 - coverage) - 1e-9)} calibration rows"
