"""Predictions as named columns, at a few numbers a row."""

import csv
import math
from array import array
from collections.abc import Iterator, Mapping, MutableSequence
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from humble_lightning.files import atomic

FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


class Table:
    """Its column ``index`` holds each row's place in the input."""

    def __init__(self, columns: Mapping[str, Any] | None = None) -> None:
        self.columns: dict[str, MutableSequence[Any]] = {name: _compact(v) for name, v in (columns or {}).items()}

    def extend(self, other: "Table") -> None:
        for name, values in other.columns.items():
            self.columns.setdefault(name, values[:0]).extend(values)

    def rows(self) -> Iterator[dict[str, Any]]:
        """In input order."""
        for index, row in enumerate(np.argsort(self.columns.get("index", []), kind="stable")):
            yield {name: values[row] for name, values in self.columns.items()} | {"index": index}

    def write_csv(self, path: Path) -> None:
        # The byte-order mark makes spreadsheets read accents as UTF-8.
        with (
            atomic(path) as scratch,
            scratch.open("w", newline="", encoding="utf-8-sig", errors="backslashreplace") as file,
        ):
            writer = csv.writer(file)
            writer.writerow(map(_cell, self.columns))
            writer.writerows(map(_cell, row.values()) for row in self.rows())


def _compact(values: Any) -> MutableSequence[Any]:
    if not isinstance(values, Tensor):
        return list(values)
    listed = values.tolist()
    return (
        listed if listed and isinstance(listed[0], bool) else array("d" if values.is_floating_point() else "q", listed)
    )


def _cell(value: Any) -> Any:
    if isinstance(value, float):
        return "" if math.isnan(value) else f"{value:.9g}"
    if isinstance(value, str) and value.startswith(FORMULA_STARTS) and not value.lstrip("-").isdecimal():
        return f"'{value}"  # or a spreadsheet would run it
    return value
