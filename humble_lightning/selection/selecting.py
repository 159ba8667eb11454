"""Streams a pool past a Predictor, and keeps a shortlist of bounded size."""

import dataclasses
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, IterableDataset, SequentialSampler

from humble_lightning.core.adapter import Adapter
from humble_lightning.core.aims import Aims
from humble_lightning.core.conventions import unread_rows
from humble_lightning.core.predictor import Predictor
from humble_lightning.core.trees import Rows, join_rows, take_rows, to_device
from humble_lightning.errors import HumbleError, check_choice, check_count
from humble_lightning.evaluation.reading import peek, uncalibrated, with_tensors
from humble_lightning.selection.strategy import Strategy


@torch.no_grad()
def select(
    predictor: Predictor | nn.Module,
    loader: Iterable[Any],
    count: int,
    by: str = "coverage",
    *,
    labelled: Iterable[int] | Tensor = (),
    seed: int = 0,
) -> Tensor:
    """Chooses the rows of a pool to label next. Memory does not grow with the pool.

    Args:
        predictor: A Predictor, or a trained module.
        loader: Batches of the pool. Labels in them are not read.
        count: How many rows.
        by: ``coverage`` weighs a small margin with lying where no label is. ``margin``, ``bald``, ``batchbald`` and
            ``random`` are the others.
        labelled: The indices of the pool's rows that have a label already. They and their copies are passed over.
        seed: Of the random choices.

    Returns:
        ``count`` distinct indices, the most useful first: into a DataLoader's data set, whatever its sampler, and
        else in the order of the rows. A copy of a chosen row comes only when nothing else is left.

    >>> select(nn.Identity(), [torch.tensor([[9.0, 0], [1, 1], [1, 1], [2, 0]])], 2, by="margin")
    tensor([1, 3])
    """
    count = check_count("count", count)
    kind = Strategy.by_name[check_choice("by", by, Strategy.by_name)]
    labelled = torch.as_tensor(labelled if isinstance(labelled, Tensor) else list(labelled), dtype=torch.int64).cpu()
    loader, order = _in_known_order(loader)
    first, batches = peek(with_tensors(loader), "pool")
    if not isinstance(predictor, Predictor):
        predictor = uncalibrated(predictor, Adapter(), first, Aims())
    strategy = kind(predictor, count)
    shortlist, known = _shortlists(strategy, _described(strategy, batches, order, seed), labelled)
    if len(shortlist["index"]) < count:
        raise HumbleError(f"The pool has {len(shortlist['index'])} usable rows without a label, fewer than {count}.")
    distinct = take_rows(shortlist, ~shortlist["copy"])
    wanted = min(count, len(distinct["index"]))
    chosen = distinct["index"][strategy.choose(distinct, known, wanted) if wanted else slice(0)]
    return torch.cat([chosen, shortlist["index"][shortlist["copy"]]])[:count]


def _in_known_order(loader: Any) -> tuple[Iterable[Any], Tensor | None]:
    """The loader, and where a sampler orders or picks its rows, the index of each in its data set."""
    if not isinstance(loader, DataLoader) or isinstance(loader.dataset, IterableDataset) or not loader.batch_sampler:
        return loader, None
    if loader.batch_size and isinstance(loader.sampler, SequentialSampler) and not loader.drop_last:
        return loader, None
    indices = loader.sampler if loader.batch_size else [row for batch in loader.batch_sampler for row in batch]
    order = torch.tensor(list(indices), dtype=torch.int64).unique()
    options = {"collate_fn": loader.collate_fn, "num_workers": loader.num_workers}
    return DataLoader(loader.dataset, loader.batch_size or 64, sampler=order.tolist(), **options), order  # type: ignore[arg-type]


def _described(strategy: Strategy, batches: Iterable[Any], order: Tensor | None, seed: int) -> Iterator[Rows]:
    predictor = strategy.predictor
    architecture = predictor.draws.network.architecture
    generator = torch.Generator().manual_seed(seed)
    seen = 0
    for batch in batches:
        inputs = architecture.inputs_in(batch)
        predictor.inputs.check(inputs)
        rows = strategy.describe(predictor.placed(inputs), lambda count: 1 - torch.rand(count, generator=generator))
        rows = to_device(rows, "cpu")
        positions = torch.arange(seen, seen := seen + len(rows["merit"]))
        rows["index"] = positions if order is None else order[positions]
        rows["fingerprint"] = dataclasses.replace(architecture.batch(inputs), size=len(positions)).fingerprints()
        if (unread := unread_rows(batch)) is not None:
            rows["merit"] = rows["merit"].masked_fill(unread, torch.nan)
        yield rows


def _shortlists(strategy: Strategy, parts: Iterable[Rows], labelled: Tensor) -> tuple[Rows, Rows]:
    """The rows of the most merit that have no label, and all that have one."""
    pending: list[Rows] = []
    known: list[Rows] = []
    waiting = 0
    for rows in parts:
        # Copies of labelled rows that are yet to come may drop out.
        size = strategy.shortlist_size(rows) + len(labelled)
        has_label = torch.isin(rows["index"], labelled)
        if has_label.any() or not known:
            known.append(take_rows(rows, has_label))
        pending.append(take_rows(rows, ~has_label & ~rows["merit"].isnan()))
        if (waiting := waiting + len(has_label)) > max(size, 4096):
            known = [join_rows(known)]
            pending = [take_rows(_ranked(pending, known[0]), slice(size))]
            waiting = 0
    return take_rows(_ranked(pending, join_rows(known)), slice(size)), join_rows(known)


def _ranked(parts: list[Rows], known: Rows) -> Rows:
    """In the order of merit, with each ``copy`` of a row before it, or of a labelled one, after all others."""
    rows = join_rows([{name: values for name, values in part.items() if name != "copy"} for part in parts])
    order = rows["merit"].argsort(descending=True, stable=True)
    fingerprints = rows["fingerprint"][order]
    _, numbers = fingerprints.unique(return_inverse=True)
    places = torch.arange(len(order))
    firsts = places.scatter_reduce(0, numbers, places, "amin", include_self=False)
    copies = (firsts[numbers] != places) | torch.isin(fingerprints, known["fingerprint"])
    copies, last = copies.sort(stable=True)
    return take_rows(rows, order[last]) | {"copy": copies}
