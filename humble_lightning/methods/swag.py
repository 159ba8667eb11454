"""SWA-Gaussian (Maddox et al., 2019): a Gaussian fitted to the weights that training visits."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn.modules.batchnorm import _BatchNorm

from humble_lightning.core.inputs import Inputs, row_count
from humble_lightning.core.network import Network


class SWAGMoments:
    """Running moments of weight snapshots, in host memory.

    With ``D`` the last ``K`` deviations from the running mean, samples have the covariance
    ``scale * (diag(variance) + D D' / (K - 1))``.
    """

    def __init__(self, rank: int = 20) -> None:
        self.rank = rank
        self.count = 0
        self.shapes: dict[str, list[int]] = {}
        self.mean = self.squares = torch.empty(0)
        self.deviations: list[Tensor] = []

    def add(self, weights: Mapping[str, Tensor]) -> None:
        flat = torch.cat([weight.detach().reshape(-1).cpu() for weight in weights.values()])
        flat = flat.to(torch.promote_types(flat.dtype, torch.float32))
        if not self.count:
            self.shapes = {name: list(weight.shape) for name, weight in weights.items()}
            self.mean, self.squares = torch.zeros_like(flat), torch.zeros_like(flat)
        # Welford's update: the mean of squares minus the squared mean would cancel to noise.
        self.count += 1
        step = flat - self.mean
        self.mean = self.mean + step / self.count
        deviation = flat - self.mean
        self.squares = self.squares.addcmul(step, deviation)
        self.deviations = [*self.deviations, deviation][-self.rank :] if self.rank else []

    @property
    def variance(self) -> Tensor:
        return self.squares.clamp(min=0) / self.count

    def sample(self, generator: torch.Generator, scale: float = 0.5) -> dict[str, Tensor]:
        noise = self.variance.sqrt_() * torch.randn(len(self.mean), generator=generator)
        if (stored := len(self.deviations)) > 1:
            for deviation, factor in zip(self.deviations, torch.randn(stored, generator=generator), strict=True):
                noise.add_(deviation, alpha=float(factor) / (stored - 1) ** 0.5)
        parts = self.mean.add(noise, alpha=scale**0.5).split([torch.Size(s).numel() for s in self.shapes.values()])
        return {name: part.reshape(shape) for (name, shape), part in zip(self.shapes.items(), parts, strict=True)}

    def state_dict(self) -> dict[str, Any]:
        return {key: getattr(self, key) for key in ("count", "shapes", "mean", "squares", "deviations")}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.count, self.shapes = state["count"], state["shapes"]
        self.mean, self.squares = state["mean"].cpu(), state["squares"].cpu()
        self.deviations = [deviation.cpu() for deviation in state["deviations"]]


@torch.no_grad()
def batch_norm_statistics(
    network: Network, overrides: Mapping[str, Tensor], layers: list[str], batches: Iterable[Inputs]
) -> dict[str, Tensor]:
    """The running statistics that the named BatchNorm layers have under ``overrides``, over ``batches``."""
    architecture, weights = network.architecture, network.weights
    fresh = {
        name: torch.zeros_like(weights[name])
        for layer in layers
        for name in (f"{layer}.running_mean", f"{layer}.running_var", f"{layer}.num_batches_tracked")
    }
    weights = weights | {name: tensor.to(weights[name]) for name, tensor in overrides.items()} | fresh
    by_name = architecture.layers()
    norms: list[Any] = [by_name[name] for name in layers]
    momenta, seen = [norm.momentum for norm in norms], 0
    with architecture.evaluating():
        try:
            for inputs in batches:
                if (rows := row_count(inputs)) < 2:
                    continue
                seen += rows
                for norm in norms:
                    norm.training, norm.momentum = True, rows / seen
                architecture.call(weights, inputs)
        finally:
            for norm, momentum in zip(norms, momenta, strict=True):
                norm.training, norm.momentum = False, momentum
    return fresh if seen else {}


def learning_batch_norms(module: torch.nn.Module) -> list[str]:
    """The BatchNorm layers that update their statistics in the module's present modes."""
    return [
        name
        for name, layer in module.named_modules()
        if isinstance(layer, _BatchNorm) and layer.training and layer.track_running_stats
    ]
