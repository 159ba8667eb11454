"""SWA-Gaussian (Maddox et al., 2019): a Gaussian fitted to the weights that training visits."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from humble_lightning.core.tensors import at_least_float32


class SWAGMoments:
    """Running moments of weight snapshots, in host memory.

    With ``D`` the last ``K`` deviations from the running mean, samples have the covariance
    ``scale * (diag(variance) + D D' / (K - 1))``.

    Args:
        rank: ``K``.
    """

    def __init__(self, rank: int = 20) -> None:
        self.rank = rank
        self.count = 0
        self.shapes: dict[str, list[int]] = {}
        self.mean = torch.empty(0)
        self.squares = torch.empty(0)
        self.deviations: list[Tensor] = []

    def add(self, weights: Mapping[str, Tensor]) -> None:
        """Takes one snapshot. A weight that is new counts as having had its present value in the earlier ones."""
        flat = at_least_float32(torch.cat([weight.detach().reshape(-1).cpu() for weight in weights.values()]))
        shapes = {name: list(weight.shape) for name, weight in weights.items()}
        if list(shapes.items()) != list(self.shapes.items()):
            self.mean = self._rearranged(self.mean, shapes, flat)
            self.squares = self._rearranged(self.squares, shapes, torch.zeros_like(flat))
            self.deviations = [self._rearranged(each, shapes, torch.zeros_like(flat)) for each in self.deviations]
            self.shapes = shapes
        # Welford's update: the mean of squares minus the squared mean would cancel to noise.
        self.count += 1
        step = flat - self.mean
        self.mean = self.mean + step / self.count
        deviation = flat - self.mean
        self.squares = self.squares.addcmul(step, deviation)
        self.deviations = [*self.deviations, deviation][-self.rank :] if self.rank else []

    @property
    def variance(self) -> Tensor:
        """Of each weight, over the snapshots."""
        return self.squares.clamp(min=0) / self.count

    def sample(self, generator: torch.Generator, scale: float = 0.5) -> dict[str, Tensor]:
        """One set of weights by name."""
        noise = self.variance.sqrt_() * torch.randn(len(self.mean), generator=generator)
        if (rank := len(self.deviations)) > 1:
            for deviation, factor in zip(self.deviations, torch.randn(rank, generator=generator), strict=True):
                noise.add_(deviation, alpha=float(factor) / (rank - 1) ** 0.5)
        return _by_name(self.mean.add(noise, alpha=scale**0.5), self.shapes)

    def state_dict(self) -> dict[str, Any]:
        """Tensors and plain values."""
        return {key: getattr(self, key) for key in ("count", "shapes", "mean", "squares", "deviations")}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Takes what ``state_dict`` gave."""
        self.count = state["count"]
        self.shapes = state["shapes"]
        self.mean = state["mean"].cpu()
        self.squares = state["squares"].cpu()
        self.deviations = [deviation.cpu() for deviation in state["deviations"]]

    def _rearranged(self, values: Tensor, shapes: dict[str, list[int]], others: Tensor) -> Tensor:
        """``values`` laid out for ``shapes``, with the part of ``others`` for each weight that they lack."""
        known = _by_name(values, self.shapes)
        parts = [
            known[name] if self.shapes.get(name) == shapes[name] else part
            for name, part in _by_name(others, shapes).items()
        ]
        return torch.cat([part.reshape(-1) for part in parts])


def _by_name(flat: Tensor, shapes: dict[str, list[int]]) -> dict[str, Tensor]:
    parts = flat.split([torch.Size(shape).numel() for shape in shapes.values()])
    return {name: part.reshape(shape) for (name, shape), part in zip(shapes.items(), parts, strict=True)}
