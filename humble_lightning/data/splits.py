"""Divides a data set into training, validation, calibration and test rows."""

import functools
import itertools
import logging
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
import torch
from lightning.pytorch import LightningDataModule
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from humble_lightning.core.digests import digest
from humble_lightning.core.tags import Tags, hashes, mixed
from humble_lightning.data import assignment
from humble_lightning.data.assignment import SPLITS, TRAIN, UNKNOWN, Parts
from humble_lightning.data.batches import Tagged, as_is
from humble_lightning.errors import HumbleError, check_choice, check_count, check_fraction
from humble_lightning.files import check_version

log = logging.getLogger(__name__)

#: Version 2 adds the split's settings and the record of each row's split.
STATE_VERSION = 2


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
    #: Integers of shape ``(rows, keys)``, for data that can change. The first is the row's identity, which decides its
    #: split. The others let a checkpoint know a row that was edited.
    keys: Tensor | None = None
    #: Whether the source is a standard one, whose splits go by position although its rows have keys.
    is_fixed: bool = False
    #: Each row's entry of ``groups`` and of ``slices``, where the data has them.
    tags: dict[str, np.ndarray] = field(default_factory=dict)

    @functools.cached_property
    def groups(self) -> Tensor | None:
        """An integer for each row, which is the same for the rows of one sample."""
        return Tags.of(self.tags.get("groups"), None, len(self.targets)).rows.get("group")


