"""New inputs to predict on, read as the Predictor's training data was."""

import os
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader

from humble_lightning.data.arrays import byte_images, read_npz
from humble_lightning.data.csv_file import Sheet
from humble_lightning.data.images import as_floats
from humble_lightning.data.photos import ENDINGS, image_files, read_photos
from humble_lightning.data.splits import Batches, as_is
from humble_lightning.data.tables import read_rows
from humble_lightning.errors import HumbleError
from humble_lightning.files import existing

# About this many input numbers make a batch.
BATCH_NUMBERS = 2**19


def unlabelled(
    path: str | Path,
    input_format: dict[str, Any] | None,
    strict: bool = False,
    decimal: str | None = None,
    encoding: str = "utf-8",
) -> DataLoader:
    """Batches of ``input``, ``name`` and ``problem`` from a folder, an image, an ``.npz`` or a CSV file.

    A row that cannot be read has its reason under ``problem``; with ``strict`` it is an error.
    """
    path = existing(path, "input")
    if input_format is None:
        raise HumbleError(
            "This model was trained on data of your own, so how a file becomes its input is not known. Give the "
            "inputs as a datamodule or loader."
        )
    dataset: _Inputs
    if input_format["kind"] == "table":
        dataset = _Rows(path, input_format, decimal, encoding)
    else:
        dataset = _Arrays(path, input_format) if path.suffix.lower() == ".npz" else _Files(path, input_format)
    dataset.strict = strict
    return DataLoader(dataset, batch_size=min(4096, max(8, BATCH_NUMBERS // dataset.width)), collate_fn=as_is)


class _Inputs(Batches):
    strict = False
    width: int

    def batch(self, rows: Tensor) -> dict[str, Any]:
        batch = self.read(rows)
        for number, problem in enumerate(batch.get("problem", ()) if self.strict else ()):
            if problem:
                raise HumbleError(
                    f"Cannot read the input {batch['name'][number] if 'name' in batch else ''}: {problem}."
                )
        # Lightning would visit every text of a list in search of tensors to move.
        return {key: np.array(part, dtype=object) if isinstance(part, list) else part for key, part in batch.items()}

    def read(self, rows: Tensor) -> dict[str, Any]:
        raise NotImplementedError


class _Files(_Inputs):
    def __init__(self, path: Path, input_format: dict[str, Any]) -> None:
        self.paths = image_files(path) if path.is_dir() else [str(path)] * (path.suffix.lower() in ENDINGS)
        if not self.paths:
            raise HumbleError(f"{path} holds no images, and this model takes images.")
        super().__init__(torch.arange(len(self.paths)))
        self.root, self.size, self.channels = (
            path if path.is_dir() else path.parent,
            input_format["size"],
            input_format["channels"],
        )
        self.width = self.size[0] * self.size[1] * self.channels

    def read(self, rows: Tensor) -> dict[str, Any]:
        paths = [self.paths[row] for row in rows.tolist()]
        images, problems = read_photos(paths, self.size, self.channels)
        return {"input": as_floats(images), "name": [os.path.relpath(p, self.root) for p in paths], "problem": problems}


class _Arrays(_Inputs):
    def __init__(self, path: Path, input_format: dict[str, Any]) -> None:
        arrays = read_npz(path)
        if (key := next((key for key in ("images", "test_images") if key in arrays), None)) is None:
            raise HumbleError(f"{path} needs an array named images or test_images. It has {list(arrays)}.")
        self.images, expected = byte_images(arrays[key], key), (*input_format["size"], input_format["channels"])
        if self.images.shape[1:] != expected:
            raise HumbleError(f"The images in {path} have shape {tuple(self.images.shape[1:])}, not {expected}.")
        super().__init__(torch.arange(len(self.images)))
        self.width = self.images.shape[1:].numel()

    def read(self, rows: Tensor) -> dict[str, Any]:
        return {"input": as_floats(self.images[rows])}


class _Rows(_Inputs):
    def __init__(self, path: Path, input_format: dict[str, Any], decimal: str | None, encoding: str) -> None:
        sheet = Sheet(path, [*input_format["features"], *input_format["categories"]], encoding)
        self.values, self.problems = read_rows(sheet, input_format, decimal)
        self.names = sheet.texts(name) if (name := input_format["name"]) and sheet.has(name) else None
        super().__init__(torch.arange(sheet.rows))
        self.width = self.values.shape[1]

    def read(self, rows: Tensor) -> dict[str, Any]:
        listed = rows.tolist()
        batch = {"input": self.values[rows], "problem": [self.problems.get(row, "") for row in listed]}
        return batch if self.names is None else batch | {"name": [self.names[row] for row in listed]}
