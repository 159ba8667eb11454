"""Which weights a prediction uses, and which others they are a copy of, as with an average of the weights."""

from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack
from fnmatch import fnmatchcase
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from humble_lightning.core.architecture import Architecture
from humble_lightning.core.isolation import patch
from humble_lightning.core.trees import Inputs, tensors_in


@torch.no_grad()
def used_parameters(architecture: Architecture, inputs: Inputs) -> list[str]:
    """The names of the parameters that a call reads, in the order of their first use."""
    weights = architecture.live_weights()
    reader = _Reader({id(weight): name for name, weight in weights.items() if isinstance(weight, nn.Parameter)})
    with architecture.evaluating(), reader:
        architecture.first_call({}, inputs)
    return list(reader.used)


@torch.no_grad()
def read_directly(architecture: Architecture, inputs: Inputs, layers: Iterable[str]) -> list[str]:
    """Those of ``layers`` whose weights a call computes with outside the layer's own ``forward``."""
    by_name = architecture.layers()
    owners = {id(weight): name for name in layers for weight in by_name[name].parameters(recurse=False)}
    reader = _Reader(dict(owners))

    def hidden(layer: nn.Module) -> Callable[..., Any]:
        forward = layer.forward

        def run(*args: Any, **kwargs: Any) -> Any:
            with torch._C.DisableTorchFunction():
                return forward(*args, **kwargs)

        return run

    with ExitStack() as undo:
        for name in set(owners.values()):
            patch(undo, by_name[name], "forward", hidden(by_name[name]))
        with architecture.evaluating(), reader:
            architecture.first_call({}, inputs)
    return list(reader.used)


def twins(names: Iterable[str], candidates: Iterable[str], weights: Mapping[str, Tensor]) -> dict[str, str]:
    """For each of ``names`` that has one, the single candidate of its shape whose name ends most like its own."""
    by_ending: dict[tuple[str, torch.Size], list[str]] = {}
    for candidate in candidates:
        by_ending.setdefault((candidate.rpartition(".")[2], weights[candidate].shape), []).append(candidate)
    found = {}
    for name in names:
        alike = by_ending.get((name.rpartition(".")[2], weights[name].shape), [])
        lengths = [_shared_ending(name, candidate) for candidate in alike]
        if lengths and lengths.count(max(lengths)) == 1:
            found[name] = alike[lengths.index(max(lengths))]
    return found


def matching(names: Iterable[str], pattern: str) -> list[str]:
    """The names of layers or weights that fit a shell pattern, or lie inside a layer that does."""
    return [name for name in names if fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern}.*")]


def layer_of(name: str) -> str:
    """The name of the layer that holds a weight."""
    return name.partition(".parametrizations.")[0] if ".parametrizations." in name else name.rpartition(".")[0]


def _shared_ending(first: str, second: str) -> int:
    steps = zip(reversed(first.split(".")), reversed(second.split(".")), strict=False)
    return next((count for count, (one, other) in enumerate(steps) if one != other), first.count(".") + 1)


def values_read(function: str, arguments: list[Tensor]) -> list[Tensor]:
    """The arguments whose values a torch function reads, and not only their shape, type or device."""
    if function.endswith("_like") or function.startswith("new_"):
        return []
    return arguments[:1] if function in ("to", "type_as", "view_as", "reshape_as", "expand_as") else arguments


class _Reader(TorchFunctionMode):
    def __init__(self, names: dict[int, str]) -> None:
        super().__init__()
        self.names = names
        self.used: dict[str, None] = {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if tensors_in(result):  # and not only a shape or a device
            read = map(id, values_read(getattr(func, "__name__", ""), tensors_in((args, kwargs))))
            self.used |= {self.names[key]: None for key in read if key in self.names}
        return result
