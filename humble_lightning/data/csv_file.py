"""Named columns of a CSV file. Every cell stays text until it is asked for."""

import math
import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from humble_lightning.data.csv_lines import SEPARATOR, column_key, column_keys, read_cells
from humble_lightning.errors import HumbleError
from humble_lightning.files import existing

#: What people write for no value, in lower case.
MISSING = ("", "na", "n/a", "#n/a", "nan", "null", "none", "?", "-")

# U+2212 is the typographic minus.
_WITH_MARK = {
    ",": re.compile(r"[+\-\u2212]?\d*,\d+([eE][+-]?\d+)?"),
    ".": re.compile(r"[+\-\u2212]?\d*\.\d+([eE][+-]?\d+)?"),
}
_PERHAPS_THOUSANDS = re.compile(r"[+\-\u2212]?[1-9]\d{0,2},\d{3}")


class CSVFile:
    """A table whose columns are found by name, whatever their letter case and spacing. Empty rows are no data.

    Args:
        path: The file.
        needed: Column names. The header is the first row that has them all, so a title may stand above it.
        encoding: Of the file.

    Attributes:
        header: The columns' names, as the file spells them.
        row_count: The number of data rows.
    """

    def __init__(self, path: str | Path, needed: Sequence[str], encoding: str = "utf-8") -> None:
        self.path = existing(path, "table")
        self.header, self._rows = read_cells(self.path, needed, encoding)
        self.row_count = len(self._rows)
        self._columns: dict[str, list[int]] = {}
        for column, name in enumerate(self.header):
            self._columns.setdefault(column_key(name), []).append(column)

    def other_columns(self, taken: Sequence[str]) -> list[str]:
        """Returns the names of all columns but ``taken``. One that has values and no name is an error."""
        unnamed = self._columns.get("", [])
        for row in self._rows if unnamed else ():
            cells = row.split(SEPARATOR)
            for column in unnamed:
                if cells[column].strip():
                    raise HumbleError(f"Column {column + 1} of {self.path} has no name. List the features.")
        left_out = column_keys(taken) | {""}
        return [name for name in self.header if column_key(name) not in left_out]

    def has_column(self, name: str) -> bool:
        """Returns whether the header has this name."""
        return column_key(name) in self._columns

    def is_same_column(self, first: str, second: str) -> bool:
        """Returns whether two names are spellings of one column's."""
        return self._column(first) == self._column(second)

    def cell(self, row: int, name: str) -> str:
        """Returns one cell, without the spaces around it. Data rows are counted from 0."""
        return self._rows[row].split(SEPARATOR)[self._column(name)].strip()

    def texts(self, names: Sequence[str]) -> dict[str, list[str]]:
        """Returns the cells of each named column, without the spaces around them."""
        texts: dict[str, list[str]] = {name: [] for name in names}
        columns = [(self._column(name), column_texts) for name, column_texts in texts.items()]
        for row in self._rows if names else ():
            cells = row.split(SEPARATOR)
            for column, column_texts in columns:
                column_texts.append(cells[column].strip())
        return texts

    def numbers(self, names: Sequence[str], decimal: str | None) -> np.ndarray:
        """Reads columns as numbers.

        Args:
            names: The columns.
            decimal: The decimal mark. By default it is told from the cells, and it is an error if they leave it open.

        Returns:
            Floats of shape ``(rows, columns)``, with NaN for a cell that is not a number or overflows float32.
        """
        mark = decimal or self._decimal_mark(names)
        columns = [self._column(name) for name in names]
        values = np.empty((self.row_count, len(names)))
        for index, row in enumerate(self._rows):
            cells = _in_python_notation(row, mark).split(SEPARATOR)
            try:
                values[index] = [float(cells[column]) for column in columns]
            except ValueError:
                values[index] = [_number(cells[column]) for column in columns]
        values[np.abs(values) > np.finfo(np.float32).max] = np.nan
        return values

    def _decimal_mark(self, names: Sequence[str]) -> str:
        comma = self._describe_first_match(names, ",")
        if not comma:
            return "."
        if point := self._describe_first_match(names, "."):
            evidence = f"{comma}, but {point}"
        elif self._describe_first_match(names, ",", unless=_PERHAPS_THOUSANDS):
            return ","
        else:
            evidence = comma
        raise HumbleError(
            f"{self.path} has {evidence}. A comma may mark decimals or thousands. "
            'Save the numbers with one decimal mark and no thousands separator, or set decimal=",".'
        )

    def _describe_first_match(self, names: Sequence[str], mark: str, unless: re.Pattern | None = None) -> str | None:
        columns = {name: self._column(name) for name in names}
        for number, row in enumerate(self._rows, start=1):
            if mark not in row:
                continue
            cells = row.split(SEPARATOR)
            for name, column in columns.items():
                cell = cells[column].strip()
                if mark in cell and _WITH_MARK[mark].fullmatch(cell) and not (unless and unless.fullmatch(cell)):
                    return f"{cell!r} in data row {number}, column {name!r}"
        return None

    def _column(self, name: str) -> int:
        found = self._columns.get(column_key(name), [])
        if len(found) != 1:
            raise HumbleError(f"{self.path} has {len(found)} columns named {name!r}, and needs one.")
        return found[0]


def describe_bad_cell(row: int, name: str, text: str, expected: str = "a number") -> str:
    """Says where a cell is and what is wrong with it.

    Args:
        row: The data row, counted from 0.
        name: The column.
        text: The cell.
        expected: What it should have been.

    Returns:
        A clause such as ``data row 2, column 'age' has no value``.
    """
    place = f"data row {row + 1}, column {name!r}"
    if text.lower() in MISSING:
        return f"{place} has no value"
    return f"{place} holds {text[:80]!r}, which is not {expected}"


def _in_python_notation(row: str, mark: str) -> str:
    """``float`` then takes just the numbers with this decimal mark. It would take ``1_2`` for twelve."""
    row = row.replace("\u2212", "-").replace("_", "?")
    if mark == ",":
        return row.replace(".", "?").replace(",", ".")
    return row


def _number(cell: str) -> float:
    try:
        return float(cell)
    except ValueError:
        return math.nan
