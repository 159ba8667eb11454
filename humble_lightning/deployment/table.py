"""Predictions as named columns, at a few numbers a row."""

import csv
from array import array
from collections.abc import Callable, Iterator, Mapping, MutableSequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from humble_lightning.deployment.maps import write_map
from humble_lightning.files import atomic

FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")
CHUNK_ROWS = 16_384


class Table:
    """Its column ``index`` holds each row's place in the input."""

    def __init__(self, columns: Mapping[str, Any] | None = None) -> None:
        self.columns: dict[str, MutableSequence[Any]] = {name: _compact(v) for name, v in (columns or {}).items()}

    def extend(self, other: Table) -> None:
        """Appends another table's rows."""
        for name, values in other.columns.items():
            self.columns.setdefault(name, values[:0]).extend(values)

    def rows(self) -> Iterator[dict[str, Any]]:
        """Each row as a dictionary, in input order."""
        for chunk in self._chunks():
            yield from (dict(zip(self.columns, row, strict=True)) for row in zip(*chunk, strict=True))

    def _chunks(self) -> Iterator[list[list[Any]]]:
        order = np.argsort(self.columns.get("index", []), kind="stable")
        for start in range(0, len(order), CHUNK_ROWS):
            rows = order[start : start + CHUNK_ROWS]
            numbered = list(range(start, start + len(rows)))
            yield [numbered if name == "index" else _take(values, rows) for name, values in self.columns.items()]

    def write_maps(self, folder: Callable[[], Path]) -> None:
        """Writes each cell that holds a map into ``folder()``, and puts the file's relative path in its place."""
        for number, (name, values) in enumerate(self.columns.items()):
            for row, cell in enumerate(values if isinstance(values, list) else ()):
                if isinstance(cell, Tensor):
                    # A label's name may be anything, so it is no part of a file's.
                    stem = f"{self.columns['index'][row]:06d}_{name if name.isidentifier() else number}"
                    values[row] = f"{folder().name}/{write_map(cell, folder() / stem).name}"

    def write_csv(self, path: Path) -> None:
        """Writes the rows in input order, atomically."""
        # The byte-order mark makes spreadsheets read accents as UTF-8.
        with (
            atomic(path) as scratch,
            scratch.open("w", newline="", encoding="utf-8-sig", errors="backslashreplace") as file,
        ):
            writer = csv.writer(file)
            writer.writerow(map(_as_text, self.columns))
            for chunk in self._chunks():
                writer.writerows(zip(*map(_cells, chunk), strict=True))


def _compact(values: Any) -> MutableSequence[Any]:
    if not isinstance(values, Tensor):
        return list(values)
    listed = values.tolist()
    if values.dtype == torch.bool:
        return listed
    return array("d" if values.is_floating_point() else "q", listed)


def _take(values: MutableSequence[Any], rows: np.ndarray) -> list[Any]:
    return np.asarray(values)[rows].tolist() if isinstance(values, array) else [values[row] for row in rows.tolist()]


def _cells(values: list[Any]) -> list[Any]:
    if isinstance(values[0], float):
        return [f"{value:.9g}" if value == value else "" for value in values]
    return list(map(_as_text, values)) if isinstance(values[0], str) else values


def _as_text(text: str) -> str:
    """A spreadsheet would run what starts like a formula."""
    return f"'{text}" if text.startswith(FORMULA_STARTS) and not text.removeprefix("-").isdecimal() else text
