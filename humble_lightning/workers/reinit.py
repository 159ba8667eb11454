"""Gives a copy of the user's module fresh weights."""

from contextlib import ExitStack
from dataclasses import dataclass, field

import torch
from torch import nn
from torch.nn.utils import parametrize

from humble_lightning.core.architecture import Architecture
from humble_lightning.core.isolation import preserved
from humble_lightning.workers.freshness import shuffle


@dataclass(frozen=True)
class Reset:
    """What is fresh in a member.

    Attributes:
        layers: The names of the layers to reset, ``""`` for the whole module. ``None`` for its ``reset_parameters``.
        copies: For each weight of an average such as an EMA, the trained weight that it starts as a copy of.
        untrained: The layers whose weights are still the constructor's, and are shuffled so as to keep its scheme.
    """

    layers: list[str] | None
    copies: dict[str, str] = field(default_factory=dict)
    untrained: list[str] = field(default_factory=list)

    @torch.no_grad()
    def apply(self, module: nn.Module) -> None:
        """Draws the fresh weights from torch's global generator."""
        architecture = Architecture(module)
        weights = architecture.live_weights()
        before = {source: weights[source].clone() for source in self.copies.values()}
        if self.layers is None:
            module.reset_parameters()  # type: ignore[operator]
        layers = architecture.layers()
        done = {layers[name] for name in self.untrained}
        for name in self.untrained:
            shuffle(layers[name])
        for name in self.layers or ():
            # A last layer's bias may have been set to the shares of rare classes, without which training can stall.
            biases = [weight for part, weight in layers[name].named_parameters(recurse=False) if part == "bias"]
            kept = [bias.clone() for bias in biases]
            _reset(layers[name], done)
            for bias, values in zip(biases, kept, strict=True):
                bias.copy_(values)
        for name, source in self.copies.items():
            if not torch.equal(weights[source], before[source]):
                weights[name].copy_(weights[source])


@torch.no_grad()
def _reset(layer: nn.Module, done: set[nn.Module]) -> None:
    """Resets every trainable part of ``layer``, children first. Frozen parts stay, with their statistics."""
    weights = list(layer.parameters())
    if weights and not any(weight.requires_grad for weight in weights):
        return
    for name, child in layer.named_children():
        if name != "parametrizations":
            _reset(child, done)
    if layer in done:
        return
    done.add(layer)
    own = dict(layer.named_parameters(recurse=False))
    if parametrize.is_parametrized(layer):
        own |= dict(layer.parametrizations.named_parameters())  # type: ignore[union-attr]
    before = {name: weight.clone() for name, weight in own.items() if weight.requires_grad}
    if reset := getattr(layer, "reset_parameters", None) or getattr(layer, "_reset_parameters", None):
        with _frozen_set_aside(layer):
            reset()
    for name, earlier in before.items():
        # Bare and weight-normed parameters have no scheme to repeat. Shuffling keeps their distribution.
        if torch.equal(weight := own[name], earlier):
            weight.copy_(weight.reshape(-1)[torch.randperm(weight.numel())].reshape(weight.shape))


def _frozen_set_aside(layer: nn.Module) -> ExitStack:
    """Scratch tensors take their place. A write to the real ones would copy memory that all workers share."""
    slots = [part._parameters for part in layer.modules()]
    undo = ExitStack()
    undo.enter_context(preserved(slots))
    for parameters in slots:
        frozen = {
            name: weight for name, weight in parameters.items() if weight is not None and not weight.requires_grad
        }
        parameters.update({name: nn.Parameter(torch.empty_like(weight), False) for name, weight in frozen.items()})
    return undo
