"""How well a gate works. ``wrong`` and ``deferred`` hold one boolean for each row."""

import torch
from torch import Tensor

from humble_lightning.metrics.base import Ranking, Rate, booleans, tied_groups
from humble_lightning.metrics.intervals import Estimate


def worst_case(wrong: Tensor, deferred: Tensor) -> tuple[Tensor, Tensor]:
    """Each row's worst outcome over the attacks on the first axis: wrong and answered, then wrong, then deferred."""
    harm = torch.where(wrong, 3 - deferred.long(), deferred.long()).amax(0)
    return harm >= 2, (harm == 1) | (harm == 2)


def risk_coverage_curve(score: Tensor, error: Tensor) -> Tensor:
    """The mean error of the 1, 2, ... surest rows, averaged over every order of tied scores."""
    _, rows, errors = tied_groups(score, error.double())
    return (errors / rows).repeat_interleave(rows).cumsum(0) / torch.arange(1, len(score) + 1)


class DeferralRate(Rate):
    higher_is_better = None

    def update(self, deferred: Tensor) -> None:
        self._add(*booleans(deferred=deferred))


class Risk(Rate):
    """The error rate among answered rows.

    >>> Risk()(torch.tensor([True, False, True]), torch.tensor([False, False, True]))
    tensor(0.5000)
    """

    def update(self, wrong: Tensor, deferred: Tensor) -> None:
        wrong, deferred = booleans(wrong=wrong, deferred=deferred)
        self._add(wrong[~deferred])


class WrongAnswered(Rate):
    """The share of all rows that were answered wrongly: the number to compare under attack."""

    def update(self, wrong: Tensor, deferred: Tensor) -> None:
        wrong, deferred = booleans(wrong=wrong, deferred=deferred)
        self._add(wrong & ~deferred)


class AdversarialRisk(Risk):
    """The risk when an attacker picks the worst of several tries at each row. Takes ``(attacks, rows)``.

    >>> AdversarialRisk()(torch.tensor([[True, False], [False, False]]), torch.zeros(2, 2, dtype=torch.bool))
    tensor(0.5000)
    """

    def update(self, wrong: Tensor, deferred: Tensor) -> None:
        super().update(*worst_case(*map(torch.atleast_2d, booleans(wrong=wrong, deferred=deferred))))


class AURC(Ranking):
    """The area under the risk-coverage curve. A larger score means less sure. It has no interval.

    >>> AURC()(torch.tensor([0.1, 0.9]), torch.tensor([False, True]))
    tensor(0.2500)
    """

    def update(self, score: Tensor, wrong: Tensor) -> None:
        self._add(score, *booleans(wrong=wrong))

    def _rank(self, scores: Tensor, flags: Tensor) -> Estimate:
        return Estimate(float(risk_coverage_curve(scores, flags).mean()))
