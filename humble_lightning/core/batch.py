"""One batch, and all that depends on how its tensors belong to its rows."""

import dataclasses
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from humble_lightning.core.digests import digest, row_hashes, scramble
from humble_lightning.core.labels import IGNORED
from humble_lightning.core.padding import Padding, without_padding
from humble_lightning.core.tags import Tags
from humble_lightning.core.trees import Inputs, fields_of, take_rows, tensors_in, to_device
from humble_lightning.errors import HumbleError

#: A slice, a mask or a list of positions.
type Index = slice | Tensor | list[int]

# How many edges away a node's neighbours still shape its graph's fingerprint.
NEIGHBOUR_ROUNDS = 3


@dataclass(frozen=True, eq=False)
class Batch:
    """A network's arguments as they are, with their target. It unpacks as ``inputs, target``.

    A batch that cannot be cut, such as a set of graphs, always runs whole. Taking rows from it only notes which of
    them count, so code that serves both kinds runs on ``inputs`` and ``target`` and then calls ``select``.

    Attributes:
        inputs: What the network is called with.
        target: One entry for each row of the network's outputs, or ``None``.
        cuttable: Whether slicing every tensor's first axis gives those rows' inputs.
        size: The number of rows that the network gives for ``inputs``, where it is known.
        kept: The positions of the rows that count, or ``None`` for all.
        padding: What marks the padding of its sequences, if it has any.
        tags: The groups and slices of the rows that run.
    """

    inputs: Inputs
    target: Any = None
    cuttable: bool = False
    size: int | None = None
    kept: Tensor | None = None
    padding: Padding | None = None
    tags: Tags = dataclasses.field(default_factory=Tags)

    @classmethod
    def of(
        cls,
        inputs: Inputs,
        target: Any = None,
        *,
        cuttable: bool = True,
        size: int | None = None,
        padding: Padding | None = None,
    ) -> Batch:
        """A batch that is cuttable if its structure agrees. ``size`` is the number of rows in its outputs."""
        length = shared_length(inputs)
        if cuttable and length is not None:
            return cls(inputs, target, True, length, padding=padding)
        if size is None and isinstance(target, Tensor):
            size = len(torch.atleast_1d(target))
        return cls(inputs, target, False, size)

    def __len__(self) -> int:
        if self.size is None:
            raise HumbleError("A batch that cannot be cut into rows needs a target, a tensor with one entry a row.")
        return self.size if self.kept is None else len(self.kept)

    def __iter__(self) -> Iterator[Any]:
        if self.kept is not None:
            raise HumbleError("Only some rows of this batch may be used. Run batch.inputs, then call batch.select.")
        return iter((self.inputs, self.target))

    def to(self, device: torch.device | str) -> Batch:
        """The same batch on ``device``."""
        inputs, target = to_device((self.inputs, self.target), device)
        return dataclasses.replace(self, inputs=inputs, target=target)

    def take(self, rows: Index) -> Batch:
        """The batch of ``rows``, which are some of these."""
        if self.cuttable:
            part = Batch.of(*take_rows((self.inputs, self.target), rows), padding=self.padding)
            return dataclasses.replace(part, tags=self.tags.take(rows))
        counted = torch.arange(len(self)) if self.kept is None else self.kept
        kept = counted[rows.cpu() if isinstance(rows, Tensor) else rows]
        everything = torch.equal(kept, torch.arange(self.size or 0))
        return dataclasses.replace(self, kept=None if everything else kept)

    def masked(self, mask: Tensor | int | None) -> tuple[Batch, Tensor | slice]:
        """Applies an adapter's ``mask``. Returns the batch of the rows that count, and where they are in this one.

        Positions that do not count lose their label.
        """
        if mask is None or not isinstance(self.target, Tensor):
            return self, slice(None)
        target = self.target
        if (rows := marked_rows(mask, len(target))) is None:
            if not isinstance(mask, Tensor) or mask.numel() != target.numel():
                raise HumbleError(
                    f"The mask fits neither the rows nor the positions of a {tuple(target.shape)} target."
                )
            target = target if target.is_floating_point() else target.long()
            blank = math.nan if target.is_floating_point() else IGNORED
            unlabelled = mask.reshape(target.shape).to(target.device) == 0
            return dataclasses.replace(self, target=target.masked_fill(unlabelled, blank)), slice(None)
        # The rows that run without counting get a valid target, which says nothing of their own.
        target = target.masked_fill(~rows.to(target.device).reshape(-1, *[1] * (target.ndim - 1)), 0)
        rows = self.select(rows)
        return dataclasses.replace(self, target=target).take(rows), rows

    def select[T](self, values: T) -> T:
        """From ``values``, tensors with an entry for each row that ran, the entries of the rows that count."""
        return values if self.kept is None else take_rows(values, self.kept)

    def span(self, rows: Index) -> Index:
        """The rows that must run to answer for ``rows``."""
        return rows if self.cuttable else slice(None)

    def sample(self, rows: int) -> Inputs:
        """The inputs of the first ``rows`` rows, or of as few as can run."""
        return take_rows(self.inputs, slice(rows)) if self.cuttable else self.inputs

    def spans(self, rows: int) -> list[slice]:
        """Consecutive runs of at most ``rows`` rows, or one for the whole of a batch that cannot be cut."""
        if not self.cuttable:
            return [slice(None)]
        return [slice(start, start + rows) for start in range(0, max(1, len(self)), rows)]

    def row_of(self, tensor: Tensor) -> Tensor | None:
        """The row of each entry of the input ``tensor``, shaped to broadcast against it. ``None`` if unknown."""
        membership = None if self.cuttable else self._membership()
        if membership is not None and tensor.shape[:1] == membership.shape:
            return membership.reshape(-1, *[1] * (tensor.ndim - 1))
        if self.size not in tensor.shape:
            return None
        axis = tensor.shape.index(self.size)
        rows = torch.arange(tensor.shape[axis], device=tensor.device)
        return rows.reshape(*[1] * axis, -1, *[1] * (tensor.ndim - axis - 1))

    @property
    def has_own_fingerprints(self) -> bool:
        """Whether a row has the same fingerprint in any batch."""
        return self.cuttable or self._membership() is not None

    @property
    def groups(self) -> Tensor | None:
        """An integer for each row that counts, which is the same for the rows of one sample."""
        return self.select(self.tags.rows).get("group")

    def identities(self) -> Tensor:
        """The groups, or without any the fingerprints: what decides on which side of a split a row lies."""
        return self.fingerprints() if self.groups is None else self.groups

    def fingerprints(self) -> Tensor:
        """One integer for each row that counts, by which equal inputs are recognised."""
        tensors = tensors_in(self.inputs)
        if self.cuttable:
            if self.padding and (real := self.padding.real(self.inputs)) is not None:
                tensors = [without_padding(tensor, real) for tensor in tensors]
            return row_hashes(tensors, len(self))
        if (membership := self._membership()) is not None:
            return self.select(_graph_hashes(tensors, membership))
        whole = int(digest(tensors)[:15], 16)
        return self.select(scramble(whole + torch.arange(self.size or len(self))))

    def _membership(self) -> Tensor | None:
        """The vector that gives each node's graph: sorted, and running from the first row to the last."""
        found = [
            tensor
            for tensor in tensors_in(self.inputs)
            if tensor.ndim == 1 and tensor.dtype == torch.int64 and _numbers_rows(tensor, self.size)
        ]
        return max(found, key=len, default=None)


