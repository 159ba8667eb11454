"""Fixed dropout masks (Gal and Ghahramani, 2016), for all the dropout that a network has in training.

A mask is shared by all rows, and each of its entries is a pure function of the draw, the call and the entry's
coordinates: they are hashed into a stored table of uniform numbers. Positions in a sequence count from its first real
one, so a longer input extends the mask of a shorter one, and padding on either side changes no decision.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from humble_lightning.core.architecture import CALL_ERRORS, Architecture
from humble_lightning.core.draws import NetworkDraws, Noise
from humble_lightning.core.network import Network
from humble_lightning.core.padding import leading_padding
from humble_lightning.core.trees import Inputs, map_tensors, take_rows
from humble_lightning.errors import HumbleError
from humble_lightning.methods.dropout_calls import (
    ALPHA,
    CHANNEL_WISE,
    Intercept,
    dropout_shapes,
    in_training,
    layers_to_wake,
)

TABLE_SIZE = 65_521  # prime, which makes the linear hash pairwise independent
MAX_AXES = 8
CACHED_ENTRIES = 2**24
SELU_FLOOR = -1.7580993408473766


def dropout_draws(
    network: Network, inputs: Inputs, samples: int, generator: torch.Generator, notes: list[str] | None = None
) -> NetworkDraws:
    """The network under ``samples`` fixed masks.

    Args:
        network: One that has dropout.
        inputs: A real batch's, on which the dropout is found.
        samples: The number of masks.
        generator: The source of the masks.
        notes: Takes a note on any dropout that cannot be sampled.

    Returns:
        Draws that differ in their masks alone.
    """
    table = (torch.randperm(TABLE_SIZE, generator=generator) + 0.5) / TABLE_SIZE
    hashes = torch.randint(1, TABLE_SIZE, (samples, 2 + MAX_AXES), generator=generator)
    masks = DropoutMasks(table, hashes, **find_dropout(network.architecture, inputs, notes))
    return NetworkDraws(network, samples, noise=masks.to(network.reference.device))


class DropoutMasks(Noise):
    """Stands in for each dropout.

    Args:
        table: Uniform numbers.
        hashes: For each draw, the factors that turn a call and coordinates into a place in the table.
        row_axes: For each call, the axes that grow with the number of rows.
        position_axes: For each call, the axes that count the positions of a padded sequence.
        awake: The layers that call dropout in training mode only. ``None`` masks plain dropout calls alone.
    """

    kind = "dropout_masks"
    table: Tensor
    hashes: Tensor

    def __init__(
        self,
        table: Tensor,
        hashes: Tensor,
        row_axes: list[list[int]],
        position_axes: list[list[int]] | None = None,
        awake: list[str] | None = None,
    ) -> None:
        super().__init__()
        self.register_buffer("table", table)
        self.register_buffer("hashes", hashes)
        self.row_axes = row_axes
        self.position_axes = position_axes or []
        self.awake = awake
        self._cache: dict[Any, Tensor] = {}

    @contextmanager
    def applied_to(
        self, inputs: Inputs, architecture: Architecture, draw: Tensor, touched: Callable[[], None]
    ) -> Iterator[None]:
        offsets = self._offsets(architecture, inputs)

        def drop(call: int, kind: Any, values: Tensor, rate: float) -> Tensor:
            touched()
            shared = self.row_axes[call] if call < len(self.row_axes) else [0]
            if kind in CHANNEL_WISE:
                shared = [*shared, *range(2, values.ndim)]
            shape = tuple(1 if axis in shared else size for axis, size in enumerate(values.shape))
            kept = self._kept(call, shape, rate, draw)
            if offsets is not None and call < len(self.position_axes):
                kept = _moved(kept, offsets, shared, self.position_axes[call])
            kept = kept.to(values.dtype)
            if kind not in ALPHA:
                return values * (kept / (1 - rate))
            scale = ((1 - rate) * (1 + rate * SELU_FLOOR**2)) ** -0.5
            return scale * (values * kept + SELU_FLOOR * (1 - kept - rate))

        with in_training(architecture, self.awake or []), Intercept(drop, inside=self.awake is not None):
            yield

    def _offsets(self, architecture: Architecture, inputs: Inputs) -> Tensor | None:
        """Each row's padding on the left, unless there is none."""
        padding = architecture.traits.padding
        real = padding.real(inputs) if padding and self.position_axes else None
        if real is None or (not torch.compiler.is_exporting() and real[:, 0].all()):
            return None
        return leading_padding(real)[:, 0]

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


