"""The names of a project's classes or targets, which must belong to the model's outputs one for one."""

from collections.abc import Mapping
from typing import Any

from humble_lightning.core.plain import plain
from humble_lightning.errors import HumbleError
from humble_lightning.trainer.loaders import base_dataset, each_loader


def numbered_classes(loader: Any) -> list[str] | None:
    """The classes of a data set that numbers those it finds, as torchvision's folders do, in that order."""
    dataset, _ = base_dataset(loader)
    numbers = getattr(dataset, "class_to_idx", None)
    if not isinstance(numbers, Mapping) or getattr(dataset, "target_transform", None) is not None:
        return None
    if sorted(numbers.values()) != list(range(len(numbers))):
        return None
    return [str(name) for name in sorted(numbers, key=numbers.__getitem__)]


def check_same_classes(training: list[str] | None, loaders: Any, split: str) -> None:
    """Refuses data whose labels mean other classes than they did in training."""
    for loader in each_loader(loaders):
        pairs = enumerate(zip(training or (), numbered_classes(loader) or (), strict=False))
        for label, (trained, found) in pairs:
            if trained != found:
                raise HumbleError(
                    f"The label {label} means {trained!r} in the training data and {found!r} in the {split} data. "
                    "Give every split the same classes, or the same class_to_idx."
                )


def fitting_names(
    owner: Any, loader: Any, training: list[str] | None, count: int
) -> tuple[list[str] | None, list[str]]:
    """The first list of ``count`` names that the datamodule or the data has, and notes on any that do not fit."""
    holders = (owner, base_dataset(loader)[0])
    attributes = [getattr(each, name, None) for each in holders for name in ("target_names", "class_names", "classes")]
    lists = [names for names in (*map(plain, attributes), training) if isinstance(names, list | tuple)]
    for names in lists:
        if len(names) == count:
            return [str(name) for name in names], []
    numbered = numbered_classes(loader)
    if numbered is not None and training is None and len(numbered) < count:
        raise HumbleError(
            f"The calibration data has the {len(numbered)} classes {numbered}, and the model has {count}, so its "
            "labels may mean other classes than the model's. Give it every class; or if they are right, pass names=."
        )
    notes = [
        f"The data has {len(names)} names and the model {count} outputs, so answers are numbers." for names in lists
    ]
    return None, notes[:1]