def marked_rows(mask: Tensor | int, count: int) -> Tensor | None:
    """A mask of rows as ``count`` booleans on the CPU, or ``None`` if it is one of positions."""
    if not isinstance(mask, Tensor) or not mask.ndim:
        return torch.arange(count) < int(mask)
    mask = mask.cpu()
    holds_flags = mask.dtype != torch.int64 or (count > 2 and bool(((mask == 0) | (mask == 1)).all()))
    if holds_flags and mask.numel() == count == len(mask):
        return mask.flatten() != 0
    if mask.ndim == 1 and mask.dtype == torch.int64:
        return torch.zeros(count, dtype=torch.bool).index_fill(0, mask, True)
    return None


def shared_length(inputs: Inputs) -> int | None:
    """The first axis that all tensors share, if they are held in nothing but tuples, lists and dictionaries."""
    if isinstance(inputs, Tensor):
        return inputs.shape[0] if inputs.ndim else None
    lengths = set(_lengths(inputs))
    return lengths.pop() if len(lengths) == 1 else None


def _lengths(value: Any) -> Iterator[int | None]:
    if isinstance(value, Tensor):
        yield from value.shape[:1]
    elif isinstance(value, tuple | list | Mapping):
        for part in fields_of(value).values():
            yield from _lengths(part)
    elif tensors_in(value):
        yield None


def _numbers_rows(vector: Tensor, rows: int | None) -> bool:
    values = vector.unique_consecutive()
    return len(values) == rows and torch.equal(values, torch.arange(len(values), device=values.device))


def _is_edge_list(tensor: Tensor, nodes: int) -> bool:
    if tensor.dtype != torch.int64 or tensor.ndim != 2 or len(tensor) != 2:
        return False
    return bool(((tensor >= 0) & (tensor < nodes)).all())


def _graph_hashes(tensors: list[Tensor], membership: Tensor) -> Tensor:
    """The sum over each graph's nodes of a Weisfeiler-Lehman hash, which no order of nodes or graphs changes."""
    nodes = len(membership)
    edge_lists = [tensor for tensor in tensors if _is_edge_list(tensor, nodes)]
    structure = {id(tensor) for tensor in (membership, *edge_lists)}
    features = [tensor for tensor in tensors if id(tensor) not in structure and tensor.shape[:1] == (nodes,)]
    hashes = row_hashes(features, nodes) + 1
    for edges in edge_lists:
        sources, destinations = edges.cpu()
        for _ in range(NEIGHBOUR_ROUNDS):
            hashes = scramble(hashes.index_add(0, destinations, scramble(hashes)[sources]))
    graphs = torch.zeros(int(membership[-1]) + 1, dtype=torch.int64)
    return graphs.index_add(0, membership.cpu(), scramble(hashes))
