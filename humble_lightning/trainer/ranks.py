"""Which rows of a data set each process sees, and how their findings come together."""

from typing import Any

import torch
from lightning.pytorch import Trainer
from torch import Tensor
from torch.utils.data import DistributedSampler

from humble_lightning.core.batch import Batch
from humble_lightning.core.digests import digest
from humble_lightning.trainer.loaders import sampler_of


def gather[T](trainer: Trainer, value: T) -> list[T]:
    """Every rank's value, on every rank."""
    if trainer.world_size == 1:
        return [value]
    values: list[Any] = [None] * trainer.world_size
    torch.distributed.all_gather_object(values, value)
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
            return positions[positions < self.total]
        if self.ranks > 1:
            self.signature = digest([self.signature, batch.fingerprints()])
        return positions

    def gather[T](self, trainer: Trainer, value: T) -> list[T]:
        """Every rank's value. Where no sampler split the data and all ranks saw the same rows, those count once."""
        signatures, values = zip(*gather(trainer, (self.signature, value)), strict=True)
        all_alike = signatures[0] and len(set(signatures)) == 1
        return list(values[:1] if all_alike else values)
