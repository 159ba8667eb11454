"""How well a gate works: how much it defers, and how often what it answers is wrong."""

from typing import override

import torch
from torch import Tensor

from humble_lightning.metrics.base import Mean, Ranking, Rate, booleans, tied_groups
from humble_lightning.metrics.intervals import Estimate, share_interval


def worst_case(wrong: Tensor, deferred: Tensor) -> tuple[Tensor, Tensor]:
    """Picks each row's worst outcome over several attacks.

    From the worst: wrong and answered, wrong and deferred, right and deferred, right and answered. Among shares, the
    larger is worse.

    Args:
        wrong: Booleans or shares, of shape ``(attacks, rows)``.
        deferred: Booleans of that shape.

    Returns:
        That outcome's ``wrong`` and ``deferred``, each of shape ``(rows,)``.
    """
    levels = torch.where(wrong > 0, 3 - deferred.long(), deferred.long())  # 3 to 0, in the order above
    worst = (2 * levels + wrong).argmax(0, keepdim=True)
    return wrong.gather(0, worst)[0], deferred.gather(0, worst)[0]


def risk_coverage_curve(score: Tensor, error: Tensor) -> Tensor:
    """The mean error of the 1, 2, ... surest rows, averaged over every order of tied scores.

    Args:
        score: Of shape ``(rows,)``. Larger means less sure.
        error: Booleans or finite numbers of shape ``(rows,)``.

    Returns:
        Of shape ``(rows,)``. Entry ``k`` is the risk when ``k + 1`` rows are answered.
    """
    _, rows, errors = tied_groups(score, error.double())
    surest_first = (errors / rows).repeat_interleave(rows)
    answered = torch.arange(1, len(score) + 1)
    return surest_first.cumsum(0) / answered


class DeferralRate(Rate):
    """The share of rows that are handed to a human.

    >>> DeferralRate()(torch.tensor([True, False]))
    tensor(0.5000)
    """

    higher_is_better = None

    def update(self, deferred: Tensor) -> None:
        """Adds booleans of shape ``(rows,)``."""
        (deferred,) = booleans(deferred=deferred)
        self._add(deferred)


class Risk(Rate):
    """The error rate among answered rows, ``sum(wrong & ~deferred) / sum(~deferred)`` (El-Yaniv and Wiener, 2010).

    >>> Risk()(torch.tensor([True, False, True]), torch.tensor([False, False, True]))
    tensor(0.5000)
    """

    def update(self, wrong: Tensor, deferred: Tensor) -> None:
        """Adds booleans of shape ``(rows,)``."""
        wrong, deferred = booleans(wrong=wrong, deferred=deferred)
        self._add(wrong[~deferred])


class WrongAnswered(Rate):
    """The share of all rows that were answered wrongly, ``mean(wrong & ~deferred)``.

    It is the number to compare under attack, since an attacker moves the deferral too.

    >>> WrongAnswered()(torch.tensor([True, False, True]), torch.tensor([False, False, True]))
    tensor(0.3333)
    """

    def update(self, wrong: Tensor, deferred: Tensor) -> None:
        """Adds booleans of shape ``(rows,)``."""
        wrong, deferred = booleans(wrong=wrong, deferred=deferred)
        self._add(wrong & ~deferred)


class AdversarialRisk(Risk):
    """The risk when an attacker picks the worst of several tries at each row, as ``worst_case`` orders them.

    >>> AdversarialRisk()(torch.tensor([[True, False], [False, False]]), torch.zeros(2, 2, dtype=torch.bool))
    tensor(0.5000)
    """

    def update(self, wrong: Tensor, deferred: Tensor) -> None:
        """Adds booleans of shape ``(attacks, rows)``, or ``(rows,)`` for one attack."""
        wrong, deferred = booleans(wrong=wrong, deferred=deferred)
        wrong, deferred = worst_case(torch.atleast_2d(wrong), torch.atleast_2d(deferred))
        super().update(wrong, deferred)


class AURC(Ranking):
    """The area under the risk-coverage curve: the mean risk over all coverages (Geifman et al., 2019).

    It has no interval.

    >>> AURC()(torch.tensor([0.1, 0.9]), torch.tensor([False, True]))
    tensor(0.2500)
    """

    def update(self, score: Tensor, wrong: Tensor) -> None:
        """Adds scores, where larger means less sure, and booleans, each of shape ``(rows,)``."""
        (wrong,) = booleans(wrong=wrong)
        self._add(score, wrong)

    @override
    def _rank(self, scores: Tensor, flags: Tensor) -> Estimate:
        return Estimate(float(risk_coverage_curve(scores, flags).mean()))


class ShareAURC(AURC):
    """``AURC`` where a row's loss is a share of its positions."""

    def update(self, score: Tensor, wrong: Tensor) -> None:
        """Adds scores and shares, each of shape ``(rows,)``."""
        self._add(score, wrong)


class MeanShare(Mean):
    """The mean of one share a row, such as that of its positions that are wrong."""

    def update(self, shares: Tensor) -> None:
        """Adds numbers between 0 and 1, of shape ``(rows,)``."""
        self._add(shares)

    @override
    def _estimate(self) -> Estimate:
        return share_interval(*self.moments.tolist())
