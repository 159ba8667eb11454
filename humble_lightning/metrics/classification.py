"""Accuracy, proper scores and prediction sets."""

from typing import Any

import torch
from torch import Tensor

from humble_lightning.core.labels import check_probabilities, class_indices
from humble_lightning.core.tensors import at_least_float32
from humble_lightning.errors import HumbleError
from humble_lightning.metrics.base import Mean, Rate


def checked(probs: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
    """Checks a metric's inputs. Logits are refused, never guessed at.

    Args:
        probs: Of shape ``(rows, classes)``.
        target: Classes of shape ``(rows,)``, or one-hot rows.

    Returns:
        The probabilities, detached and in at least single precision, and class indices of shape ``(rows,)``.
    """
    if probs.ndim != 2 or probs.shape[1] < 2:
        raise HumbleError(f"probs needs the shape (rows, classes), with 2 classes or more, not {tuple(probs.shape)}.")
    probs = at_least_float32(probs.detach())
    check_probabilities(probs, "This metric takes probabilities, such as logits.softmax(1), but")
    return probs, class_indices(target, probs)


def is_right(probs: Tensor, target: Tensor) -> Tensor:
    """Returns whether each row of ``probs``, ``(rows, classes)``, puts its target first. A NaN row does not."""
    confidence, label = probs.max(1)
    return (label == target) & ~confidence.isnan()


def log_losses(log_probs: Tensor, target: Tensor) -> Tensor:
    """Returns ``-log p[target]`` for each row of ``log_probs``, ``(rows, classes)``; NaN if the row holds one."""
    of_target = log_probs.gather(1, target[:, None])[:, 0]
    invalid = log_probs.amax(1).isnan()
    return -of_target.masked_fill(invalid, torch.nan)


def brier_losses(probs: Tensor, target: Tensor) -> Tensor:
    """Returns ``sum((p - one_hot(target)) ** 2)`` for each row of ``probs``, ``(rows, classes)``."""
    gaps = probs.scatter_add(1, target[:, None], -torch.ones_like(probs[:, :1]))
    return gaps.square().sum(1)


class Accuracy(Rate):
    """The share of rows whose most probable class is the target. A NaN row counts as wrong.

    >>> Accuracy()(torch.tensor([[0.75, 0.25], [0.75, 0.25]]), torch.tensor([0, 1]))
    tensor(0.5000)
    """

    higher_is_better = True

    def update(self, probs: Tensor, target: Tensor) -> None:
        """Adds probabilities of shape ``(rows, classes)`` and classes of shape ``(rows,)``."""
        probs, target = checked(probs, target)
        self._add(is_right(probs, target))


class NegativeLogLikelihood(Mean):
    """The mean of ``-log p[target]``, in nats.

    Args:
        log: Whether it takes log-probabilities, which stay finite for the most confident errors.

    >>> NegativeLogLikelihood()(torch.tensor([[0.5, 0.5]]), torch.tensor([1]))
    tensor(0.6931)
    """

    plausible = (0.0, 5.0)

    def __init__(self, log: bool = False, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.log = log

    def update(self, probs: Tensor, target: Tensor) -> None:
        """Adds probabilities, or their logarithms, of shape ``(rows, classes)`` and classes of shape ``(rows,)``."""
        if self.log:
            log_probs = probs
            _, target = checked(log_probs.exp(), target)
        else:
            probs, target = checked(probs, target)
            log_probs = probs.log()
        self._add(log_losses(log_probs, target))


class BrierScore(Mean):
    """The mean of ``sum((p - one_hot(target)) ** 2)``, which lies between 0 and 2 (Brier, 1950).

    >>> BrierScore()(torch.tensor([[0.75, 0.25]]), torch.tensor([0]))
    tensor(0.1250)
    """

    plausible = (0.0, 2.0)

    def update(self, probs: Tensor, target: Tensor) -> None:
        """Adds probabilities of shape ``(rows, classes)`` and classes of shape ``(rows,)``."""
        probs, target = checked(probs, target)
        self._add(brier_losses(probs, target))


class SetCoverage(Rate):
    """The share of rows whose prediction set holds the target.

    >>> SetCoverage()(torch.tensor([[True, True], [True, False]]), torch.tensor([1, 1]))
    tensor(0.5000)
    """

    higher_is_better = True

    def update(self, label_set: Tensor, target: Tensor) -> None:
        """Adds booleans of shape ``(rows, classes)`` and classes of shape ``(rows,)``."""
        target = class_indices(target, label_set)
        self._add(label_set.gather(1, target[:, None]))


class Missed(Rate):
    """The share of rows whose prediction set lacks the target.

    >>> Missed()(torch.tensor([[True, True], [True, False]]), torch.tensor([1, 1]))
    tensor(0.5000)
    """

    def update(self, label_set: Tensor, target: Tensor) -> None:
        """Adds booleans of shape ``(rows, classes)`` and classes of shape ``(rows,)``."""
        self._add(~label_set.gather(1, class_indices(target, label_set)[:, None]))


class Overconfidence(Mean):
    """The mean top probability minus the accuracy. Below 0, the model is too modest.

    >>> Overconfidence()(torch.tensor([[0.75, 0.25], [0.75, 0.25]]), torch.tensor([0, 1]))
    tensor(0.2500)
    """

    higher_is_better = None
    plausible = (-1.0, 1.0)

    def update(self, probs: Tensor, target: Tensor) -> None:
        """Adds probabilities of shape ``(rows, classes)`` and classes of shape ``(rows,)``."""
        probs, target = checked(probs, target)
        confidence, label = probs.max(1)
        self._add(confidence - (label == target).to(confidence))


class Cost(Mean):
    """The mean of each row's cost."""

    def update(self, costs: Tensor) -> None:
        """Adds numbers of shape ``(rows,)``."""
        self._add(costs)


class SetSize(Mean):
    """The mean number of classes in a prediction set.

    >>> SetSize()(torch.tensor([[True, True], [True, False]]))
    tensor(1.5000)
    """

    def update(self, label_set: Tensor) -> None:
        """Adds booleans of shape ``(rows, classes)``."""
        self._add(label_set.sum(1).double())
