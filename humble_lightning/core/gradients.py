"""Gradients with respect to inputs: which tensor moves, in what units, and how many rows at a time."""

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

from humble_lightning.core.batch import Batch
from humble_lightning.core.conventions import TARGET_KEYS
from humble_lightning.core.predictor import Predictor
from humble_lightning.core.tensors import at_least_float32
from humble_lightning.core.trees import Inputs, map_tensors, named_tensors
from humble_lightning.errors import HumbleError

# The most numbers that one backward pass keeps.
BACKWARD_LIMIT = {"cpu": 2**25, "accelerator": 2**29}


@contextmanager
def differentiating() -> Iterator[None]:
    """Turns gradients on. It works inside inference mode too, for tensors cloned within it."""
    with torch.inference_mode(False), torch.enable_grad():
        yield


def input_gradient(loss: Tensor, values: Tensor) -> Tensor:
    """The gradient of the rows' summed loss, with zeros where there is none."""
    if not loss.requires_grad:
        return torch.zeros_like(values)
    return torch.autograd.grad(loss.sum(), values, materialize_grads=True)[0].nan_to_num()


def by_rows(predictor: Predictor, batch: Batch, function: Callable[[Batch], Tensor]) -> Tensor:
    """Joins ``function`` of each part of ``batch`` that is small enough to differentiate through all draws."""
    limit = BACKWARD_LIMIT["cpu" if predictor.device.type == "cpu" else "accelerator"]
    rows = max(1, limit // max(1, predictor.draws.footprint))
    return torch.cat([function(batch.take(span)) for span in batch.spans(rows)])


class Perturbed:
    """The one input tensor that may be changed, in its declared units: ``clean = input * std + mean``.

    Args:
        batch: The clean batch.
        bounds: The range of valid values, or ``None``. Inputs outside it are refused.
        mean: With ``std``, what the loader has normalised by, for each channel.
        std: See ``mean``.
        key: The input's name, where several are floating-point.
    """

    def __init__(
        self,
        batch: Batch,
        bounds: tuple[float, float] | None,
        mean: Sequence[float] | float = 0.0,
        std: Sequence[float] | float = 1.0,
        key: str | None = None,
    ) -> None:
        self.batch = batch
        self.bounds = bounds
        self._inputs = map_tensors(lambda tensor: tensor.detach().clone(), batch.inputs)
        tensors = named_tensors(self._inputs)
        self.key = _choose_input(tensors, key)
        self._original = tensors[self.key]
        self.clean = at_least_float32(self._original)
        self._scaled = (mean, std) != (0.0, 1.0)
        if self._scaled:
            self._std = self._per_channel("std", std)
            self.clean = self.clean * self._std + self._per_channel("mean", mean)
        if bounds is not None:
            self._check_bounds(*bounds)

    def inputs(self, values: Tensor) -> Inputs:
        """The network's inputs with ``values`` in place of the clean ones."""
        if self._scaled:
            values = self._original + (values - self.clean) / self._std
        moved = values.to(self._original.dtype)
        if moved.element_size() < 4:
            moved = _rounded_towards(self._original, moved, values)
        return map_tensors(lambda tensor: moved if tensor is self._original else tensor, self._inputs)

    def clip(self, values: Tensor) -> Tensor:
        """The nearest values within the bounds."""
        return values if self.bounds is None else values.clamp(*self.bounds)

    def per_row(self, values: Tensor) -> Tensor:
        """One value for each row, shaped to broadcast against the input."""
        return values[self._row_of]

    def over_rows(self, values: Tensor, reduce: str) -> Tensor:
        """The ``sum`` or ``amax`` of each row's entries in a tensor shaped like the input."""
        if self.batch.cuttable:
            return getattr(torch, reduce)(values.reshape(len(values), -1), dim=1)
        rows = self._row_of.expand_as(values).reshape(-1)
        empty = values.new_zeros(self.batch.size or 0)
        return empty.scatter_reduce(0, rows, values.reshape(-1), reduce, include_self=False)

    @functools.cached_property
    def _row_of(self) -> Tensor:
        if (rows := self.batch.row_of(self.clean)) is None:
            raise HumbleError(f"Cannot tell which row each entry of {self.key} belongs to. Choose another with key=.")
        return rows.clone()

    def _per_channel(self, name: str, values: Sequence[float] | float) -> Tensor:
        tensor = self.clean.new_tensor(values).reshape(-1, *[1] * (self.clean.ndim - 2))
        if len(tensor) not in (1, self.clean.shape[1]):
            raise HumbleError(f"{name} has {len(tensor)} entries, and the inputs have {self.clean.shape[1]} channels.")
        return tensor

    def _check_bounds(self, low: float, high: float) -> None:
        rounding = max(1e-5, 2 * torch.finfo(self._original.dtype).eps) * (high - low)
        finite = self.clean.nan_to_num(low, low, low)
        if finite.numel() and (finite.amin() < low - rounding or finite.amax() > high + rounding):
            raise HumbleError(
                f"The inputs run from {finite.min():.3g} to {finite.max():.3g}, outside the bounds "
                f"({low:g}, {high:g}). Declare the mean= and std= that the loader normalises with, or set bounds= "
                "(None for unbounded)."
            )


def _rounded_towards(clean: Tensor, rounded: Tensor, exact: Tensor) -> Tensor:
    """Rounding to half precision could move a value further than the budget allows."""
    with torch.no_grad():
        too_far = (rounded.float() - clean.float()).abs() > (exact - clean.float()).abs()
        correction = (rounded.nextafter(clean) - rounded).where(too_far, 0)
    return rounded + correction


def _choose_input(tensors: dict[str, Tensor], key: str | None) -> str:
    floats = [name for name, tensor in tensors.items() if tensor.is_floating_point()]
    if not floats:
        raise HumbleError("No input is floating-point, so none can be moved along a gradient. Tokens cannot.")
    candidates = [name for name in floats if name not in TARGET_KEYS] or floats  # a graph holds its own target
    if key is None and len(candidates) == 1:
        return candidates[0]
    if key not in floats:
        raise HumbleError(f"Choose the input to perturb with key=, one of {candidates}.")
    return key
