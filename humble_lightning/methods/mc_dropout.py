"""Fixed dropout masks (Gal and Ghahramani, 2016), for every dropout call that a network makes.

A mask is shared by all rows, and each of its entries is a pure function of the draw, the call and the entry's
coordinates: they are hashed into a stored table of uniform numbers. A longer input therefore extends the mask of a
shorter one, and padding at the end changes no decision.
"""

import inspect
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from humble_lightning.core.draws import NetworkDraws, Noise
from humble_lightning.core.inputs import Inputs, take_rows
from humble_lightning.core.network import Architecture, Network
from humble_lightning.errors import HumbleError

TABLE_SIZE = 65_521  # prime, which makes the linear hash pairwise independent
MAX_AXES = 8
CACHED_ENTRIES = 2**24
SELU_FLOOR = -1.7580993408473766

_CHANNEL_WISE = {F.dropout1d, F.dropout2d, F.dropout3d, F.feature_alpha_dropout}
_ALPHA = {F.alpha_dropout, F.feature_alpha_dropout}
_SIGNATURES = {function: inspect.signature(function) for function in {F.dropout, *_CHANNEL_WISE, *_ALPHA}}


class _Intercept(TorchFunctionMode):
    """Replaces dropout calls, whatever their ``training`` flag. Being active, it also turns off fused attention."""

    def __init__(self, replace: Callable[[int, Any, Tensor, float], Tensor]) -> None:
        super().__init__()
        self.replace, self.calls = replace, 0

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func not in _SIGNATURES:
            return func(*args, **(kwargs or {}))
        given = _SIGNATURES[func].bind(*args, **(kwargs or {}))
        given.apply_defaults()
        values, rate = given.arguments["input"], given.arguments["p"]
        if not 0 < rate < 1:
            return values
        self.calls += 1
        result = self.replace(self.calls - 1, func, values, rate)
        return values.copy_(result) if given.arguments["inplace"] and result is not values else result


class DropoutMasks(Noise):
    """``row_axes`` lists, for each dropout call, the axes that grow with the number of rows."""

    kind = "dropout_masks"
    table: Tensor
    hashes: Tensor

    def __init__(self, table: Tensor, hashes: Tensor, row_axes: list[list[int]]) -> None:
        super().__init__()
        self.register_buffer("table", table)
        self.register_buffer("hashes", hashes)
        self.row_axes = row_axes
        self._cache: dict[Any, Tensor] = {}

    def applied(self, architecture: Architecture, draw: Tensor, touched: Callable[[], None]) -> _Intercept:
        def drop(call: int, function: Any, values: Tensor, rate: float) -> Tensor:
            touched()
            row_axes = self.row_axes[call] if call < len(self.row_axes) else [0]
            shape = tuple(
                1 if axis in row_axes or (function in _CHANNEL_WISE and axis > 1) else size
                for axis, size in enumerate(values.shape)
            )
            kept = self._kept(call, shape, rate, draw).to(values.dtype)
            if function not in _ALPHA:
                return values * (kept / (1 - rate))
            scale = ((1 - rate) * (1 + rate * SELU_FLOOR**2)) ** -0.5
            return scale * (values * kept + SELU_FLOOR * (1 - kept - rate))

        return _Intercept(drop)

    def arguments(self) -> dict[str, Any]:
        return {"table": self.table, "hashes": self.hashes, "row_axes": self.row_axes}

    def _kept(self, call: int, shape: tuple[int, ...], rate: float, draw: Tensor) -> Tensor:
        pick = draw.reshape(1)
        if torch.compiler.is_exporting() or len(self.hashes) * torch.Size(shape).numel() > CACHED_ENTRIES:
            return self._masks(self.hashes.index_select(0, pick), call, shape, rate)[0]
        key = (call, shape, rate, self.table.device)
        if key not in self._cache:
            if sum(masks.numel() for masks in self._cache.values()) > 8 * CACHED_ENTRIES:
                self._cache.clear()
            with torch.inference_mode(False):
                self._cache[key] = self._masks(self.hashes, call, shape, rate)
        return self._cache[key].index_select(0, pick)[0]

    def _masks(self, hashes: Tensor, call: int, shape: tuple[int, ...], rate: float) -> Tensor:
        factors = hashes.reshape(*hashes.shape, *[1] * len(shape))
        index = factors[:, 0] + factors[:, 1] * call
        for axis, size in enumerate(shape):
            positions = torch.arange(size, device=hashes.device).reshape(-1, *[1] * (len(shape) - axis - 1))
            index = index + factors[:, 2 + axis] * positions
        return self.table[index % TABLE_SIZE] >= rate


def dropout_row_axes(architecture: Architecture, inputs: Inputs) -> list[list[int]]:
    """Finds the dropout calls, and their row axes, by running two rows and then three."""

    def shapes(rows: int) -> list[torch.Size]:
        seen = []

        def record(call: int, function: Any, values: Tensor, rate: float) -> Tensor:
            seen.append(values.shape)
            return values

        with torch.no_grad(), architecture.evaluating(), _Intercept(record):
            architecture.call({}, take_rows(inputs, [0] * rows))
        return seen

    two, three = shapes(2), shapes(3)
    name = type(architecture.module).__name__
    if not two:
        raise HumbleError(
            f"MC dropout found no dropout call with a rate above 0 in {name}'s forward pass, so all draws would be "
            "the same. Add an nn.Dropout and train with it, or use Laplace. The `dropout` argument of an LSTM, GRU "
            "or attention layer cannot be sampled."
        )
    if len(two) != len(three):
        raise HumbleError(f"{name} calls dropout once for each row, so MC dropout cannot share masks between rows.")
    return [[axis for axis in range(len(a)) if a[axis] != b[axis]] for a, b in zip(two, three, strict=True)]


def dropout_draws(network: Network, inputs: Inputs, samples: int, generator: torch.Generator) -> NetworkDraws:
    table = (torch.randperm(TABLE_SIZE, generator=generator) + 0.5) / TABLE_SIZE
    hashes = torch.randint(1, TABLE_SIZE, (samples, 2 + MAX_AXES), generator=generator)
    masks = DropoutMasks(table, hashes, dropout_row_axes(network.architecture, inputs))
    return NetworkDraws(network, samples, noise=masks.to(network.reference.device))
