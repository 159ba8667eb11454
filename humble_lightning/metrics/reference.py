"""How close predictions come to those of a reference, such as HMC's (Izmailov et al., 2021)."""

import torch
from torch import Tensor

from humble_lightning.errors import HumbleError
from humble_lightning.metrics.base import Rate
from humble_lightning.metrics.deferral import MeanShare

#: Where two mixtures are compared: so many standard deviations from the mean of each.
GRID = torch.linspace(-5, 5, 101)
ROWS_AT_ONCE = 64


class Agreement(Rate):
    """The share of rows whose likeliest class is the reference's.

    >>> Agreement()(torch.tensor([[0.6, 0.4], [0.2, 0.8]]), torch.tensor([[0.9, 0.1], [0.7, 0.3]]))
    tensor(0.5000)
    """

    higher_is_better = True

    def update(self, probs: Tensor, reference: Tensor) -> None:
        """Adds probabilities, both of shape ``(rows, classes)``."""
        _check_shapes(probs, reference)
        self._add((probs.argmax(1) == reference.argmax(1)) & ~(probs + reference).isnan().any(1))


class TotalVariation(MeanShare):
    """The mean over rows of ``sum(|probs - reference|) / 2``.

    >>> TotalVariation()(torch.tensor([[0.6, 0.4], [0.2, 0.8]]), torch.tensor([[0.9, 0.1], [0.7, 0.3]]))
    tensor(0.4000)
    """

    def update(self, probs: Tensor, reference: Tensor) -> None:  # type: ignore[override]
        """Adds probabilities, both of shape ``(rows, classes)``."""
        _check_shapes(probs, reference)
        self._add((probs.double() - reference.double()).abs().sum(1) / 2)


def mixture_distances(first: tuple[Tensor, Tensor], second: tuple[Tensor, Tensor]) -> Tensor:
    """The total variation between two mixtures of Gaussians, as a mean over targets: ``(rows,)``.

    Args:
        first: The means and the variances, each of shape ``(rows, draws, targets)``.
        second: The same, with any number of draws.
    """
    distances = []
    for parts in zip(*(each.double().split(ROWS_AT_ONCE) for each in (*first, *second)), strict=True):
        mixtures = (parts[:2], parts[2:])
        edges = torch.cat([_spanning(*mixture) for mixture in mixtures], dim=-1).sort().values
        below = [
            torch.special.ndtr((edges - means[..., None]) / variances[..., None].sqrt().clamp(min=1e-30)).mean(1)
            for means, variances in mixtures
        ]
        distances.append((below[0] - below[1]).diff().abs().sum(-1).mean(1) / 2)
    return torch.cat(distances)


def _spanning(means: Tensor, variances: Tensor) -> Tensor:
    spread = variances.mean(1, keepdim=True) + means.var(1, correction=0, keepdim=True)
    return means.mean(1, keepdim=True)[..., None] + spread.sqrt()[..., None] * GRID


def _check_shapes(probs: Tensor, reference: Tensor) -> None:
    if probs.ndim != 2 or probs.shape != reference.shape:
        raise HumbleError(
            f"Both need the shape (rows, classes), not {tuple(probs.shape)} and {tuple(reference.shape)}."
        )
