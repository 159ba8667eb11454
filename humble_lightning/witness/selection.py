"""Which rows or positions of the target a step scores, and how the batch tells them."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from humble_lightning.core.batch import marked_rows
from humble_lightning.core.labels import IGNORED
from humble_lightning.core.trees import Path, pick, walk
from humble_lightning.errors import HumbleError
from humble_lightning.witness.origins import Operation, Origin, Scoring, Selection
from humble_lightning.witness.source import key_of, target_source
from humble_lightning.witness.trace import Trace


@dataclass(frozen=True)
class Part:
    """What a scoring holds of a target. Either is ``None`` for all."""

    #: An index of the rows, in the step's own order.
    rows: Tensor | slice | None = None
    #: Booleans of the target's shape.
    positions: Tensor | None = None


def part_of(selection: Selection | None, target: Tensor) -> Part | None:
    """What a selection takes of ``target``, or ``None`` if it is of another tensor."""
    if selection is None:
        return Part()
    values = selection.values
    if isinstance(values, int):
        return Part(rows=slice(values))
    if selection.applied and values.dtype != torch.bool:
        return Part(rows=values) if values.ndim == 1 and (values < len(target)).all() else None
    if values.numel() == len(target):
        return Part(rows=values.flatten() != 0)
    return Part(positions=values.reshape(target.shape) != 0) if values.numel() == target.numel() else None


def ignored_label(scorings: list[Scoring], target: Any, field: int) -> int | None:
    """What the losses leave out, by their setting or by comparing the target with it; else what the metrics do."""
    for alike in ([each for each in scorings if each.is_loss], scorings):
        stated = [each.ignore_index for each in alike if each.ignore_index is not None]
        compared = {_compared_label(each.selection, target, field) for each in alike}
        found = [label for label in (*stated, *compared) if label not in (None, IGNORED)]
        if found and (stated or len(compared) == 1):
            return found[0]
        if stated:
            return IGNORED
    return None


def mask_key(scorings: list[Scoring], trace: Trace, batch: Any, target: Any, field: int) -> Any:
    """Where the batch holds the mask that the losses use, or without a loss the metrics. ``None`` if they use none."""
    selections = [each.selection for each in scorings if each.is_loss] or [each.selection for each in scorings]
    if None in selections:
        return None
    masks = [each for each in selections if each and (isinstance(each.values, int) or each.origin.fields != field)]
    keys = list(dict.fromkeys(_key(selection, trace, batch, target) for selection in masks))
    if len(keys) > 1:
        raise HumbleError(
            f"The step scores the rows of several masks, {keys}. Give the monitor each stage's own: "
            "adapter=Adapter(mask={'train': ..., 'val': ..., 'test': ...})"
        )
    return keys[0] if keys else None


def _key(selection: Selection, trace: Trace, batch: Any, target: Tensor) -> Any:
    values = selection.values
    if isinstance(values, int):
        counts = [path for path, part in walk(batch) if type(part) is int and part == values]
        paths: list[Path] = sorted(counts, key=lambda path: path[-1] != "batch_size")
        if not paths and values >= len(target):
            return None
    else:
        paths = trace.paths_of(selection.origin.fields)
    for path in paths:
        if torch.equal(_flags(pick(batch, path), target), _flags(values, target)):
            return key_of(path)
    source = values if isinstance(values, int) else target_source(selection.origin, batch)
    raise HumbleError(
        "The step scores only some of the batch's rows or positions, and no field of the batch marks just those. Give "
        f"the monitor this line, with a function that takes the batch alone:\n\n    adapter=Adapter(mask=lambda batch: "
        f"{source})"
    )


def _flags(mask: Tensor | int, target: Tensor) -> Tensor:
    rows = marked_rows(mask, len(target))
    return torch.as_tensor(mask).flatten().cpu() != 0 if rows is None else rows


def _compared_label(selection: Selection | None, target: Any, field: int) -> int | None:
    """The one label that a mask made from the target itself leaves out."""
    if selection is None or not field or selection.origin.fields != field or isinstance(selection.values, int):
        return None
    if (label := _unequal_to(selection.origin)) is not None:
        return label
    if selection.values.numel() != target.numel():
        return None
    left_out = target.flatten()[selection.values.flatten() == 0].float().unique()
    labels = left_out[~left_out.isnan()].tolist()
    # Not 0 or 1, which a loss may weigh apart.
    return int(labels[0]) if len(labels) == 1 and labels[0] not in (0, 1) else None


def _unequal_to(origin: Origin) -> int | None:
    """The constant of ``target != constant``, which the first batch need not hold."""
    recipe = origin.recipe
    if not isinstance(recipe, Operation) or not recipe.args or not isinstance(recipe.args[0], Origin):
        return None
    if getattr(recipe.function, "__name__", "") in ("ne", "__ne__") and isinstance(recipe.args[1], int | float):
        return int(recipe.args[1])
    return _unequal_to(recipe.args[0])
