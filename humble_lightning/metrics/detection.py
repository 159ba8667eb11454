"""How well a score tells unfamiliar rows from familiar ones. A larger score means less familiar."""

import math
from typing import override

import torch
from torch import Tensor

from humble_lightning.core.tensors import nan_as_largest
from humble_lightning.metrics.base import Ranking, booleans, tied_groups
from humble_lightning.metrics.intervals import TAIL, Estimate, rate_estimate


def auroc(score: Tensor, flagged: Tensor) -> Estimate:
    """The chance that a flagged row outscores another, ties counting half.

    Its variance is at most that of a rate over the smaller group, which gives a cautious interval. torchmetrics'
    version passes scores outside [0, 1] through a sigmoid, where large ones become ties.

    Args:
        score: Of shape ``(rows,)``.
        flagged: Booleans of shape ``(rows,)``.

    Returns:
        The estimate, which is undefined if either group is empty.
    """
    positives = int(flagged.sum())
    negatives = len(flagged) - positives
    smaller = min(positives, negatives)
    if not smaller:
        return Estimate()
    _, rows, positives_at = tied_groups(score, flagged)
    negatives_at = (rows - positives_at).double()
    negatives_beaten = negatives_at.cumsum(0) - negatives_at / 2
    area = float((positives_at * negatives_beaten).sum()) / positives / negatives
    return rate_estimate(area * smaller, smaller)


def false_positive_rate(score: Tensor, unfamiliar: Tensor, kept: float = 0.95) -> Estimate:
    """The share of unfamiliar rows that pass a threshold which keeps ``kept`` of the familiar ones.

    Args:
        score: Of shape ``(rows,)``.
        unfamiliar: Booleans of shape ``(rows,)``.
        kept: The share of familiar rows that pass.

    Returns:
        The estimate, which is undefined if either group is empty.
    """
    from scipy.stats import binom

    score = nan_as_largest(score)
    familiar_scores = score[~unfamiliar].sort().values
    unfamiliar_scores = score[unfamiliar]
    if not len(familiar_scores) or not len(unfamiliar_scores):
        return Estimate()
    thresholds = torch.cat([score.new_tensor([-math.inf]), familiar_scores, score.new_tensor([math.inf])])

    def passing(rank: float) -> Estimate:
        passed = unfamiliar_scores <= thresholds[int(rank)]
        return rate_estimate(int(passed.sum()), len(passed))

    rank = math.ceil(kept * len(familiar_scores) - 1e-9)  # the slack is for the product's rounding
    # The threshold is itself estimated, so each end uses the same end of its interval.
    lowest_rank, highest_rank = binom.ppf([TAIL, 1 - TAIL], len(familiar_scores), kept)
    return Estimate(passing(rank).value, passing(lowest_rank).low, passing(highest_rank + 1).high)


class _Detection(Ranking):
    def update(self, score: Tensor, unfamiliar: Tensor) -> None:
        """Adds scores, where larger means less familiar, and booleans, each of shape ``(rows,)``."""
        (unfamiliar,) = booleans(unfamiliar=unfamiliar)
        self._add(score, unfamiliar)


class DetectionAUROC(_Detection):
    """The chance that an unfamiliar row outscores a familiar one, ties counting half.

    >>> DetectionAUROC()(torch.tensor([0.1, 0.5, 0.5, 0.9]), torch.tensor([0, 0, 1, 1]))
    tensor(0.8750)
    """

    higher_is_better = True

    @override
    def _rank(self, scores: Tensor, flags: Tensor) -> Estimate:
        return auroc(scores, flags.bool())


class FPRAt95(_Detection):
    """The share of unfamiliar rows that pass when 95% of familiar ones do.

    >>> FPRAt95()(torch.tensor([0.1, 0.5, 0.4, 0.9]), torch.tensor([0, 0, 1, 1]))
    tensor(0.5000)
    """

    @override
    def _rank(self, scores: Tensor, flags: Tensor) -> Estimate:
        return false_positive_rate(scores, flags.bool())