def find_dropout(architecture: Architecture, inputs: Inputs, notes: list[str] | None = None) -> dict[str, Any]:
    """Where a network's dropout is, as arguments of ``DropoutMasks``. Refuses a network without any."""
    name = type(architecture.module).__name__
    cuttable = architecture.batch(inputs).cuttable
    probe = take_rows(inputs, [0, 0]) if cuttable else inputs
    awake, passed_over = layers_to_wake(architecture, probe)
    shapes, outputs = dropout_shapes(architecture, probe, awake)
    if not shapes:
        raise HumbleError(
            f"MC dropout found no dropout call with a rate above 0 in {name}'s forward pass, so all draws would be "
            "the same. Add an nn.Dropout and train with it, or use Laplace."
        )
    if passed_over and notes is not None:
        notes.append(
            f"The dropout of {' and '.join(passed_over)} is not sampled, since its training mode changes more than "
            "that. Call it through an nn.Dropout in either mode."
        )
    if not cuttable:
        # The first axis counts rows, nodes or edges, unless the rows come later, as in a sequence-first layout.
        rows = [[axis for axis, size in enumerate(shape[:-1]) if size == len(outputs)][:1] for shape in shapes]
        return {"row_axes": [[0, *axes] for axes in rows], "awake": awake}
    larger, _ = dropout_shapes(architecture, take_rows(inputs, [0, 0, 0]), awake)
    if len(shapes) != len(larger):
        raise HumbleError(f"{name} calls dropout once for each row, so MC dropout cannot share masks between rows.")
    row_axes = list(map(_differing_axes, shapes, larger, strict=True))
    return {"row_axes": row_axes, "position_axes": _position_axes(architecture, probe, shapes, awake), "awake": awake}


def _position_axes(
    architecture: Architecture, probe: Inputs, shapes: list[torch.Size], awake: list[str]
) -> list[list[int]]:
    """The axes as long as the padded sequence that shrink with it, in calls that have one axis for the two rows."""
    padding = architecture.traits.padding
    if padding is None or (real := padding.real(probe)) is None:
        return []
    length = real.shape[1]
    # At the padded end, so that no row becomes empty.
    rest = slice(-1) if real[0, 0] else slice(1, None)
    shortened = map_tensors(lambda tensor: tensor[:, rest] if tensor.shape[:2] == real.shape else tensor, probe)
    try:
        shorter, _ = dropout_shapes(architecture, shortened, awake)
    except CALL_ERRORS:  # a network of one length
        shorter = []
    if len(shorter) != len(shapes):
        return [[axis for axis, size in enumerate(shape[:-1]) if axis and size == length] for shape in shapes]
    pairs = zip(shapes, shorter, strict=True)
    return [[axis for axis in _differing_axes(shape, other) if shape[axis] == length] for shape, other in pairs]


def _differing_axes(first: torch.Size, second: torch.Size) -> list[int]:
    return [axis for axis, size in enumerate(first) if size != second[axis]]


def _moved(kept: Tensor, offsets: Tensor, shared: list[int], position_axes: list[int]) -> Tensor:
    """Each row's mask, moved right by the row's padding. ``shared`` starts with the axis of the rows."""
    for axis in position_axes:
        if axis in shared or not shared:
            continue
        positions = torch.arange(kept.shape[axis], device=kept.device)
        places = (_along(positions, axis, kept.ndim) - _along(offsets, shared[0], kept.ndim)).clamp(min=0)
        kept, places = torch.broadcast_tensors(kept, places)
        kept = kept.gather(axis, places)
    return kept


def _along(vector: Tensor, axis: int, rank: int) -> Tensor:
    return vector.reshape(*[1] * axis, -1, *[1] * (rank - axis - 1))
