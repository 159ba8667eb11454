"""What a Predictor's inputs must look like."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from humble_lightning.core.batch import Batch
from humble_lightning.core.digests import scramble
from humble_lightning.core.trees import Inputs, named_tensors
from humble_lightning.errors import HumbleError

# The slack admits noise and resampling overshoot, but neither bytes nor standardised pixels.
PIXEL_LIMITS = (-0.75, 1.75)


class InputSpec:
    """The names, types and shapes that a Predictor was calibrated on. An axis seen at two sizes is left free.

    Args:
        tensors: For each input by name: its type, one row's shape, its fixed axes, and whether it holds pixels.
        layout: How the tensors are nested.
        cuttable: Whether they have rows first. If not, any may be absent, since a graph also holds its labels.
    """

    def __init__(
        self, tensors: dict[str, dict[str, Any]] | None = None, layout: Any = None, cuttable: bool = True
    ) -> None:
        self.tensors = tensors or {}
        self.layout = layout
        self.cuttable = cuttable

    def observe(self, batch: Batch) -> None:
        """Widens the description to admit ``batch``."""
        tensors = named_tensors(batch.inputs)
        self.cuttable = self.cuttable and batch.cuttable
        if not self.tensors:
            self.layout = _layout(batch.inputs, iter(tensors))
        for name, tensor in tensors.items():
            shape = list(tensor.shape[1:])
            first = {"dtype": tensor.dtype, "example": shape, "shape": _fixed_axes(tensor), "pixels": tensor.ndim == 4}
            seen = self.tensors.setdefault(name, first)
            seen["varied"] = seen.get("varied", False) or shape != seen["example"]
            sizes = zip(seen["shape"], shape, strict=False)
            seen["shape"] = [old if old == new and self.cuttable else None for old, new in sizes]
            seen["pixels"] = seen["pixels"] and tensor.is_floating_point() and _within(tensor, 0, 1)

    def check(self, inputs: Inputs) -> None:
        """Refuses inputs unlike those observed."""
        if not self.tensors:
            return
        tensors = named_tensors(inputs)
        known = tensors.keys() & self.tensors.keys()
        if not known or (self.cuttable and tensors.keys() != self.tensors.keys()):
            raise HumbleError(f"The predictor expects the inputs {list(self.tensors)}, and got {list(tensors)}.")
        for name in known:
            _check_tensor(name, tensors[name], self.tensors[name])

    def example(self, rows: int) -> Inputs:
        """Made-up inputs of the expected form, which reveal nothing of anyone's data. ``None`` if there are none."""
        if not (self.tensors and self.cuttable):
            return None

        def build(node: Any) -> Inputs:
            if is_tensor_slot(node):
                seen = self.tensors[node["tensor"]]
                shape = torch.Size((rows, *seen["example"]))
                # Hashed, and so the same under any release of torch: a file's check of the code relies on that.
                salt = list(self.tensors).index(node["tensor"]) << 40
                values = (scramble(scramble(torch.arange(1, shape.numel() + 1) + salt)) % 2**16 / 2**16).reshape(shape)
                if not seen["dtype"].is_floating_point:
                    values = torch.ones_like(values)
                return values.to(seen["dtype"])
            if isinstance(node, dict):
                return {key: build(value) for key, value in node.items()}
            if isinstance(node, tuple):
                return tuple(map(build, node))
            return node

        return build(self.layout)


def is_tensor_slot(node: Any) -> bool:
    """Whether a part of a layout stands for one tensor."""
    return isinstance(node, dict) and node.keys() == {"tensor"} and isinstance(node["tensor"], str)


def _layout(inputs: Inputs, names: Iterator[str]) -> Any:
    if isinstance(inputs, Mapping):
        return {key: _layout(value, names) for key, value in inputs.items()}
    if isinstance(inputs, tuple | list):
        return tuple(_layout(value, names) for value in inputs)
    if isinstance(inputs, Tensor):
        return {"tensor": next(names)}
    return inputs if isinstance(inputs, int | float) else None


def _check_tensor(name: str, tensor: Tensor, seen: dict[str, Any]) -> None:
    given = tensor.shape[1:]
    sizes = zip(seen["shape"], given, strict=False)
    if len(given) != len(seen["shape"]) or any(size not in (None, found) for size, found in sizes):
        expected = ", ".join(["rows", *(str(size or "any") for size in seen["shape"])])
        raise HumbleError(f"The predictor expects {name} of shape ({expected}), not {tuple(tensor.shape)}.")
    if tensor.is_floating_point() != seen["dtype"].is_floating_point:
        raise HumbleError(f"The predictor expects {name} of type {seen['dtype']}, not {tensor.dtype}.")
    if seen["pixels"] and not _within(tensor, *PIXEL_LIMITS):
        low, high = tensor.nan_to_num().aminmax()
        raise HumbleError(f"The predictor expects pixels in [0, 1], and {name} runs from {low:.3g} to {high:.3g}.")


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
    outside = (tensor < low) | (tensor > high)
    return not (outside & tensor.isfinite()).any()
