"""SWA-Gaussian (Maddox et al., 2019): a Gaussian fitted to the weights that training visits."""

from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from humble_lightning.core.architecture import plain_name
from humble_lightning.core.batch import Batch
from humble_lightning.core.draws import NetworkDraws, fastest_layout
from humble_lightning.core.network import Network
from humble_lightning.core.tensors import at_least_float32
from humble_lightning.core.trees import Inputs
from humble_lightning.core.twins import layer_of, twins, used_parameters
from humble_lightning.errors import HumbleError


def swag_draws(
    network: Network,
    inputs: Inputs,
    samples: Iterable[Mapping[str, Tensor]],
    count: int,
    trained: Collection[str],
    norms: list[str],
    training: Callable[[], Iterable[Batch]],
) -> NetworkDraws:
    """The network under sampled weights, each set with BatchNorm statistics of its own.

    Where the prediction comes from an average of the trained weights, the samples take the average's place.

    Args:
        network: The fitted network.
        inputs: A real batch's.
        samples: ``count`` sets of weights by name, from ``SWAGMoments.sample``.
        count: The number of draws.
        trained: The names of the weights that the optimisers moved.
        norms: The BatchNorm layers that updated their statistics in training.
        training: Gives the training rows to compute those from.

    Returns:
        Draws that override the trained weights.
    """
    architecture = network.architecture
    used = used_parameters(architecture, architecture.batch(inputs).sample(2))
    sources = {}
    if not set(map(unpruned, used)) & set(trained):
        sources = twins(used, [name for name in trained if name in network.weights], network.weights)
        if used and not sources:
            raise HumbleError("The network that the step evaluates uses none of the weights that SWAG saw training.")
    norms = [name for name in norms if f"{name}.running_mean" in network.weights]
    norms = [*norms, *{layer_of(name) for name, source in sources.items() if layer_of(source) in norms}]
    batches = []
    if norms:
        laid_out = fastest_layout(network, inputs)
        batches = [(laid_out(batch.inputs), len(batch)) for batch in training()]

    def complete(sample: Mapping[str, Tensor]) -> dict[str, Tensor]:
        weights = {name: sample[source] for name, source in sources.items()} or _placed(sample, network.weights)
        return weights | batch_norm_statistics(network, weights, norms, batches)

    return NetworkDraws.from_weights(network, count, map(complete, samples))


def unpruned(name: str) -> str:
    """The name that a parameter has before it is pruned, and again when that is made permanent."""
    return plain_name(name).removesuffix("_orig")


def _placed(sample: Mapping[str, Tensor], weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The sample's part of what the network has now. Entries that were pruned for good stay at zero."""
    placed = {}
    for name, weight in weights.items():
        if (values := sample.get(unpruned(name))) is not None and values.shape == weight.shape:
            placed[name] = values.masked_fill(weight.cpu() == 0, 0) if weight.ndim > 1 and not weight.all() else values
    return placed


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


@torch.no_grad()
def batch_norm_statistics(
    network: Network, overrides: Mapping[str, Tensor], layers: list[str], batches: Iterable[tuple[Inputs, int]]
) -> dict[str, Tensor]:
    """The running statistics that BatchNorm ``layers`` have under ``overrides``, over inputs and their row counts."""
    architecture = network.architecture
    weights = network.weights
    fresh = {
        name: torch.zeros_like(weights[name])
        for layer in layers
        for name in (f"{layer}.running_mean", f"{layer}.running_var", f"{layer}.num_batches_tracked")
    }
    weights = weights | {name: tensor.to(weights[name]) for name, tensor in overrides.items()} | fresh
    by_name = architecture.layers()
    norms: list[Any] = [by_name[name] for name in layers]
    momenta = [norm.momentum for norm in norms]
    seen = 0
    with architecture.evaluating():
        try:
            for inputs, rows in batches:
                if rows < 2:
                    continue
                seen += rows
                for norm in norms:
                    norm.training = True
                    norm.momentum = rows / seen
                architecture.call(weights, inputs)
        finally:
            for norm, momentum in zip(norms, momenta, strict=True):
                norm.training = False
                norm.momentum = momentum
    # A layer that the prediction does not run keeps what it had.
    ran = [layer for layer in layers if fresh[f"{layer}.num_batches_tracked"]]
    return {name: tensor for name, tensor in fresh.items() if layer_of(name) in ran}


def learning_batch_norms(module: nn.Module) -> list[str]:
    """The BatchNorm layers that update their statistics in the module's present modes."""
    return [
        name
        for name, layer in module.named_modules()
        if isinstance(layer, _BatchNorm) and layer.training and layer.track_running_stats
    ]
