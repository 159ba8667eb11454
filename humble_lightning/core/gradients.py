"""Gradients with respect to inputs: which tensor moves, in what units, and how many rows at a time."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

from humble_lightning.core.inputs import Inputs, map_tensors, named_tensors, row_count
from humble_lightning.core.predictor import Predictor
from humble_lightning.core.task import at_least_float32
from humble_lightning.errors import HumbleError

# The most numbers that one backward pass keeps.
BACKWARD_LIMIT = {"cpu": 2**25, "accelerator": 2**29}


@contextmanager
def differentiating() -> Iterator[None]:
    """Works inside inference mode too, for tensors cloned within it."""
    with torch.inference_mode(False), torch.enable_grad():
        yield


def by_rows(predictor: Predictor, inputs: Inputs, function: Callable[[slice], Tensor]) -> Tensor:
    """Joins ``function`` of each run of rows that is small enough to differentiate through all draws."""
    limit = BACKWARD_LIMIT["cpu" if predictor.device.type == "cpu" else "accelerator"]
    step = max(1, limit // max(1, predictor.draws.footprint))
    return torch.cat([function(slice(start, start + step)) for start in range(0, row_count(inputs), step)])


class Perturbed:
    """The one input tensor that may be changed, in its declared units: ``clean = input * std + mean``."""

    def __init__(
        self,
        inputs: Inputs,
        bounds: tuple[float, float] | None,
        mean: Sequence[float] | float = 0.0,
        std: Sequence[float] | float = 1.0,
        key: str | None = None,
    ) -> None:
        self._inputs, self.bounds = map_tensors(lambda tensor: tensor.detach().clone(), inputs), bounds
        floats = {name: t for name, t in named_tensors(self._inputs).items() if t.is_floating_point()}
        if not floats:
            raise HumbleError("No input is floating-point, so none can be moved along a gradient. Tokens cannot.")
        if key is None and len(floats) == 1:
            (key,) = floats
        if key not in floats:
            raise HumbleError(f"Choose the input to perturb with key=, one of {list(floats)}.")
        self.key, self._original = key, floats[key]
        self.clean = at_least_float32(self._original)
        self._scaled = (mean, std) != (0.0, 1.0)
        if self._scaled:
            self._mean, self._std = self._per_channel("mean", mean), self._per_channel("std", std)
            self.clean = self.clean * self._std + self._mean
        if bounds is not None:
            self._check_bounds(*bounds)

    def inputs(self, values: Tensor) -> Inputs:
        """The network's inputs with ``values`` in place of the clean ones."""
        moved = (self._original + (values - self.clean) / self._std if self._scaled else values).to(
            self._original.dtype
        )
        return map_tensors(lambda tensor: moved if tensor is self._original else tensor, self._inputs)

    def clip(self, values: Tensor) -> Tensor:
        return values if self.bounds is None else values.clamp(*self.bounds)

    def per_row(self, values: Tensor) -> Tensor:
        return values.reshape(-1, *[1] * (self.clean.ndim - 1))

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
