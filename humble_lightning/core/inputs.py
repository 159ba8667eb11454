"""A network's inputs: one tensor, or a tuple or dictionary of them, with rows along the first axis."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from humble_lightning.errors import HumbleError

Inputs = Any


def map_tensors(function: Callable[[Tensor], Any], inputs: Inputs) -> Inputs:
    if isinstance(inputs, Tensor):
        return function(inputs)
    if isinstance(inputs, Mapping):
        return {key: map_tensors(function, value) for key, value in inputs.items()}
    if isinstance(inputs, tuple | list):
        values = [map_tensors(function, value) for value in inputs]
        return type(inputs)(*values) if hasattr(inputs, "_fields") else type(inputs)(values)
    return inputs


def named_tensors(inputs: Inputs, name: str = "input") -> dict[str, Tensor]:
    if isinstance(inputs, Tensor):
        return {name: inputs}
    if isinstance(inputs, Mapping):
        parts = [(str(key) if name == "input" else f"{name}.{key}", value) for key, value in inputs.items()]
    elif isinstance(inputs, tuple | list):
        parts = [(f"{name}_{index}", value) for index, value in enumerate(inputs)]
    else:
        parts = []
    return {leaf: tensor for key, value in parts for leaf, tensor in named_tensors(value, key).items()}


def first_tensor(inputs: Inputs) -> Tensor:
    for tensor in named_tensors(inputs).values():
        return tensor
    raise HumbleError(
        f"The inputs hold no tensor, only a {type(inputs).__name__}. Pass an `adapter` that turns a batch into "
        "(input tensors, target)."
    )


def row_count(inputs: Inputs) -> int:
    return first_tensor(inputs).shape[0]


def take_rows(inputs: Inputs, rows: slice | Tensor | list[int]) -> Inputs:
    return map_tensors(lambda tensor: tensor[rows] if tensor.ndim else tensor, inputs)


def to_device(inputs: Inputs, device: torch.device | str) -> Inputs:
    return map_tensors(lambda tensor: tensor.to(device), inputs)


def channels_last(tensor: Tensor) -> Tensor:
    """Written with ``permute``, which unlike ``memory_format`` works under vmap. Only images change."""
    return tensor.permute(0, 2, 3, 1).contiguous().permute(0, 3, 1, 2) if tensor.ndim == 4 else tensor


def join_rows(parts: list[dict[str, Tensor]]) -> dict[str, Tensor]:
    return {key: torch.cat([part[key] for part in parts]) for key in parts[0]}


class InputSpec:
    """The names, types and shapes that a Predictor was calibrated on. An axis seen at two sizes is left free."""

    def __init__(self, tensors: dict[str, dict[str, Any]] | None = None, layout: Any = None) -> None:
        self.tensors = tensors or {}
        self.layout = layout

    def observe(self, inputs: Inputs) -> None:
        tensors = named_tensors(inputs)
        if self.layout is None:
            names = iter(tensors)
            self.layout = map_tensors(lambda _: {"tensor": next(names)}, _plain(inputs))
        for name, tensor in tensors.items():
            shape = list(tensor.shape[1:])
            seen = self.tensors.setdefault(
                name,
                {"dtype": tensor.dtype, "example": shape, "shape": _fixed_axes(tensor), "pixels": tensor.ndim == 4},
            )
            seen["shape"] = [old if old == new else None for old, new in zip(seen["shape"], shape, strict=False)]
            seen["pixels"] = seen["pixels"] and tensor.is_floating_point() and _within(tensor, 0, 1)

    def check(self, inputs: Inputs) -> None:
        tensors = named_tensors(inputs)
        if not self.tensors:
            return
        if tensors.keys() != self.tensors.keys():
            raise HumbleError(f"The predictor expects the inputs {list(self.tensors)}, and got {list(tensors)}.")
        for name, tensor in tensors.items():
            seen = self.tensors[name]
            if len(tensor.shape[1:]) != len(seen["shape"]) or any(
                size not in (None, given) for size, given in zip(seen["shape"], tensor.shape[1:], strict=True)
            ):
                expected = ", ".join(["rows", *(str(size or "any") for size in seen["shape"])])
                raise HumbleError(f"The predictor expects {name} of shape ({expected}), not {tuple(tensor.shape)}.")
            if tensor.is_floating_point() != seen["dtype"].is_floating_point:
                raise HumbleError(f"The predictor expects {name} of type {seen['dtype']}, not {tensor.dtype}.")
            # The slack admits noise and resampling overshoot, but neither bytes nor standardised pixels.
            if seen["pixels"] and not _within(tensor, -0.75, 1.75):
                raise HumbleError(
                    f"The predictor expects pixels in [0, 1], and {name} runs from {tensor.nan_to_num().min():.3g} "
                    f"to {tensor.nan_to_num().max():.3g}."
                )

    def example(self, rows: int) -> Inputs:
        """Made-up inputs of the expected form, which reveal nothing of anyone's data."""
        generator = torch.Generator().manual_seed(0)

        def build(node: Any) -> Inputs:
            if isinstance(node, dict) and node.keys() == {"tensor"} and isinstance(node["tensor"], str):
                seen = self.tensors[node["tensor"]]
                values = torch.rand(rows, *seen["example"], generator=generator)
                return (values if seen["dtype"].is_floating_point else torch.ones_like(values)).to(seen["dtype"])
            if isinstance(node, dict):
                return {key: build(value) for key, value in node.items()}
            return tuple(map(build, node)) if isinstance(node, tuple) else node

        return build(self.layout)


def _plain(inputs: Inputs) -> Inputs:
    if isinstance(inputs, Mapping):
        return {key: _plain(value) for key, value in inputs.items()}
    if isinstance(inputs, tuple | list):
        return tuple(map(_plain, inputs))
    return inputs if isinstance(inputs, Tensor | int | float) else None


def _fixed_axes(tensor: Tensor) -> list[int | None]:
    """Tokens and sequences come in lengths that calibration never saw; feature vectors and images do not."""
    fixed = tensor.is_floating_point() and tensor.ndim != 3
    return [size if fixed else None for size in tensor.shape[1:]]


def _within(tensor: Tensor, low: float, high: float) -> bool:
    """Ignores what is not finite: such rows are deferred, and must not fail their whole batch."""
    if not tensor.numel():
        return True
    tensor = tensor.detach()
    if low <= tensor.amin() and tensor.amax() <= high:
        return True
    return not (((tensor < low) | (tensor > high)) & tensor.isfinite()).any()
