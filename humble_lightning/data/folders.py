"""A user's own images, one folder for each class."""

import itertools
import logging
import os
import re
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from humble_lightning.core.tags import hashes
from humble_lightning.data.images import Images, image_format
from humble_lightning.data.photos import (
    has_image_ending,
    image_files,
    is_stray,
    leads_back,
    normalise_name,
    read_photos,
)
from humble_lightning.data.splits import Content, consecutive
from humble_lightning.errors import HumbleError, check_choice, check_count, check_positive, check_sides
from humble_lightning.files import existing

log = logging.getLogger(__name__)

#: The split that a folder holds whose name has this word.
SPLIT_FOLDERS = {
    "train": "train",
    "training": "train",
    "val": "val",
    "valid": "val",
    "validation": "val",
    "dev": "val",
    "calib": "calibration",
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
        white: The value of white in files of more than 8 bits, such as 4095 for 12. By default 65535, or 1 for floats.
        top_is_class: Whether the top folders are the classes, even if they look like splits.
        groups: A regular expression that finds, in each image's path below its class, the sample that it belongs to,
            such as ``patient\\d+``. The images of one sample share a split.
        slices: The same, for the parts that get figures of their own, such as sites.
    """

    def __init__(
        self,
        path: str | Path,
        image_size: int | list[int] = 64,
        channels: int = 3,
        memory_gb: float = 2.0,
        workers: int = 0,
        white: int | None = None,
        top_is_class: bool = False,
        groups: str | None = None,
        slices: str | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.path = existing(path, "image folder")
        self.size = list(check_sides("image_size", image_size))
        self.channels = check_choice("channels", channels, (1, 3))
        self.memory_gb = check_positive("memory_gb", memory_gb, zero=True)
        self.workers = check_count("workers", workers, 0)
        self.white = None if white is None else check_count("white", white)
        self.top_is_class = top_is_class
        self.patterns = {tag: _compiled(tag, text) for tag, text in (("groups", groups), ("slices", slices)) if text}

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

        _check_linked_folders(paths)
        height, width = self.size
        input_format = image_format(height, width, self.channels)
        if self.white is not None:
            input_format["white"] = self.white
        inputs = _Photos(paths, self.size, self.channels, self.white).checked(self.memory_gb * 2**30)
        # A photo is its bytes, under any name. Once edited, it is still known by its place.
        identities = hashes(Path(path).read_bytes() for path in paths)
        top = len(str(self.path))
        depth = 2 if self._part_folders()["train"] == self.path else 3
        below_classes = ["/".join(normalise_name(path[top:]).split(os.sep)[depth:]) for path in paths]  # noqa: PTH206
        places = hashes(normalise_name(os.path.splitext(path[top:])[0]) for path in paths)  # noqa: PTH122
        return Content(
            targets=torch.tensor(labels),
            parts=consecutive(counts),
            names=names,
            input_format=input_format,
            source=str(self.path.resolve()),
            inputs=inputs,
            row_names=[normalise_name(path.rpartition(os.sep)[2]) for path in paths],
            keys=torch.stack([identities, places], 1),
            tags={tag: _found(tag, pattern, below_classes) for tag, pattern in self.patterns.items()},
        )

    def _part_folders(self) -> dict[str, Path]:
        if not self.path.is_dir():
            raise HumbleError(f"{self.path} is not a folder.")
        if self.top_is_class:
            return {"train": self.path}
        folders = _subfolders(self.path)
        parts = [_split_named(folder.name) for folder in folders]
        # A class may well be called "train", and then holds images itself.
        if "train" not in parts or not _class_names(folders[parts.index("train")]):
            _check_are_classes(folders, parts)
            return {"train": self.path}

        part_folders = {}
        for folder, part in zip(folders, parts, strict=True):
            has_images = bool(image_files(folder))
            is_unknown = part is None and has_images
            is_repeated = part is not None and parts.count(part) > 1
            if is_unknown or is_repeated:
                raise HumbleError(
                    f"Cannot tell which split {folder} is. Use train, val, calibration and test, once each. "
                    "If the top folders are the classes, set top_is_class."
                )
            if part and has_images:
                part_folders[part] = folder
        return part_folders


class _Photos:
    """Stands in for a tensor of images, and reads the rows that it is indexed with from disk."""

    def __init__(self, paths: list[str], size: list[int], channels: int, white: int | None) -> None:
        self.paths = paths
        self.size = size
        self.channels = channels
        self.white = white

    def __getitem__(self, rows: Tensor) -> Tensor:
        paths = [self.paths[row] for row in rows.tolist()]
        images, problems = read_photos(paths, self.size, self.channels, self.white)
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


def _compiled(tag: str, pattern: str) -> re.Pattern:
    try:
        return re.compile(pattern)
    except re.PatternError as error:
        raise HumbleError(f"{tag} must be a regular expression, and {pattern!r} is none: {error}.") from None


def _found(tag: str, pattern: re.Pattern, paths: list[str]) -> np.ndarray:
    """What the pattern's first brackets match, or else all of it."""
    texts = []
    for path in paths:
        if not (match := pattern.search(path)) or not (text := match[min(1, pattern.groups)]):
            raise HumbleError(f"{tag}={pattern.pattern!r} finds nothing in {path}.")
        texts.append(text)
    return np.array(texts, dtype=object)


def _entries(folder: Path) -> list[Path]:
    try:
        return sorted(entry for entry in folder.iterdir() if not is_stray(entry.name))
    except OSError as error:
        raise HumbleError(f"Cannot list the folder {folder}: {error.strerror}.") from error


def _subfolders(folder: Path) -> list[Path]:
    return [entry for entry in _entries(folder) if entry.is_dir() and not leads_back(entry)]


def _split_named(name: str) -> str | None:
    """The split in a name such as ``training_set``, ``TestData`` or ``val2017``."""
    words = re.findall(r"[a-z]+", name.lower())
    stems = {re.sub(r"(data)?(set|data|images)$", "", word) for word in words}
    splits = {SPLIT_FOLDERS[stem] for stem in stems if stem in SPLIT_FOLDERS}
    if len(splits) != 1:
        return None
    return splits.pop()


def _class_names(folder: Path) -> set[str]:
    return {normalise_name(subfolder.name) for subfolder in _subfolders(folder) if image_files(subfolder)}


def _check_are_classes(folders: list[Path], parts: list[str | None]) -> None:
    """Splits under unknown names, or without classes inside, would train a model to tell the splits apart."""
    advice = (
        "If they are the classes, set top_is_class. If they are splits, lay them out as train/CLASS and test/CLASS."
    )
    if {"train"} < set(parts) - {None} and None not in parts:
        raise HumbleError(f"The folders {[folder.name for folder in folders]} look like splits. {advice}")
    nested = {folder: names for folder in folders if len(names := _class_names(folder)) > 1}
    for first, second in itertools.combinations(nested, 2):
        shared = sorted(nested[first] & nested[second])
        if len(shared) > 1:
            raise HumbleError(f"{first} and {second} both hold the folders {shared[:MOST_FAULTS_NAMED]}. {advice}")


def _check_linked_folders(paths: list[str]) -> None:
    """A link from one class or split into another would give its photos two labels."""
    seen: dict[str, str] = {}
    for folder in dict.fromkeys(path.rpartition(os.sep)[0] for path in paths):
        other = seen.setdefault(os.path.realpath(folder), folder)
        if other != folder:
            raise HumbleError(f"{other} and {folder} are one folder, through a link. Remove the link.")


def _files_by_class(folder: Path) -> dict[str, list[str]]:
    """In the order of the classes' names. Two spellings of one name are one class."""
    classes: dict[str, list[str]] = {}
    for subfolder in _subfolders(folder):
        if files := image_files(subfolder):
            classes.setdefault(normalise_name(subfolder.name), []).extend(files)
        else:
            log.warning("%s holds no image in a known format, and is no class.", subfolder)
    if not classes:
        raise HumbleError(f"{folder} has no folders with images. Each class needs a folder of its own.")
    for entry in _entries(folder):
        if entry.is_symlink() and not entry.exists():
            raise HumbleError(f"The link {entry} leads nowhere. Mend or remove it.")
    if loose := [entry.name for entry in _entries(folder) if has_image_ending(entry.name) and entry.is_file()]:
        log.warning("%d images in %s are in no class's folder, and are left out: %s", len(loose), folder, loose[:10])
    return dict(sorted(classes.items()))
