"""Nested values that hold tensors: tuples, dictionaries, dataclasses, and objects such as graphs."""

import copy
import dataclasses
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

#: What a network is called with: a tensor, a tuple of arguments, a dictionary of keywords, or any object.
type Inputs = Any
#: Tensors by name, each with one entry for each row along its first axis.
type Rows = dict[str, Tensor]
#: The keys, positions and attributes that lead from a nested value to one of its parts.
type Path = tuple[Any, ...]


def fields_of(value: Any) -> dict[Any, Any]:
    """The direct parts of a value, by key, attribute or position. Empty for what is not a container."""
    if isinstance(value, Tensor | str | type | nn.Module):
        return {}
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, tuple | list):
        return dict(zip(getattr(value, "_fields", range(len(value))), value, strict=True))
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)}
    if hasattr(value, "to_dict") and hasattr(value, "to"):  # PyTorch Geometric's graphs
        return value.to_dict()
    attributes = getattr(value, "__dict__", {})
    holds_tensors = any(isinstance(part, Tensor) for part in attributes.values())
    return dict(attributes) if holds_tensors else {}


def walk(value: Any, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    """Yields a value and all its parts with their paths, containers before their contents."""
    yield path, value
    for key, part in fields_of(value).items():
        yield from walk(part, (*path, key))


def tensors_in(value: Any) -> list[Tensor]:
    """Every tensor of a nested value, in order."""
    return [part for _, part in walk(value) if isinstance(part, Tensor)]


def pick(value: Any, key: Any) -> Any:
    """The part at a key, position or attribute, or at a tuple of those. Raises ``LookupError`` if there is none."""
    if isinstance(value, Mapping) and key in value:
        return value[key]
    if isinstance(key, tuple):
        for step in key:
            value = fields_of(value)[step] if isinstance(step, tuple) else pick(value, step)
        return value
    if isinstance(key, int) and isinstance(value, tuple | list | Tensor | Mapping):
        return value[key]
    if key in (fields := fields_of(value)):
        return fields[key]
    if isinstance(key, str) and not isinstance(value, dict) and hasattr(value, key):
        return getattr(value, key)
    raise KeyError(key)


def named_tensors(inputs: Inputs, name: str = "input") -> dict[str, Tensor]:
    """Every tensor, under the name that it has in ONNX and in an attack's ``key``."""
    if isinstance(inputs, Tensor):
        return {name: inputs}
    found: dict[str, Tensor] = {}
    for position, (key, part) in enumerate(fields_of(inputs).items()):
        if isinstance(inputs, tuple | list):
            found |= named_tensors(part, f"{name}_{position}")
        else:
            found |= named_tensors(part, str(key) if name == "input" else f"{name}.{key}")
    return found


def map_tensors(function: Callable[[Tensor], Any], value: Any) -> Any:
    """A copy of a nested value with ``function`` applied to each tensor. The original is left alone."""
    if isinstance(value, Tensor):
        return function(value)
    if isinstance(value, Mapping):
        return {key: map_tensors(function, part) for key, part in value.items()}
    if isinstance(value, tuple | list):
        parts = [map_tensors(function, part) for part in value]
        return type(value)(*parts) if hasattr(value, "_fields") else type(value)(parts)
    # A deep copy rebuilds any object, and takes what its memo holds in place of a copy.
    replacements = {id(tensor): function(tensor) for tensor in tensors_in(value)}
    return copy.deepcopy(value, replacements) if replacements else value


def to_device(value: Any, device: torch.device | str) -> Any:
    """A copy of a nested value with its tensors on ``device``."""
    return map_tensors(lambda tensor: tensor.to(device), value)


def take_rows(value: Any, rows: slice | Tensor | list[int]) -> Any:
    """Indexes the first axis of every tensor that has one."""
    return map_tensors(lambda tensor: tensor[rows] if tensor.ndim else tensor, value)


def join_alike(parts: Iterable[Rows]) -> Iterator[Rows]:
    """Concatenates each run of parts whose rows have the same shapes, as those of padded batches may not."""
    for _, run in itertools.groupby(parts, lambda part: [values.shape[1:] for values in part.values()]):
        first, *others = run
        yield join_rows([first, *others]) if others else first


def add_rows(parts: Iterable[Rows]) -> Rows:
    """Sums tensors of the same name, holding one part at a time."""
    remaining = iter(parts)
    total = next(remaining)
    for part in remaining:
        total = {key: values + part[key] for key, values in total.items()}
    return total


def join_rows(parts: list[Rows]) -> Rows:
    """Concatenates tensors of the same name."""
    return {key: torch.cat([part[key] for part in parts]) for key in parts[0]}
