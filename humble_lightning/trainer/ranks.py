"""Which rows of a data set each process sees, and how their findings come together."""

import pickle
from typing import Any

import torch
import torch.nn.functional as F
from lightning.pytorch import Trainer
from torch import Tensor, distributed
from torch.utils.data import DistributedSampler

from humble_lightning.core.adapter import Adapter
from humble_lightning.core.architecture import Architecture
from humble_lightning.core.batch import Batch
from humble_lightning.core.digests import digest
from humble_lightning.errors import HumbleError
from humble_lightning.trainer.loaders import sampler_of

PIECE_BYTES = 2**25


def gather[T](trainer: Trainer, value: T) -> list[T]:
    """Every rank's value, on every rank."""
    if trainer.world_size == 1:
        return [value]
    return gather_through(trainer.strategy.root_device, value)


def gather_through[T](device: torch.device, value: T) -> list[T]:
    """Sends a piece at a time, since ``all_gather_object`` stages every rank's whole value on every GPU."""
    own = bytearray(pickle.dumps(value))
    sizes: list[Any] = [None] * distributed.get_world_size()
    distributed.all_gather_object(sizes, len(own))
    values = []
    for rank, size in enumerate(sizes):
        content = own if rank == distributed.get_rank() else bytearray(size)
        for piece in torch.frombuffer(content, dtype=torch.uint8).split(PIECE_BYTES):
            staged = piece.to(device)
            distributed.broadcast(staged, rank)
            piece.copy_(staged)
        values.append(pickle.loads(content))  # from a rank of this very job
    return values


class Shard:
    """This rank's part of one loader. Its row ``k`` is row ``k * ranks + rank`` of the whole."""

    def __init__(self, trainer: Trainer, loader: Any) -> None:
        self.rank = trainer.global_rank
        self.ranks = trainer.world_size
        self.seen = 0
        sampler = sampler_of(loader)
        self.total = len(sampler.dataset) if isinstance(sampler, DistributedSampler) else None  # type: ignore[arg-type]
        self.signature = ""

    def take(self, batch: Batch) -> Tensor:
        """The positions of a batch's rows, without the repeats at its end that pad the ranks to one length."""
        positions = torch.arange(self.seen, self.seen + len(batch)) * self.ranks + self.rank
        self.seen += len(batch)
        if self.total is not None:
            if self.seen > -(-self.total // self.ranks):
                raise HumbleError(
                    "The data set's items give several rows each, as a graph does its nodes, so the repeats that pad "
                    "the ranks cannot be told apart. Use one device, or Trainer(use_distributed_sampler=False)."
                )
            return positions[positions < self.total]
        if self.ranks > 1:
            self.signature = digest([self.signature, batch.fingerprints()])
        return positions

    def own_rows(self, architecture: Architecture, adapter: Adapter, batch: Any) -> tuple[Batch, Tensor]:
        """A loader's batch, taken apart: the rows that its mask keeps and that are no repeats, and their positions."""
        whole = architecture.tagged(batch, adapter)
        mask = adapter.mask_of(batch)
        if isinstance(mask, int):  # the other rows are neighbours, and no items of the data set
            whole, _ = whole.masked(mask)
            mask = None
        positions = self.take(whole)
        counted, rows = whole.masked(mask)
        positions = F.pad(positions, (0, len(whole) - len(positions)), value=-1)[rows]
        is_own = positions >= 0
        return counted if is_own.all() else counted.take(is_own), positions[is_own]

    def gather[T](self, trainer: Trainer, value: T) -> list[T]:
        """Every rank's value. Where no sampler split the data and all ranks saw the same rows, those count once."""
        signatures, values = zip(*gather(trainer, (self.signature, value)), strict=True)
        all_alike = signatures[0] and len(set(signatures)) == 1
        return list(values[:1] if all_alike else values)
