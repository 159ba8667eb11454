"""Divides a data set into training, validation, calibration and test rows."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch
from lightning.pytorch import LightningDataModule
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from humble_lightning.core.digests import digest
from humble_lightning.errors import HumbleError, check_choice, check_count, check_fraction
from humble_lightning.files import check_version

STATE_VERSION = 1


@dataclass
class Content:
    """A data set as it was read."""

    #: Class indices of shape ``(rows,)``, or numbers of shape ``(rows, targets)``.
    targets: Tensor
    #: The rows of the parts that the source itself sets apart: ``train``, and perhaps ``val`` and ``test``.
    parts: dict[str, Tensor]
    #: Of the classes, or of regression targets.
    names: list[str]
    #: How a file becomes an input. It travels in the Predictor.
    input_format: dict[str, Any]
    #: Where it came from.
    source: str
    #: The rows' inputs, in the subclass's own form.
    inputs: Any
    #: Of files, whose order can change while their labels' does not.
    row_names: list[str] | None = None


class Splits(LightningDataModule):
    """Sizes are fractions, or whole numbers of rows. Rows are chosen at random, by ``seed`` alone.

    Args:
        batch_size: For training.
        eval_batch_size: For all else.
        validation: Taken from the training rows, unless the source has its own. 0 for none.
        calibration: Taken from the part that ``calibration_from`` names.
        test: Taken from the training rows, unless the source has its own.
        calibration_from: ``test`` leaves all training rows to training, and evaluates on the remaining test rows.
        seed: Of the split. Runs that share it can be compared row by row.
    """

    def __init__(
        self,
        batch_size: int = 64,
        eval_batch_size: int = 250,
        validation: int | float = 0.1,
        calibration: int | float = 0.1,
        test: int | float = 0.2,
        calibration_from: Literal["train", "test"] = "train",
        seed: int = 0,
    ) -> None:
        super().__init__()
        self.batch_size = check_count("batch_size", batch_size)
        self.eval_batch_size = check_count("eval_batch_size", eval_batch_size)
        # The splits are drawn in this order, so another order would change every split.
        self.sizes = {
            "test": _check_size("test", test),
            "val": _check_size("validation", validation),
            "calibration": _check_size("calibration", calibration),
        }
        self.calibration_from = check_choice("calibration_from", calibration_from, ("train", "test"))
        self.seed = check_count("seed", seed, 0)
        self.workers = 0

    def read(self) -> Content:
        """Returns the whole data set. It is called once."""
        raise NotImplementedError

    def dataset(self, rows: Tensor, split: str) -> Dataset:
        """Returns the data set of one split, whose ``__getitems__`` gives a whole batch.

        Args:
            rows: Indices into ``content``, of shape ``(rows,)``.
            split: ``train``, ``val``, ``calibration`` or ``test``.
        """
        raise NotImplementedError

    def model_arguments(self) -> dict[str, Any]:
        """Returns the shapes that the command line passes on to this package's modules."""
        raise NotImplementedError

    @functools.cached_property
    def content(self) -> Content:
        """The whole data set, read on first use."""
        return self.read()

    @functools.cached_property
    def rows(self) -> dict[str, Tensor]:
        """The indices into ``content`` of each of ``train``, ``val``, ``calibration`` and ``test``."""
        generator = torch.Generator().manual_seed(self.seed)
        parts = dict(self.content.parts)
        for split, size in self.sizes.items():
            if split in parts:
                continue
            origin = self.calibration_from if split == "calibration" else "train"
            remaining = parts[origin]
            # A fraction of the training rows counts those that earlier splits took.
            whole = self.content.parts["train"] if origin == "train" else remaining
            count = _row_count(size, len(whole))
            if count >= len(remaining):
                raise HumbleError(
                    f"The {split} split asks for {count} rows, and only {len(remaining)} {origin} rows are left."
                )
            shuffled = remaining[torch.randperm(len(remaining), generator=generator)]
            parts[split] = shuffled[:count]
            parts[origin] = shuffled[count:]
        return parts

    @property
    def target_names(self) -> list[str]:
        """The names of the classes, or of regression targets."""
        return self.content.names

    @property
    def input_format(self) -> dict[str, Any]:
        """How a file becomes an input, as plain values."""
        return self.content.input_format

    def setup(self, stage: str) -> None:
        """Reads and splits the data, so that a fault in it shows before training."""
        if not len(self.rows["calibration"]):
            raise HumbleError("calibration must be above 0: the gate is fitted on those rows.")

    def train_dataloader(self) -> DataLoader:
        """Returns shuffled batches. A last batch of one row is dropped, since BatchNorm cannot train on it."""
        row_count = len(self.rows["train"])
        ends_in_one_row = row_count > 1 and row_count % self.batch_size == 1
        return self._loader("train", self.batch_size, shuffle=True, drop_last=ends_in_one_row)

    def val_dataloader(self) -> DataLoader | list[DataLoader]:
        """Returns the validation batches, or an empty list if there are no such rows."""
        if not len(self.rows["val"]):
            return []
        return self._loader("val", self.eval_batch_size)

    def calibration_dataloader(self) -> DataLoader:
        """Returns the batches that the gate is fitted on."""
        return self._loader("calibration", self.eval_batch_size)

    def test_dataloader(self) -> DataLoader:
        """Returns the test batches."""
        return self._loader("test", self.eval_batch_size)

    def predict_dataloader(self) -> DataLoader:
        """Returns the test batches."""
        return self._loader("test", self.eval_batch_size)

    def state_dict(self) -> dict[str, Any]:
        """Returns what a checkpoint needs to recognise this data and its training rows."""
        content = self.content
        rows = self.rows["train"]
        row_names = []
        if content.row_names:
            row_names = [content.row_names[row] for row in rows.tolist()]
        return {
            "names": content.names,
            "input_format": content.input_format,
            "source": content.source,
            "split": digest([rows, content.targets[rows], len(content.parts["train"]), *row_names]),
            "version": STATE_VERSION,
        }

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Refuses a checkpoint with other classes or inputs, or with another split of the same source."""
        check_version("The checkpoint's data state", state_dict.get("version"), STATE_VERSION)
        now = self.state_dict()
        for key, what in (("names", "classes or targets"), ("input_format", "inputs")):
            if now[key] != state_dict[key]:
                raise HumbleError(f"The checkpoint's {what} are {state_dict[key]}, and this data's are {now[key]}.")
        if now["source"] == state_dict["source"] and now["split"] != state_dict["split"]:
            raise HumbleError(
                f"The rows of {now['source']} or the split's settings have changed since this checkpoint was trained, "
                "so its training rows could land in calibration or testing. Restore them, or fit again."
            )

    def _loader(self, split: str, batch_size: int, **options: Any) -> DataLoader:
        dataset = self.dataset(self.rows[split], split)
        return DataLoader(dataset, batch_size=batch_size, collate_fn=as_is, num_workers=self.workers, **options)


class Batches(Dataset):
    """A data set that builds each batch in one go. Its loader needs ``collate_fn=as_is``.

    Args:
        rows: The source's indices of this set's rows, of shape ``(rows,)``.
    """

    def __init__(self, rows: Tensor) -> None:
        self.rows = rows

    def __len__(self) -> int:
        return len(self.rows)

    def __getitems__(self, indices: Sequence[int]) -> Any:
        return self.batch(self.rows[list(indices)])

    def __getitem__(self, index: int) -> Any:
        batch = self.__getitems__([index])
        if isinstance(batch, dict):
            return {key: part[0] for key, part in batch.items()}
        return tuple(part[0] for part in batch)

    def batch(self, rows: Tensor) -> Any:
        """Returns a tuple or a dictionary whose parts have one entry for each of the source's ``rows``."""
        raise NotImplementedError


def as_is[T](batch: T) -> T:
    """The ``collate_fn`` of ``Batches``, whose batches are whole already."""
    return batch


def consecutive(counts: dict[str, int]) -> dict[str, Tensor]:
    """Returns the row indices of parts that lie one after another, given each part's number of rows."""
    sizes = list(counts.values())
    rows = torch.arange(sum(sizes)).split(sizes)
    return dict(zip(counts, rows, strict=True))


def _check_size(name: str, size: int | float) -> int | float:
    if isinstance(size, int) or size == 0:
        return check_count(name, int(size), 0)
    return check_fraction(name, size)


def _row_count(size: int | float, whole: int) -> int:
    if isinstance(size, int):
        return size
    return max(1, round(size * whole))
