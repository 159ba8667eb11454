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
        self.sizes = {"test": _size("test", test), "val": _size("validation", validation)}
        self.sizes["calibration"] = _size("calibration", calibration)
        self.calibration_from = check_choice("calibration_from", calibration_from, ("train", "test"))
        self.seed = check_count("seed", seed, 0)
        self.workers = 0

    def read(self) -> Content:
        raise NotImplementedError

    def dataset(self, rows: Tensor, split: str) -> Dataset:
        """Its ``__getitems__`` returns a whole batch."""
        raise NotImplementedError

    def model_arguments(self) -> dict[str, Any]:
        """The shapes that the command line passes on to this package's modules."""
        raise NotImplementedError

    @functools.cached_property
    def content(self) -> Content:
        return self.read()

    @functools.cached_property
    def rows(self) -> dict[str, Tensor]:
        generator, parts = torch.Generator().manual_seed(self.seed), dict(self.content.parts)
        for split, size in self.sizes.items():
            if split in parts:
                continue
            origin = self.calibration_from if split == "calibration" else "train"
            pool, whole = parts[origin], self.content.parts["train"] if origin == "train" else parts[origin]
            count = size if isinstance(size, int) else max(1, round(size * len(whole)))
            if count >= len(pool):
                raise HumbleError(
                    f"The {split} split asks for {count} rows, and only {len(pool)} {origin} rows are left."
                )
            shuffled = pool[torch.randperm(len(pool), generator=generator)]
            parts[split], parts[origin] = shuffled[:count], shuffled[count:]
        return parts

    @property
    def target_names(self) -> list[str]:
        return self.content.names

    @property
    def input_format(self) -> dict[str, Any]:
        return self.content.input_format

    def setup(self, stage: str) -> None:
        if not len(self.rows["calibration"]):
            raise HumbleError("calibration must be above 0: the gate is fitted on those rows.")

    def train_dataloader(self) -> DataLoader:
        # BatchNorm cannot train on a last batch of one row.
        lone = len(self.rows["train"]) % self.batch_size == 1 < len(self.rows["train"])
        return self._loader("train", self.batch_size, shuffle=True, drop_last=lone)

    def val_dataloader(self) -> Any:
        return self._loader("val", self.eval_batch_size) if len(self.rows["val"]) else []

    def calibration_dataloader(self) -> DataLoader:
        return self._loader("calibration", self.eval_batch_size)

    def test_dataloader(self) -> DataLoader:
        return self._loader("test", self.eval_batch_size)

    def predict_dataloader(self) -> DataLoader:
        return self._loader("test", self.eval_batch_size)

    def state_dict(self) -> dict[str, Any]:
        content, rows = self.content, self.rows["train"]
        names = [content.row_names[row] for row in rows.tolist()] if content.row_names else []
        split = digest([rows, content.targets[rows], len(content.parts["train"]), *names])
        state = {"names": content.names, "input_format": content.input_format, "source": content.source}
        return state | {"split": split, "version": STATE_VERSION}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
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
    """A data set that builds each batch in one go."""

    def __init__(self, rows: Tensor) -> None:
        self.rows = rows

    def __len__(self) -> int:
        return len(self.rows)

    def __getitems__(self, indices: Sequence[int]) -> Any:
        return self.batch(self.rows[list(indices)])

    def __getitem__(self, index: int) -> Any:
        batch = self.__getitems__([index])
        return {key: part[0] for key, part in batch.items()} if isinstance(batch, dict) else tuple(p[0] for p in batch)

    def batch(self, rows: Tensor) -> Any:
        raise NotImplementedError


def as_is(batch: Any) -> Any:
    return batch


def consecutive(counts: dict[str, int]) -> dict[str, Tensor]:
    """The rows of parts that are stored one after another."""
    return dict(zip(counts, torch.arange(sum(counts.values())).split(list(counts.values())), strict=True))


def _size(name: str, value: int | float) -> int | float:
    return check_count(name, int(value), 0) if isinstance(value, int) or value == 0 else check_fraction(name, value)
