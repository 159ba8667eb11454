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

from humble_lightning.core.architecture import Architecture
from humble_lightning.core.draws import NetworkDraws, Noise
from humble_lightning.core.network import Network
from humble_lightning.core.trees import Inputs, take_rows
from humble_lightning.errors import HumbleError

TABLE_SIZE = 65_521  # prime, which makes the linear hash pairwise independent
MAX_AXES = 8
CACHED_ENTRIES = 2**24
SELU_FLOOR = -1.7580993408473766

_CHANNEL_WISE = {F.dropout1d, F.dropout2d, F.dropout3d, F.feature_alpha_dropout}
_ALPHA = {F.alpha_dropout, F.feature_alpha_dropout}
_SIGNATURES = {function: inspect.signature(function) for function in {F.dropout, *_CHANNEL_WISE, *_ALPHA}}


def dropout_draws(network: Network, inputs: Inputs, samples: int, generator: torch.Generator) -> NetworkDraws:
    """The network under ``samples`` fixed masks.

    Args:
        network: One that calls dropout.
        inputs: A real batch's, on which the dropout calls are found.
        samples: The number of masks.
        generator: The source of the masks.

    Returns:
        Draws that differ in their masks alone.
    """
    table = (torch.randperm(TABLE_SIZE, generator=generator) + 0.5) / TABLE_SIZE
    hashes = torch.randint(1, TABLE_SIZE, (samples, 2 + MAX_AXES), generator=generator)
    masks = DropoutMasks(table, hashes, dropout_row_axes(network.architecture, inputs))
    return NetworkDraws(network, samples, noise=masks.to(network.reference.device))


class DropoutMasks(Noise):
    """Stands in for each dropout call.

    Args:
        table: Uniform numbers.
        hashes: For each draw, the factors that turn a call and coordinates into a place in the table.
        row_axes: For each dropout call, the axes that grow with the number of rows.
    """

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
            shared = self.row_axes[call] if call < len(self.row_axes) else [0]
            if function in _CHANNEL_WISE:
                shared = [*shared, *range(2, values.ndim)]
            shape = tuple(1 if axis in shared else size for axis, size in enumerate(values.shape))
            kept = self._kept(call, shape, rate, draw).to(values.dtype)
            if function not in _ALPHA:
                return values * (kept / (1 - rate))
            scale = ((1 - rate) * (1 + rate * SELU_FLOOR**2)) ** -0.5
            return scale * (values * kept + SELU_FLOOR * (1 - kept - rate))

        return _Intercept(drop)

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
    """For each dropout call, the axes along which its mask is shared. Refuses a network without one."""
    name = type(architecture.module).__name__
    cuttable = architecture.batch(inputs).cuttable
    shapes, rows = _dropout_shapes(architecture, take_rows(inputs, [0, 0]) if cuttable else inputs)
    if not shapes:
        raise HumbleError(
            f"MC dropout found no dropout call with a rate above 0 in {name}'s forward pass, so all draws would be "
            "the same. Add an nn.Dropout and train with it, or use Laplace. The `dropout` argument of an LSTM, GRU "
            "or attention layer cannot be sampled."
        )
    if not cuttable:
        # The first axis counts rows, nodes or edges, unless the rows come later, as in a sequence-first layout.
        return [[0, *[axis for axis, size in enumerate(shape[:-1]) if size == rows][:1]] for shape in shapes]
    larger, _ = _dropout_shapes(architecture, take_rows(inputs, [0, 0, 0]))
    if len(shapes) != len(larger):
        raise HumbleError(f"{name} calls dropout once for each row, so MC dropout cannot share masks between rows.")
    return [
        [axis for axis, size in enumerate(two) if size != three[axis]]
        for two, three in zip(shapes, larger, strict=True)
    ]


def _dropout_shapes(architecture: Architecture, inputs: Inputs) -> tuple[list[torch.Size], int]:
    """The shape at each dropout call, and the number of rows."""
    shapes = []

    def record(call: int, function: Any, values: Tensor, rate: float) -> Tensor:
        shapes.append(values.shape)
        return values

    with torch.no_grad(), architecture.evaluating(), _Intercept(record):
        outputs = architecture.call({}, inputs)
    return shapes, len(outputs)


class _Intercept(TorchFunctionMode):
    """Replaces dropout calls, whatever their ``training`` flag. Being active, it also turns off fused attention."""

    def __init__(self, replace: Callable[[int, Any, Tensor, float], Tensor]) -> None:
        super().__init__()
        self.replace = replace
        self.calls = 0

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func not in _SIGNATURES:
            return func(*args, **(kwargs or {}))
        given = _SIGNATURES[func].bind(*args, **(kwargs or {}))
        given.apply_defaults()
        values = given.arguments["input"]
        rate = given.arguments["p"]
        if not 0 < rate < 1:
            return values
        result = self.replace(self.calls, func, values, rate)
        self.calls += 1
        return values.copy_(result) if given.arguments["inplace"] and result is not values else result
