"""Gives a copy of the user's module fresh weights."""

import torch
from torch import nn
from torch.nn.utils import parametrize


def reset_layers(root: nn.Module) -> None:
    """Resets every trainable part of ``root``, children first. Frozen parts stay, with their statistics."""
    kept = {weight: weight.detach().clone() for weight in root.parameters() if not weight.requires_grad}
    _reset(root, set())
    with torch.no_grad():
        for weight, value in kept.items():
            weight.copy_(value)


@torch.no_grad()
def _reset(layer: nn.Module, done: set[nn.Module]) -> None:
    weights = list(layer.parameters())
    if layer in done or (weights and not any(weight.requires_grad for weight in weights)):
        return
    done.add(layer)
    for name, child in layer.named_children():
        if name != "parametrizations":
            _reset(child, done)
    own = dict(layer.named_parameters(recurse=False))
    if parametrize.is_parametrized(layer):
        own |= dict(layer.parametrizations.named_parameters())  # type: ignore[union-attr]
    before = {name: weight.clone() for name, weight in own.items()}
    if reset := getattr(layer, "reset_parameters", None) or getattr(layer, "_reset_parameters", None):
        reset()
    for name, weight in own.items():
        # Bare and weight-normed parameters have no scheme to repeat. Shuffling keeps their distribution.
        if torch.equal(weight, before[name]):
            weight.copy_(weight.reshape(-1)[torch.randperm(weight.numel())].reshape(weight.shape))
