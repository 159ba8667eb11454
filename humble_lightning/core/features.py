"""What a network makes of its inputs: the values that go into its last layer, one vector for each row."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from humble_lightning.core.architecture import Architecture
from humble_lightning.core.draws import Draws
from humble_lightning.core.tensors import at_least_float32
from humble_lightning.core.trees import Inputs, tensors_in


class Reading(NamedTuple):
    """The layer's inputs and outputs, as ``(rows, width)``. Of pixels or tokens, they are the mean."""

    features: Tensor
    logits: Tensor


def is_linear(layer: nn.Module) -> bool:
    """A Linear layer or a convolution. By name, since PyTorch Geometric's Linear does not derive from torch's."""
    if isinstance(layer, nn.Conv2d | nn.Conv3d):
        return layer.groups == 1
    return any(kind.__name__ == "Linear" for kind in type(layer).__mro__) and hasattr(layer, "bias")


@torch.no_grad()
def layers_over_rows(draws: Draws, inputs: Inputs) -> list[str]:
    """The linear layers that run once and on one entry for each row, in the order of their calls."""
    architecture = draws.network.architecture
    calls: list[tuple[str, int]] = []
    with architecture.evaluating(), ExitStack() as hooks:
        for name, layer in architecture.layers().items():
            if is_linear(layer):
                note = lambda layer, args, outputs, name=name: calls.append((name, len(outputs)))  # noqa: E731
                hooks.enter_context(layer.register_forward_hook(note))
        rows = len(draws.plain(inputs))
    names = [name for name, _ in calls]
    return [name for name, length in calls if length in (rows, max(2, rows)) and names.count(name) == 1]


def read(draws: Draws, layer: str | None, inputs: Inputs) -> Reading:
    """Runs the plain network. Without a layer, as for stored outputs, its outputs stand for the features too."""
    if layer is None:
        outputs = _per_row(draws.network.architecture, inputs, draws.plain(inputs))
        return Reading(outputs, outputs)
    outputs, reading = _recorded(draws, layer, inputs, lambda: draws.plain(inputs))
    return Reading(*(part[: outputs.shape[0]] for part in reading))  # a single row may have run twice


def read_alongside[T](draws: Draws, layer: str | None, inputs: Inputs, run: Callable[[], T]) -> tuple[T, Reading]:
    """Calls ``run``, which runs the draws. Where there is only one, that pass gives the reading too."""
    if layer is None or draws.count > 1 or draws.network.architecture.traits.needs_two_rows:
        return run(), read(draws, layer, inputs)
    return _recorded(draws, layer, inputs, run)


def _recorded[T](draws: Draws, name: str, inputs: Inputs, run: Callable[[], T]) -> tuple[T, Reading]:
    architecture = draws.network.architecture
    parts = []

    def record(layer: nn.Module, args: Any, kwargs: Any, outputs: Tensor) -> None:
        pair = (tensors_in((args, kwargs))[0], outputs)
        on_grid = isinstance(layer, nn.Conv2d | nn.Conv3d)
        parts.append([each.flatten(2).mean(2) if on_grid else each.clone() for each in pair])

    with architecture.evaluating(), architecture.layers()[name].register_forward_hook(record, with_kwargs=True):
        result = run()
    return result, Reading(*(_per_row(architecture, inputs, torch.cat(each)) for each in zip(*parts, strict=True)))


def _per_row(architecture: Architecture, inputs: Inputs, values: Tensor) -> Tensor:
    values = at_least_float32(values)
    if values.ndim <= 2:
        return values if values.ndim == 2 else values[:, None]
    padding = architecture.traits.padding
    real = padding.real(inputs) if padding else None
    if real is None or values.ndim > 3 or real.shape[1] != values.shape[1]:
        return values.flatten(1, -2).mean(1)
    return values.where(real[:, :, None], 0).sum(1) / real.sum(1, keepdim=True).clamp(min=1)
