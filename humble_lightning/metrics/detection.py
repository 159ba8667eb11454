"""How well a score tells unfamiliar rows from familiar ones. A larger score means less familiar."""

import math

import torch
from torch import Tensor

from humble_lightning.metrics.base import Ranking, booleans, tied_groups
from humble_lightning.metrics.intervals import TAIL, Estimate, rate_estimate


def auroc(score: Tensor, flagged: Tensor) -> Estimate:
    """The chance that a flagged row outscores another, ties counting half.

    Its variance is at most that of a rate over the smaller group, which gives a cautious interval. torchmetrics'
    version passes scores outside [0, 1] through a sigmoid, where large ones become ties.
    """
    positives, negatives = int(flagged.sum()), int((~flagged).sum())
    if not (smaller := min(positives, negatives)):
        return Estimate()
    _, rows, hits = tied_groups(score, flagged)
    others = (rows - hits).double()
    return rate_estimate(
        float((hits * (others.cumsum(0) - others / 2)).sum()) / positives / negatives * smaller, smaller
    )


def false_positive_rate(score: Tensor, unfamiliar: Tensor, kept: float = 0.95) -> Estimate:
    """The share of unfamiliar rows that pass a threshold which keeps ``kept`` of the familiar ones."""
    from scipy.stats import binom

    score = score.nan_to_num(nan=math.inf, posinf=math.inf, neginf=-math.inf)
    familiar, others = score[~unfamiliar].sort().values, score[unfamiliar]
    if not len(familiar) or not len(others):
        return Estimate()
    thresholds = torch.cat([score.new_tensor([-math.inf]), familiar, score.new_tensor([math.inf])])

    def passing(rank: float) -> Estimate:
        return rate_estimate(int((others <= thresholds[int(rank)]).sum()), len(others))

    # The threshold is itself estimated, so each end uses the same end of its interval.
    lowest, highest = binom.ppf([TAIL, 1 - TAIL], len(familiar), kept)
    return Estimate(
        passing(math.ceil(kept * len(familiar) - 1e-9)).value, passing(lowest).low, passing(highest + 1).high
    )


class _Detection(Ranking):
    def update(self, score: Tensor, unfamiliar: Tensor) -> None:
        self._add(score, *booleans(unfamiliar=unfamiliar))


class DetectionAUROC(_Detection):
    """
    >>> DetectionAUROC()(torch.tensor([0.1, 0.5, 0.5, 0.9]), torch.tensor([0, 0, 1, 1]))
    tensor(0.8750)
    """

    higher_is_better = True

    def _rank(self, scores: Tensor, flags: Tensor) -> Estimate:
        return auroc(scores, flags)


class FPRAt95(_Detection):
    """The share of unfamiliar rows that pass when 95% of familiar ones do."""

    def _rank(self, scores: Tensor, flags: Tensor) -> Estimate:
        return false_positive_rate(scores, flags)
