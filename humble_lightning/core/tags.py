"""What a batch says of its rows besides their targets: which are one sample, and which get figures of their own."""

import hashlib
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from humble_lightning.core.digests import scramble
from humble_lightning.core.trees import Rows, take_rows
from humble_lightning.errors import HumbleError

LOT_BITS = 52


@dataclass(frozen=True)
class Tags:
    """Integers on the CPU that stand for the rows' groups and slices.

    Attributes:
        rows: ``group`` and ``slice``, where there are any, each with an entry for each row.
        slice_names: The name that each slice's integer stands for.
    """

    rows: Rows = field(default_factory=dict)
    slice_names: dict[int, str] = field(default_factory=dict)

    @classmethod
    def of(cls, groups: Any, slices: Any, count: int) -> Tags:
        """From tensors, arrays or lists of ``count`` whole numbers or texts. Either may be ``None``."""
        rows = {}
        names = {}
        if groups is not None:
            values = _column("groups", groups, count)
            rows["group"] = torch.from_numpy(values) if values.dtype == np.int64 else hashes(values.tolist())
        if slices is not None:
            distinct, places = np.unique(_column("slices", slices, count), return_inverse=True)
            codes = hashes(texts := list(map(str, distinct.tolist())))
            rows["slice"] = codes[places]
            names = dict(zip(codes.tolist(), texts, strict=True))
        return cls(rows, names)

    def take(self, rows: Any) -> Tags:
        """Those of some rows."""
        return Tags(take_rows(self.rows, rows.cpu() if isinstance(rows, Tensor) else rows), self.slice_names)


def hashes(values: Iterable[str | bytes]) -> Tensor:
    """Returns a 64-bit integer for each value, the same in any process, of shape ``(values,)``."""
    numbers = []
    for value in values:
        data = value.encode(errors="backslashreplace") if isinstance(value, str) else value
        numbers.append(int.from_bytes(hashlib.sha256(data).digest()[:8], signed=True))
    return torch.tensor(numbers, dtype=torch.int64)


def mixed(values: Tensor, salt: Tensor) -> Tensor:
    """Returns 64-bit integers that look random, and independent for each ``salt``, which broadcasts."""
    return scramble(scramble(scramble(values) + salt))


def lots(identities: Tensor, salt: str) -> Tensor:
    """Returns a number between 0 and 1 for each integer, which looks random and is independent for each ``salt``."""
    return (mixed(identities, hashes([salt])) & (2**LOT_BITS - 1)).double() / 2**LOT_BITS


def _column(name: str, values: Any, count: int) -> np.ndarray:
    column = np.asarray(values.cpu() if isinstance(values, Tensor) else values)
    if column.size != count or column.shape[:1] not in ((), (count,)):
        raise HumbleError(
            f"{name} needs one entry for each of the batch's {count} rows, and has the shape {column.shape}."
        )
    column = column.reshape(count)
    if column.dtype.kind in "iub":
        return column.astype(np.int64)
    if column.dtype.kind == "f":
        # Beyond its precision, a floating type merges neighbouring numbers.
        if not ((column == column.round()) & (abs(column) <= 2 ** (np.finfo(column.dtype).nmant + 1))).all():
            raise HumbleError(f"{name} must be whole numbers or texts, and none may be missing.")
        return column.astype(np.int64)
    if any(value is None or value != value or value == "" for value in column.tolist()):
        raise HumbleError(f"Some rows' {name} are missing. Give each such row a name of its own.")
    return column.astype(str)