class Splits(LightningDataModule):
    """Sizes are fractions, or whole numbers of rows. A row's split follows from ``seed`` and the row itself.

    So a fraction is each row's chance, and adding, removing or moving other rows changes nothing. Data sets that cannot
    change are split by position, in exact sizes. A checkpoint keeps each row that it knows in the split that it had.

    Args:
        batch_size: For training.
        eval_batch_size: For all else.
        validation: Taken from the training rows, unless the source has its own. 0 for none.
        calibration: Taken from the part that ``calibration_from`` names.
        test: Taken from the training rows, unless the source has its own.
        calibration_from: ``test`` leaves all training rows to training, and evaluates on the remaining test rows.
        seed: Of the split. Runs that share it can be compared row by row.
        by_position: Whether to split any data by position, as version 0.1.0 did.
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
        by_position: bool = False,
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
        self.by_position = by_position
        self.workers = 0
        # The keys and splits of a checkpoint's rows that this data lacks. They may come back.
        self._absent: dict[str, Tensor] | None = None

    def __getstate__(self) -> dict[str, Any]:
        # A loader's workers get a copy, and a Trainer in mid-run cannot be pickled.
        return vars(self) | {"trainer": None}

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
        return self._drawn()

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

    def pool_dataloader(self) -> DataLoader:
        """Returns the training rows in their order, without augmentation, to select among."""
        return DataLoader(self.dataset(self.rows["train"], "pool"), self.eval_batch_size, collate_fn=as_is)

    def predict_dataloader(self) -> DataLoader:
        """Returns the test batches."""
        return self._loader("test", self.eval_batch_size)

    def state_dict(self) -> dict[str, Any]:
        """Returns what a checkpoint needs to recognise this data, and to keep each row in its split."""
        content = self.content
        return {
            "names": content.names,
            "input_format": content.input_format,
            "source": content.source,
            "split": self._digest(self.rows),
            "settings": self._settings(),
            "record": self._record(),
            "version": STATE_VERSION,
        }

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Takes over a checkpoint's split. Refuses other classes or inputs, and a split that cannot be kept."""
        check_version("The checkpoint's data state", state_dict.get("version"), STATE_VERSION)
        content = self.content
        for key, what in (("names", "classes or targets"), ("input_format", "inputs")):
            now = getattr(content, key)
            if now != state_dict[key]:
                raise HumbleError(f"The checkpoint's {what} are {state_dict[key]}, and this data's are {now}.")
        if state_dict.get("record") is None or content.keys is None:
            self._restore_by_position(state_dict)
        else:
            self._restore_by_keys(state_dict)

    def _drawn(self) -> Parts:
        content = self.content
        arguments = (content.parts, self.sizes, self.calibration_from, self.seed)
        if content.groups is not None:
            return self._apart(assignment.by_identity(*arguments, content.groups))
        if content.keys is None or content.is_fixed or self.by_position:
            return assignment.by_position(*arguments)
        return assignment.by_identity(*arguments, content.keys[:, 0])

    def _apart(self, parts: Parts) -> Parts:
        """Refuses splits that share a group, as the source's own or a checkpoint's may."""
        groups = self.content.groups
        for first, second in itertools.combinations(parts, 2) if groups is not None else ():
            assert groups is not None
            if len(shared := parts[first][torch.isin(groups[parts[first]], groups[parts[second]])]):
                name = self.content.tags["groups"][int(shared[0])]
                raise HumbleError(
                    f"The group '{name}' of {self.content.source} has both {first} and {second} rows, which would "
                    "flatter the figures. Keep each group in one split, and fit again."
                )
        return parts

    def _settings(self) -> list[Any]:
        return [*self.sizes.values(), self.calibration_from, self.seed]

    def _digest(self, parts: Parts) -> str:
        content = self.content
        rows = parts["train"]
        row_names = []
        if content.row_names:
            row_names = [content.row_names[row] for row in rows.tolist()]
        return digest([rows, content.targets[rows], len(content.parts["train"]), *row_names])

    def _keys(self) -> Tensor:
        """While all targets are as they were, a row's position is one more way to know it."""
        content = self.content
        assert content.keys is not None
        positions = mixed(torch.arange(len(content.keys)), hashes([digest(content.targets)]))
        return torch.column_stack([content.keys, positions])

    def _record(self) -> dict[str, Tensor] | None:
        if self.content.keys is None:
            return None
        keys = self._keys()
        record = {"keys": keys, "splits": assignment.split_codes(self.rows, len(keys))}
        if self._absent is None:
            return record
        return {name: torch.cat([values, self._absent[name]]) for name, values in record.items()}

    def _restore_by_position(self, state: dict[str, Any]) -> None:
        """Fixed data, and every checkpoint of version 1, has only a digest of its training rows."""
        parts = assignment.by_position(self.content.parts, self.sizes, self.calibration_from, self.seed)
        if self._digest(parts) != state["split"]:
            raise HumbleError(
                f"The rows of {self.content.source} or the split's settings are not those that this checkpoint was "
                f"trained with, from {state['source']}. It does not list its rows, so its training rows could land in "
                "calibration or testing. Restore them, or fit again."
            )
        self.rows = self._apart(parts)

    def _restore_by_keys(self, state: dict[str, Any]) -> None:
        content = self.content
        record = {name: values.cpu() for name, values in state["record"].items()}
        records = assignment.recognise(self._keys(), record["keys"])
        is_known = records != UNKNOWN
        recorded = record["splits"][records].where(is_known, UNKNOWN)

        parts = self._drawn()
        codes = assignment.split_codes(parts, len(records))
        if state["settings"] == self._settings():
            # What the source itself sets apart stays there.
            drawn = [code for code, split in enumerate(SPLITS) if split == "train" or split not in content.parts]
            rows = content.parts["train"]
            rows = rows[torch.isin(recorded[rows], torch.tensor(drawn))]
            codes[rows] = recorded[rows]
        if leaked := int(((recorded == TRAIN) & (codes != TRAIN)).sum()):
            raise HumbleError(
                f"The split's settings or the parts of {content.source} have changed since this checkpoint was "
                f"trained, so {leaked} of its training rows could land in calibration or testing. Restore them, or "
                "fit again."
            )
        parts = assignment.with_codes(parts, codes)
        for split in ("train", "calibration", "test"):
            if len(self.rows[split]) and not len(parts[split]):
                raise HumbleError(f"{content.source} has none of this checkpoint's {split} rows left, and no new ones.")
        self.rows = self._apart(parts)

        is_absent = ~torch.isin(torch.arange(len(record["keys"])), records)
        self._absent = {name: values[is_absent] for name, values in record.items()}
        if is_absent.any() and not is_known.all():
            log.warning(
                "%s lacks %d of the checkpoint's rows and has %d new ones. If those are edited copies, some that are "
                "now tested were trained on.",
                content.source,
                is_absent.sum(),
                (~is_known).sum(),
            )

    def _loader(self, split: str, batch_size: int, **options: Any) -> DataLoader:
        dataset = self.dataset(self.rows[split], split)
        if self.content.tags:
            dataset = Tagged(dataset, self.content.groups, self.content.tags.get("slices"))
        return DataLoader(dataset, batch_size=batch_size, collate_fn=as_is, num_workers=self.workers, **options)


def consecutive(counts: dict[str, int]) -> dict[str, Tensor]:
    """Returns the row indices of parts that lie one after another, given each part's number of rows."""
    sizes = list(counts.values())
    rows = torch.arange(sum(sizes)).split(sizes)
    return dict(zip(counts, rows, strict=True))


def _check_size(name: str, size: int | float) -> int | float:
    if isinstance(size, int) or size == 0:
        return check_count(name, int(size), 0)
    return check_fraction(name, size)
