"""A user's own images, one folder for each class."""

import os
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from humble_lightning.data.images import Images, image_format
from humble_lightning.data.photos import image_files, is_stray, normalise_name, read_photos
from humble_lightning.data.splits import Content, consecutive
from humble_lightning.errors import HumbleError, check_choice, check_count, check_positive
from humble_lightning.files import existing

#: The split that a folder of each name holds.
SPLIT_FOLDERS = {
    "train": "train",
    "training": "train",
    "val": "val",
    "valid": "val",
    "validation": "val",
    "dev": "val",
    "calibration": "calibration",
    "test": "test",
    "testing": "test",
}
IMAGES_CHECKED_AT_ONCE = 256
MOST_FAULTS_NAMED = 10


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
        if isinstance(image_size, int):
            image_size = [image_size, image_size]
        height, width = image_size
        self.size = [check_count("image_size", height), check_count("image_size", width)]
        self.channels = check_choice("channels", channels, (1, 3))
        self.memory_gb = check_positive("memory_gb", memory_gb, zero=True)
        self.workers = check_count("workers", workers, 0)

    def read(self) -> Content:
        """Returns the images, with the classes numbered in the order of their names. Every file is read once."""
        parts = {part: _files_by_class(folder) for part, folder in self._part_folders().items()}
        names = sorted(parts["train"])
        if len(names) < 2:
            raise HumbleError(f"{self.path} needs a folder of images for each of two classes or more, and has {names}.")
        label_of = {name: label for label, name in enumerate(names)}

        paths: list[str] = []
        labels: list[int] = []
        counts = dict.fromkeys(parts, 0)
        for part, classes in parts.items():
            for name, files in classes.items():
                if name not in label_of:
                    raise HumbleError(f"The {part} folder has the class {name!r}, which the training folder lacks.")
                paths += files
                labels += [label_of[name]] * len(files)
                counts[part] += len(files)

        height, width = self.size
        return Content(
            targets=torch.tensor(labels),
            parts=consecutive(counts),
            names=names,
            input_format=image_format(height, width, self.channels),
            source=str(self.path.resolve()),
            inputs=_Photos(paths, self.size, self.channels).checked(self.memory_gb * 2**30),
            row_names=[normalise_name(path.rpartition(os.sep)[2]) for path in paths],
        )

    def _part_folders(self) -> dict[str, Path]:
        if not self.path.is_dir():
            raise HumbleError(f"{self.path} is not a folder.")
        folders = _subfolders(self.path)
        parts = [SPLIT_FOLDERS.get(folder.name.lower()) for folder in folders]
        if "train" not in parts or not _holds_classes(folders[parts.index("train")]):
            return {"train": self.path}  # a class may well be called "train", and then holds images itself

        part_folders = {}
        for folder, part in zip(folders, parts, strict=True):
            has_images = bool(image_files(folder))
            is_unknown = part is None and has_images
            is_repeated = part is not None and parts.count(part) > 1
            if is_unknown or is_repeated:
                raise HumbleError(
                    f"Cannot tell which split {folder} is. Use train, val, calibration and test, once each."
                )
            if part and has_images:
                part_folders[part] = folder
        return part_folders


class _Photos:
    """Stands in for a tensor of images, and reads the rows that it is indexed with from disk."""

    def __init__(self, paths: list[str], size: list[int], channels: int) -> None:
        self.paths = paths
        self.size = size
        self.channels = channels

    def __getitem__(self, rows: Tensor) -> Tensor:
        paths = [self.paths[row] for row in rows.tolist()]
        images, problems = read_photos(paths, self.size, self.channels)
        faults = [f"{path} ({problem})" for path, problem in zip(paths, problems, strict=True) if problem]
        if faults:
            pronoun = "it" if len(faults) == 1 else "them"
            raise HumbleError(f"Cannot read {'; '.join(faults[:MOST_FAULTS_NAMED])}. Mend or remove {pronoun}.")
        return images

    def checked(self, most_bytes: float) -> Tensor | _Photos:
        """Reads every image once, so that none fails in mid-training, and keeps them if they fit in ``most_bytes``."""
        shape = torch.Size((len(self.paths), *self.size, self.channels))
        chunks = torch.arange(len(self.paths)).split(IMAGES_CHECKED_AT_ONCE)
        if shape.numel() > most_bytes:
            for rows in chunks:
                self[rows]  # raises for an unreadable image
            return self
        images = torch.empty(shape, dtype=torch.uint8)
        for rows in chunks:
            images[rows] = self[rows]
        return images


def _subfolders(folder: Path) -> list[Path]:
    return sorted(entry for entry in folder.iterdir() if entry.is_dir() and not is_stray(entry.name))


def _holds_classes(folder: Path) -> bool:
    return any(image_files(subfolder) for subfolder in _subfolders(folder))


def _files_by_class(folder: Path) -> dict[str, list[str]]:
    """In the order of the classes' names. Two spellings of one name are one class."""
    classes: dict[str, list[str]] = {}
    for subfolder in _subfolders(folder):
        if files := image_files(subfolder):
            classes.setdefault(normalise_name(subfolder.name), []).extend(files)
    if not classes:
        raise HumbleError(f"{folder} has no folders with images. Each class needs a folder of its own.")
    return dict(sorted(classes.items()))
