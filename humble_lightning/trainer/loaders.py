"""Reading a user's loaders without disturbing them."""

import copy
import itertools
from collections.abc import Iterable, Sized
from typing import Any

import torch
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset, SequentialSampler, Subset

from humble_lightning.trainer.packages import either


def each_loader(loaders: Any) -> list[Any]:
    """The single loaders in whatever Lightning takes for one or several."""
    if loaders is None or (isinstance(loaders, list | tuple | dict) and not loaders):
        return []
    if isinstance(loaders, either("utilities.CombinedLoader")):
        return loaders.flattened
    parts = list(loaders.values()) if isinstance(loaders, dict) else loaders
    if isinstance(parts, list | tuple) and not any(isinstance(p, tuple | list | dict) for p in parts):
        return [loaders] if isinstance(parts[0], torch.Tensor) else list(parts)
    return [loaders]  # one loader, or a list of ready batches


def parts_of(batch: Any, loaders: int) -> list[Any]:
    """Each loader's own batch, from what Lightning makes of several."""
    parts = list(batch.values() if isinstance(batch, dict) else batch) if loaders > 1 else [batch]
    return [part for part in parts if part is not None] if len(parts) == loaders else []


def first_batch(loader: Any) -> Any:
    """Without starting workers or using up a stream. ``None`` where that cannot be done."""
    if isinstance(loader, list | tuple):
        return next(iter(loader), None)
    if not _is_indexed(loader):
        return None
    states = [(generator, generator.get_state()) for generator in generators_of(loader)]
    batches = list(itertools.islice(_batch_indices(loader), 1))
    for generator, state in states:
        generator.set_state(state)
    return next(iter(_with_batches(loader, batches)), None)


def sampler_of(loader: Any) -> Any:
    """What orders a loader's rows, or ``None``."""
    return getattr(getattr(loader, "batch_sampler", None), "sampler", getattr(loader, "sampler", None))


def generators_of(loaders: Any) -> list[torch.Generator]:
    """The random generators that loaders and their samplers have of their own."""
    owners = [owner for loader in each_loader(loaders) for owner in (loader, sampler_of(loader))]
    return list(dict.fromkeys(owner.generator for owner in owners if getattr(owner, "generator", None) is not None))


def unshard(sampler: Any, seed: int = 0) -> None:
    """Makes a distributed sampler, in place, yield every row."""
    if isinstance(sampler, DistributedSampler):
        sampler.num_replicas = 1
        sampler.rank = 0
        sampler.seed = seed
        sampler.num_samples = sampler.total_size = len(sampler.dataset)  # type: ignore[arg-type]


def whole(loader: Any) -> Iterable[Any]:
    """All of a loader's rows, even if the user split them between ranks."""
    sampler = sampler_of(loader)
    if not isinstance(sampler, DistributedSampler) or not _is_indexed(loader) or loader.batch_sampler is None:
        return loader
    unshard(sampler := copy.copy(sampler))
    return _with_batches(loader, _in_batches(list(sampler), loader.batch_size or 32))


def random_batches(loader: Any, rows: int) -> Iterable[Any]:
    """About ``rows`` rows in a random order, since a loader that does not shuffle may be sorted by class."""
    if not _is_indexed(loader):
        return loader
    if loader.batch_size is None:  # a sampler of the user's own forms the batches, or each item is one
        batches = list(_batch_indices(loader))
        batches = [batches[index] for index in torch.randperm(len(batches)).tolist()]
        seen = itertools.accumulate((len(batch) if isinstance(batch, Sized) else 1 for batch in batches), initial=0)
        return _with_batches(loader, [batch for batch, before in zip(batches, seen, strict=False) if before < rows])
    sampler = loader.sampler
    everything = isinstance(sampler, DistributedSampler | SequentialSampler)
    indices = range(len(loader.dataset)) if everything else list(sampler)
    chosen = [indices[index] for index in torch.randperm(len(indices))[:rows].tolist()]
    return _with_batches(loader, _in_batches(chosen, loader.batch_size))


def row_total(loader: Any) -> int | None:
    """The number of rows in a loader, over all ranks, unless it hides that."""
    dataset = getattr(loader, "dataset", None)
    sampler = sampler_of(loader)
    if not isinstance(dataset, Sized) or getattr(loader, "batch_sampler", None) is None:
        return None
    partial = isinstance(sampler, Sized) and not isinstance(sampler, DistributedSampler)
    return min(len(dataset), len(sampler)) if partial else len(dataset)


def drops_rows(loader: Any) -> bool:
    """Whether the loader, or a sampler of its, leaves out a last batch that is not full."""
    parts = (loader, getattr(loader, "batch_sampler", None), sampler_of(loader))
    return any(getattr(part, "drop_last", False) for part in parts)


def base_dataset(loader: Any, indices: Iterable[int] = ()) -> tuple[Any, list[int]]:
    """The data set under any subsets, and where ``indices`` lie in it."""
    dataset: Any = getattr(loader, "dataset", None)
    indices = list(indices)
    while isinstance(dataset, Subset):
        indices = [int(dataset.indices[index]) for index in indices]
        dataset = dataset.dataset
    return dataset, indices


def _is_indexed(loader: Any) -> bool:
    plain = isinstance(loader, DataLoader) and type(loader).__iter__ is DataLoader.__iter__
    return plain and not isinstance(loader.dataset, IterableDataset)


def _batch_indices(loader: DataLoader) -> Iterable[Any]:
    return loader.sampler if loader.batch_sampler is None else loader.batch_sampler


def _in_batches(indices: list[int], size: int) -> list[list[int]]:
    return list(map(list, itertools.batched(indices, size, strict=False)))


def _with_batches(loader: DataLoader, batches: list[Any]) -> DataLoader:
    workers = loader.num_workers if len(batches) > 1 else 0
    order: dict[str, Any] = {"batch_sampler": batches}
    if loader.batch_sampler is None:
        order = {"sampler": batches, "batch_size": None}
    return DataLoader(
        loader.dataset,
        **order,
        collate_fn=loader.collate_fn,
        num_workers=workers,
        multiprocessing_context=loader.multiprocessing_context if workers else None,
        worker_init_fn=loader.worker_init_fn,
    )
