"""New inputs to predict on, read as the Predictor's training data was."""

import os
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader

from humble_lightning.data.arrays import byte_images, read_npz
from humble_lightning.data.batches import Batches, as_is
from humble_lightning.data.csv_file import CSVFile
from humble_lightning.data.images import as_floats
from humble_lightning.data.photos import has_image_ending, image_files, read_photos
from humble_lightning.data.tables import far_cells, read_rows
from humble_lightning.errors import HumbleError
from humble_lightning.files import existing

# About this many input numbers make a batch, within the limits on its rows.
NUMBERS_PER_BATCH = 2**19
FEWEST_ROWS = 8
MOST_ROWS = 4096


def unlabelled(
    path: str | Path,
    input_format: dict[str, Any] | None,
    strict: bool = False,
    decimal: str | None = None,
    encoding: str = "utf-8",
) -> DataLoader:
    """Reads inputs that have no targets.

    Args:
        path: A folder, an image, an ``.npz`` or a CSV file.
        input_format: That of the datamodule that the model was trained on.
        strict: Whether a row that cannot be read is an error. One outside the training range is then no problem.
        decimal: The decimal mark of a CSV file whose numbers leave it open.
        encoding: Of a CSV file.

    Returns:
        A loader of dictionaries. ``input`` has the shape ``(rows, channels, height, width)`` or ``(rows, inputs)``.
        Where the source has them, ``name`` names each row, and ``problem`` says why one cannot be answered.
        ``far`` marks those of them that were read, and lie far outside the training rows.
    """
    path = existing(path, "input")
    if input_format is None:
        raise HumbleError(
            "This model was trained on data of your own, so how a file becomes its input is not known. Give the "
            "inputs as a datamodule or loader."
        )
    if strict:  # unfamiliar rows are meant to lie far out
        input_format = {key: value for key, value in input_format.items() if key != "limits"}
    dataset: _Inputs
    if input_format["kind"] == "table":
        dataset = _TableRows(path, input_format, decimal, encoding)
    elif path.suffix.lower() == ".npz":
        dataset = _ImageArray(path, input_format)
    else:
        dataset = _ImageFiles(path, input_format)
    dataset.strict = strict
    batch_size = NUMBERS_PER_BATCH // dataset.numbers_per_row
    batch_size = min(max(batch_size, FEWEST_ROWS), MOST_ROWS)
    return DataLoader(dataset, batch_size=batch_size, collate_fn=as_is)


class _Inputs(Batches):
    def __init__(self, row_count: int, numbers_per_row: int) -> None:
        super().__init__(torch.arange(row_count))
        self.numbers_per_row = numbers_per_row
        self.strict = False

    def batch(self, rows: Tensor) -> dict[str, Any]:
        batch = self.read(rows)
        if self.strict:
            _refuse_problems(batch)
        # Lightning would visit every text of a list in search of tensors to move.
        for key in batch.keys() & {"name", "problem"}:
            batch[key] = np.array(batch[key], dtype=object)
        return batch

    def read(self, rows: Tensor) -> dict[str, Any]:
        raise NotImplementedError


class _ImageFiles(_Inputs):
    def __init__(self, path: Path, input_format: dict[str, Any]) -> None:
        self.root = path.parent
        self.paths = []
        if path.is_dir():
            self.root = path
            self.paths = image_files(path)
        elif has_image_ending(path.name):
            self.paths = [str(path)]
        if not self.paths:
            raise HumbleError(f"{path} holds no images, and this model takes images.")
        self.size = input_format["size"]
        self.channels = input_format["channels"]
        self.white = input_format.get("white")
        height, width = self.size
        super().__init__(len(self.paths), height * width * self.channels)

    def read(self, rows: Tensor) -> dict[str, Any]:
        paths = [self.paths[row] for row in rows.tolist()]
        images, problems = read_photos(paths, self.size, self.channels, self.white)
        names = [os.path.relpath(path, self.root) for path in paths]
        return {"input": as_floats(images), "name": names, "problem": problems}


class _ImageArray(_Inputs):
    def __init__(self, path: Path, input_format: dict[str, Any]) -> None:
        arrays = read_npz(path)
        key = "images" if "images" in arrays else "test_images"
        if key not in arrays:
            raise HumbleError(f"{path} needs an array named images or test_images. It has {list(arrays)}.")
        self.images = byte_images(arrays[key], key)
        shape = self.images.shape[1:]
        expected = (*input_format["size"], input_format["channels"])
        if shape != expected:
            raise HumbleError(f"The images in {path} have shape {tuple(shape)}, not {expected}.")
        super().__init__(len(self.images), shape.numel())

    def read(self, rows: Tensor) -> dict[str, Any]:
        return {"input": as_floats(self.images[rows])}


class _TableRows(_Inputs):
    def __init__(self, path: Path, input_format: dict[str, Any], decimal: str | None, encoding: str) -> None:
        file = CSVFile(path, [*input_format["features"], *input_format["categories"]], encoding)
        self.values, self.unread = read_rows(file, input_format, decimal)
        self.problems = far_cells(file, self.values, input_format) | self.unread
        self.names = None
        name_column = input_format["name"]
        if name_column and file.has_column(name_column):
            self.names = file.texts([name_column])[name_column]
        super().__init__(file.row_count, self.values.shape[1])

    def read(self, rows: Tensor) -> dict[str, Any]:
        indices = rows.tolist()
        batch = {"input": self.values[rows], "problem": [self.problems.get(row, "") for row in indices]}
        batch["far"] = torch.tensor([row in self.problems and row not in self.unread for row in indices])
        if self.names is not None:
            batch["name"] = [self.names[row] for row in indices]
        return batch


def _refuse_problems(batch: dict[str, Any]) -> None:
    for row, problem in enumerate(batch.get("problem", ())):
        if problem:
            name = batch["name"][row] if "name" in batch else ""
            raise HumbleError(f"Cannot read the input {name}: {problem}.")
