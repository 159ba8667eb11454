"""Data sets that build each batch in one go."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor
from torch.utils.data import Dataset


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
        return tuple(part[0] for part in batch if part is not None)

    def batch(self, rows: Tensor) -> Any:
        """Returns a tuple or a dictionary whose parts have one entry for each of the source's ``rows``."""
        raise NotImplementedError


def as_is[T](batch: T) -> T:
    """The ``collate_fn`` of ``Batches``, whose batches are whole already."""
    return batch


class TaggedBatch(NamedTuple):
    """The monitor takes the fields ``groups`` and ``slices`` unasked."""

    input: Tensor
    target: Tensor
    groups: Tensor | None
    slices: np.ndarray | None


class Tagged(Batches):
    """Adds to another data set's batches the groups and slices of their rows, from those of the whole source."""

    def __init__(self, dataset: Any, groups: Tensor | None, slices: np.ndarray | None) -> None:
        super().__init__(dataset.rows)
        self.dataset = dataset
        self.groups = groups
        self.slices = slices

    def batch(self, rows: Tensor) -> TaggedBatch:
        inputs, target = self.dataset.batch(rows)
        groups = None if self.groups is None else self.groups[rows]
        return TaggedBatch(inputs, target, groups, None if self.slices is None else self.slices[rows.numpy()])
