"""On one graph, each stage scores other nodes of the same batch. This finds the mask of each."""

import dataclasses
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any

from humble_lightning.core.adapter import Adapter
from humble_lightning.core.architecture import CALL_ERRORS, Architecture
from humble_lightning.core.batch import Batch, marked_rows
from humble_lightning.core.trees import to_device
from humble_lightning.errors import HumbleError
from humble_lightning.witness.rehearsal import has_step, rehearse

STEPS = {"train": "training", "val": "validation", "test": "test"}


def adapter_for(stage: str, architecture: Architecture, batch: Any, adapter: Adapter | None = None) -> Adapter:
    """The adapter with the mask that a stage uses on its batches: the one declared, or else its own step's."""
    adapter = adapter or architecture.adapter
    # Only a test needs slices, and training needs groups only to notice a leak.
    for setting in {"train": ("groups", "slices"), "val": ("slices",), "test": ()}[stage]:
        try:
            adapter.value_of(setting, batch)
        except CALL_ERRORS:
            adapter = dataclasses.replace(adapter, **{setting: None})  # type: ignore[arg-type]
    if isinstance(adapter.mask, dict):
        return adapter.at(stage)
    module = architecture.module
    if adapter.mask is None and (stage != "val" or architecture.traits.cuttable):
        return adapter
    if adapter.mask is not None and not _may_differ(adapter, architecture, batch):
        return adapter
    # Under manual optimisation the training step would move the weights.
    if has_step(module, STEPS[stage]) and (stage != "train" or module.automatic_optimization):
        with suppress(HumbleError):
            placed = to_device(batch, next(module.parameters()).device)
            finding = rehearse(module, STEPS[stage], dataclasses.replace(adapter, mask=None), placed)
            if finding is not None and finding.checked:
                return dataclasses.replace(adapter, mask=finding.adapter.mask)
    if adapter.mask is None:
        return adapter
    raise HumbleError(
        f"One step scores the rows of {adapter.mask!r}, and no {STEPS[stage]} step shows its own. Name each stage's: "
        "adapter=Adapter(mask={'train': ..., 'val': ..., 'test': ...})"
    )


def split_for(
    stage: str | None, architecture: Architecture, batches: Iterable[Any], adapter: Adapter | None = None
) -> Iterator[Batch]:
    """Takes each batch apart, and keeps the rows that the stage scores. With no stage, all."""
    own = None if stage else dataclasses.replace(adapter or architecture.adapter, mask=None, groups=None, slices=None)
    for batch in batches:
        if own is None and stage and not isinstance(batch, Batch):
            own = adapter_for(stage, architecture, batch, adapter)
        yield architecture.split(batch, own)


def _may_differ(adapter: Adapter, architecture: Architecture, batch: Any) -> bool:
    """A mask of positions, or a number of first rows, means the same in every stage."""
    try:
        mask = adapter.mask_of(batch)
    except HumbleError:
        return True
    target = adapter.split(batch, architecture.module)[1]
    if mask is None or target is None or isinstance(mask, int):
        return False
    return marked_rows(mask, len(target)) is not None
