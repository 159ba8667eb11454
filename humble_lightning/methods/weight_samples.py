"""From sets of weights that were taken in training to draws, each with BatchNorm statistics of its own."""

from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from humble_lightning.core.architecture import plain_name
from humble_lightning.core.batch import Batch
from humble_lightning.core.draws import NetworkDraws, fastest_layout
from humble_lightning.core.network import Network
from humble_lightning.core.trees import Inputs
from humble_lightning.core.twins import layer_of, twins, used_parameters
from humble_lightning.errors import HumbleError


def sampled_draws(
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
        samples: ``count`` sets of weights by name.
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
            raise HumbleError("The network that the step evaluates uses none of the weights that were seen training.")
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
