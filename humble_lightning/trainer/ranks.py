"""Which rows of a data set each process sees, and how their findings come together."""

from typing import Any, TypeVar

import torch
from lightning.pytorch import Trainer
from torch import Tensor
from torch.utils.data import DistributedSampler

from humble_lightning.core.digests import digest, row_fingerprints
from humble_lightning.core.inputs import Inputs, row_count
from humble_lightning.trainer.loaders import sampler_of

T = TypeVar("T")


def gather(trainer: Trainer, value: T) -> list[T]:
    """Every rank's value, on every rank."""
    if trainer.world_size == 1:
        return [value]
    values: list[Any] = [None] * trainer.world_size
    torch.distributed.all_gather_object(values, value)
    return values


class Shard:
    """This rank's part of one loader. Its row ``k`` is row ``k * ranks + rank`` of the whole."""

    def __init__(self, trainer: Trainer, loader: Any) -> None:
        self.rank, self.ranks, self.seen = trainer.global_rank, trainer.world_size, 0
        sampler = sampler_of(loader)
        self.total = len(sampler.dataset) if isinstance(sampler, DistributedSampler) else None  # type: ignore[arg-type]
        self.signature = ""

    def take(self, inputs: Inputs) -> Tensor:
        """The positions of a batch's rows, without the repeats at its end that pad the ranks to one length."""
        positions = torch.arange(self.seen, self.seen + row_count(inputs)) * self.ranks + self.rank
        self.seen += row_count(inputs)
        if self.total is None and self.ranks > 1:
            self.signature = digest([self.signature, row_fingerprints(inputs)])
        return positions if self.total is None else positions[positions < self.total]

    def gather(self, trainer: Trainer, value: T) -> list[T]:
        """Where no sampler split the data and all ranks saw the same rows, those count once."""
        signatures, values = zip(*gather(trainer, (self.signature, value)), strict=True)
        return list(values[:1] if signatures[0] and len(set(signatures)) == 1 else values)
