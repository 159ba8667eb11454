"""Split conformal prediction: thresholds that cover a new exchangeable row with a stated probability."""

import math
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from humble_lightning.errors import check_choice, check_fraction


@dataclass(frozen=True)
class Conformal:
    """Asks for prediction sets or, in regression, sets the intervals' coverage.

    Args:
        coverage: The probability that the set or interval holds the truth.
        method: ``lac`` gives the smallest sets (Sadinle et al., 2019). ``aps`` gives larger ones to hard inputs
            (Romano et al., 2020); it is not randomised, so it covers more than asked.
        per_class: Whether the coverage must hold within each class, not only on average.
    """

    coverage: float = 0.9
    method: Literal["lac", "aps"] = "lac"
    per_class: bool = False

    def __post_init__(self) -> None:
        check_fraction("coverage", self.coverage)
        check_choice("method", self.method, ("lac", "aps"))


def conformal_quantile(scores: Tensor, coverage: float) -> float:
    """The ``ceil((n + 1) * coverage)``-th smallest score, or infinity where there are too few."""
    rank = math.ceil((len(scores) + 1) * coverage - 1e-9)
    if rank > len(scores):
        return math.inf
    return float(scores.nan_to_num(nan=math.inf, posinf=math.inf, neginf=-math.inf).kthvalue(rank).values)


def nonconformity(log_probs: Tensor, method: str) -> Tensor:
    """How badly each class fits each row, rising with ``1 - p`` for LAC and with the mass down to the class for APS.

    Both are kept in forms that do not round to 1 for a confident network.
    """
    if method == "lac":
        return -log_probs
    ascending, order = log_probs.exp().sort(dim=1)
    less_likely = torch.cat([torch.zeros_like(ascending[:, :1]), ascending.cumsum(1)[:, :-1]], dim=1)
    return torch.zeros_like(less_likely).scatter(1, order, -less_likely)


def too_few_rows(coverage: float) -> str:
    return f"Coverage of {coverage:.0%} needs at least {math.ceil(coverage / (1 - coverage) - 1e-9)} calibration rows"
