"""A user's own images, one folder for each class."""

import os
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from humble_lightning.data.images import Images, image_format
from humble_lightning.data.photos import image_files, is_stray, normal, read_photos
from humble_lightning.data.splits import Content, consecutive
from humble_lightning.errors import HumbleError, check_choice, check_count, check_positive
from humble_lightning.files import existing

SPLIT_FOLDERS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "dev"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
    "calibration": "calibration",
}
CHECKED_AT_ONCE = 256


class ImageFolders(Images):
    """Reads ``path/class/image``, or ``path/train/class/image`` beside ``val``, ``calibration`` or ``test``.

    Args:
        path: The top folder.
        image_size: The side, or the height and width, that images are resized to.
        channels: 3 for colour, 1 for grey.
        memory_gb: A set that takes more than this once resized is read from disk batch by batch.
        workers: Processes that read ahead for such a set.
    """

    def __init__(
        self,
        path: str | Path,
        image_size: int | list[int] = 64,
        channels: int = 3,
        memory_gb: float = 2.0,
        workers: int = 0,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.path = existing(path, "image folder")
        height, width = [image_size] * 2 if isinstance(image_size, int) else image_size
        self.size = [check_count("image_size", height), check_count("image_size", width)]
        self.channels = check_choice("channels", channels, (1, 3))
        self.memory_gb, self.workers = (
            check_positive("memory_gb", memory_gb, zero=True),
            check_count("workers", workers, 0),
        )

    def read(self) -> Content:
        parts = {part: _classes(folder) for part, folder in self._part_folders().items()}
        names = sorted(parts["train"])
        if len(names) < 2:
            raise HumbleError(f"{self.path} needs a folder of images for each of two classes or more, and has {names}.")
        for part, classes in parts.items():
            if unknown := sorted(classes.keys() - set(names)):
                raise HumbleError(f"The {part} folder has the class {unknown[0]!r}, which the training folder lacks.")
        labels = {name: label for label, name in enumerate(names)}
        pairs = [
            (file, labels[name]) for classes in parts.values() for name, files in classes.items() for file in files
        ]
        photos = _Photos([file for file, _ in pairs], self.size, self.channels)
        return Content(
            targets=torch.tensor([label for _, label in pairs]),
            parts=consecutive({part: sum(map(len, classes.values())) for part, classes in parts.items()}),
            names=names,
            input_format=image_format(*self.size, self.channels),  # type: ignore[call-arg]
            source=str(self.path.resolve()),
            inputs=photos.checked(self.memory_gb * 2**30),
            row_names=[normal(file.rpartition(os.sep)[2]) for file in photos.paths],
        )

    def _part_folders(self) -> dict[str, Path]:
        if not self.path.is_dir():
            raise HumbleError(f"{self.path} is not a folder.")
        folders = _subfolders(self.path)
        parts = [SPLIT_FOLDERS.get(folder.name.lower()) for folder in folders]
        # A class may well be called "train", and then holds images itself.
        if "train" not in parts or not any(map(image_files, _subfolders(folders[parts.index("train")]))):
            return {"train": self.path}
        for folder, part in zip(folders, parts, strict=True):
            if (part is None and image_files(folder)) or (part and parts.count(part) > 1):
                raise HumbleError(
                    f"Cannot tell which split {folder} is. Use train, val, calibration and test, once each."
                )
        return {part: folder for part, folder in zip(parts, folders, strict=True) if part and image_files(folder)}


class _Photos:
    def __init__(self, paths: list[str], size: list[int], channels: int) -> None:
        self.paths, self.size, self.channels = paths, size, channels

    def __getitem__(self, rows: Tensor) -> Tensor:
        paths = [self.paths[row] for row in rows.tolist()]
        images, problems = read_photos(paths, self.size, self.channels)
        if faults := [f"{path} ({problem})" for path, problem in zip(paths, problems, strict=True) if problem]:
            raise HumbleError(
                f"Cannot read {'; '.join(faults[:10])}. Mend or remove {'it' if len(faults) == 1 else 'them'}."
            )
        return images

    def checked(self, limit: float) -> "Tensor | _Photos":
        """Reads every image once, so that none fails in mid-training, and keeps them if they fit in ``limit`` bytes."""
        shape = torch.Size((len(self.paths), *self.size, self.channels))
        kept = torch.empty(shape, dtype=torch.uint8) if shape.numel() <= limit else None
        for rows in torch.arange(len(self.paths)).split(CHECKED_AT_ONCE):
            images = self[rows]
            if kept is not None:
                kept[rows] = images
        return self if kept is None else kept


def _subfolders(folder: Path) -> list[Path]:
    return sorted(entry for entry in folder.iterdir() if entry.is_dir() and not is_stray(entry.name))


def _classes(folder: Path) -> dict[str, list[str]]:
    classes: dict[str, list[str]] = {}
    for each in sorted(_subfolders(folder), key=lambda each: normal(each.name)):
        if files := image_files(each):
            classes.setdefault(normal(each.name), []).extend(files)
    if not classes:
        raise HumbleError(f"{folder} has no folders with images. Each class needs a folder of its own.")
    return classes
