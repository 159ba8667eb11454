"""Accuracy, proper scores and prediction sets. ``probs`` has shape ``(rows, classes)``; ``target`` holds classes."""

from typing import Any

import torch
from torch import Tensor

from humble_lightning.core.labels import check_probabilities, class_indices
from humble_lightning.errors import HumbleError
from humble_lightning.metrics.base import Mean, Rate


def checked(probs: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
    """Logits are refused, never guessed at."""
    if probs.ndim != 2 or probs.shape[1] < 2:
        raise HumbleError(f"probs needs the shape (rows, classes), with 2 classes or more, not {tuple(probs.shape)}.")
    probs = probs.detach().to(torch.promote_types(probs.dtype, torch.float32))
    check_probabilities(probs, "This metric takes probabilities, such as logits.softmax(1), but")
    return probs, class_indices(target, probs)


def is_right(probs: Tensor, target: Tensor) -> Tensor:
    confidence, label = probs.max(1)
    return (label == target) & ~confidence.isnan()


def log_losses(log_probs: Tensor, target: Tensor) -> Tensor:
    return -log_probs.gather(1, target[:, None])[:, 0].masked_fill(log_probs.amax(1).isnan(), torch.nan)


def brier_losses(probs: Tensor, target: Tensor) -> Tensor:
    return probs.scatter_add(1, target[:, None], -torch.ones_like(probs[:, :1])).square().sum(1)


class Accuracy(Rate):
    """A NaN row counts as wrong."""

    higher_is_better = True

    def update(self, probs: Tensor, target: Tensor) -> None:
        self._add(is_right(*checked(probs, target)))


class NegativeLogLikelihood(Mean):
    """In nats. With ``log=True`` it takes log-probabilities, which stay finite for the most confident errors.

    >>> NegativeLogLikelihood()(torch.tensor([[0.5, 0.5]]), torch.tensor([1]))
    tensor(0.6931)
    """

    plausible = (0.0, 5.0)

    def __init__(self, log: bool = False, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.log = log

    def update(self, probs: Tensor, target: Tensor) -> None:
        plain, target = checked(probs.exp() if self.log else probs, target)
        self._add(log_losses(probs if self.log else plain.log(), target))


class BrierScore(Mean):
    """The squared distance from the one-hot target, summed over classes: 0 to 2.

    >>> BrierScore()(torch.tensor([[0.75, 0.25]]), torch.tensor([0]))
    tensor(0.1250)
    """

    plausible = (0.0, 2.0)

    def update(self, probs: Tensor, target: Tensor) -> None:
        self._add(brier_losses(*checked(probs, target)))


class SetCoverage(Rate):
    """How often ``label_set``, booleans of shape ``(rows, classes)``, holds the target."""

    higher_is_better = True

    def update(self, label_set: Tensor, target: Tensor) -> None:
        self._add(label_set.gather(1, class_indices(target, label_set)[:, None]))


class SetSize(Mean):
    def update(self, label_set: Tensor) -> None:
        self._add(label_set.sum(1).double())
