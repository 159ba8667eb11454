"""Named columns of a CSV file. DuckDB works out the dialect; every cell stays text until it is asked for."""

import io
import re
import unicodedata
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np

from humble_lightning.errors import HumbleError
from humble_lightning.files import existing

#: What people write for no value, in lower case.
MISSING = ("", "na", "n/a", "#n/a", "nan", "null", "none", "?", "-")
#: The header lies within this many rows of the top.
HEADER_WITHIN = 100

# Patterns in DuckDB's syntax. U+2212 is the typographic minus.
_NUMBER = r"[+-]?(\d+[{mark}]?\d*|[{mark}]\d+)([eE][+-]?\d+)?"
_WITH_COMMA = r"[+\-\x{2212}]?\d*,\d+([eE][+-]?\d+)?"
_WITH_POINT = r"[+\-\x{2212}]?\d*\.\d+([eE][+-]?\d+)?"
_PERHAPS_THOUSANDS = r"[+-]?[1-9]\d{0,2},\d{3}"
# Spaces of all kinds, and the byte-order mark.
_PADDING = " \t\n\u00a0\ufeff"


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
        import duckdb  # only tables need it

        self.path = existing(path, "table")
        self._database = duckdb.connect(config={"temp_directory": ""})
        self._database.execute("SET enable_progress_bar = false")
        try:
            self._columns = self._load_cells(encoding)
        except (UnicodeError, LookupError) as error:
            raise HumbleError(f"{self.path} is not {encoding} text. Save it as CSV UTF-8, or set encoding.") from error
        except (duckdb.Error, OSError) as error:
            cause = " ".join(str(error).splitlines()[:2])
            raise HumbleError(
                f"{self.path} cannot be read as a table. Its rows need one delimiter, the same number of cells and "
                f"matching quotes. ({cause})"
            ) from error

        header_row, self.header = self._find_header(needed)
        self._data_rows = f"FROM cells WHERE rowid > {header_row} AND concat({', '.join(self._columns)}) != ''"
        self.row_count = self._count_rows()
        if not self.row_count:
            raise HumbleError(f"{self.path} has no rows below its header.")

    def other_columns(self, taken: Sequence[str]) -> list[str]:
        """Returns the names of all columns but ``taken``. One that has values and no name is an error."""
        for number, (name, column) in enumerate(zip(self.header, self._columns, strict=True), start=1):
            if not name and self._count_rows(f"{column} != ''"):
                raise HumbleError(f"Column {number} of {self.path} has no name. List the features.")
        taken_keys = _keys(taken)
        return [name for name in self.header if name and _key(name) not in taken_keys]

    def has_column(self, name: str) -> bool:
        """Returns whether the header has this name."""
        return _key(name) in _keys(self.header)

    def is_same_column(self, first: str, second: str) -> bool:
        """Returns whether two names are spellings of one column's."""
        return self._column(first) == self._column(second)

    def texts(self, name: str) -> list[str]:
        """Returns a column's cells, without the spaces around them."""
        return self._select(self._column(name)).tolist()

    def numbers(self, names: Sequence[str], decimal: str | None) -> np.ndarray:
        """Reads columns as numbers.

        Args:
            names: The columns.
            decimal: The decimal mark. By default it is told from the cells, and it is an error if they leave it open.

        Returns:
            Floats of shape ``(rows, columns)``, with NaN for a cell that is not a number or overflows float32.
        """
        pattern = _NUMBER.format(mark=decimal or self._decimal_mark(names))
        values = np.empty((self.row_count, len(names)))
        for index, name in enumerate(names):
            cell = f"replace({self._column(name)}, '\u2212', '-')"
            is_number = f"regexp_full_match({cell}, '{pattern}')"
            values[:, index] = self._select(f"if({is_number}, replace({cell}, ',', '.'), 'nan')::DOUBLE")
        values[np.abs(values) > np.finfo(np.float32).max] = np.nan
        return values

    def _load_cells(self, encoding: str) -> list[str]:
        """Fills the table ``cells``, and returns DuckDB's names of its columns."""
        content = re.sub(r"(?m)^[ \t]+$", "", self.path.read_text(encoding))
        with io.StringIO(content) as text:
            cells = self._database.read_csv(
                text, all_varchar=True, header=False, comment="", quotechar='"', escapechar='"'
            )
            trimmed = [f"trim(coalesce({column}, ''), '{_PADDING}') AS {column}" for column in cells.columns]
            cells.select(", ".join(trimmed)).create("cells")
        return cells.columns

    def _find_header(self, needed: Sequence[str]) -> tuple[int, list[str]]:
        top_rows = self._database.execute(f"FROM cells LIMIT {HEADER_WITHIN}").fetchall()
        if not top_rows:
            raise HumbleError(f"{self.path} is empty.")
        needed_keys = _keys(needed)
        for number, row in enumerate(top_rows):
            if needed_keys <= _keys(row):
                return number, list(row)
        closest = max(top_rows, key=lambda row: len(needed_keys & _keys(row)))
        raise HumbleError(self._explain_missing_column(needed, closest))

    def _explain_missing_column(self, needed: Sequence[str], header: Sequence[str]) -> str:
        header_keys = _keys(header)
        missing = [name for name in needed if _key(name) not in header_keys]
        shown = [cell[:80] for cell in header[:30]]
        message = f"{self.path} has no column {missing[0]!r}. Its header reads {shown}."
        # Where rows differ in width, DuckDB leaves them uncut or takes another row for the first.
        is_inside_a_cell = any(_key(missing[0]) in key for key in header_keys)
        all_are_missing = len(missing) == len(needed)
        if (is_inside_a_cell or all_are_missing) and (line := self._first_line_of_other_width()):
            message += f" All rows need the same number of cells: look at line {line}."
        return message

    def _first_line_of_other_width(self) -> int | None:
        widths = set()
        for number, line in enumerate(self.path.read_text(errors="replace").splitlines(), start=1):
            if line:
                unquoted = re.sub(r'"[^"]*"', "", line)
                widths.add(len(re.split(r"[,;\t|]", unquoted)))
            if len(widths) > 1:
                return number
        return None

    def _decimal_mark(self, names: Sequence[str]) -> str:
        comma = self._describe_first_match(names, _WITH_COMMA)
        if not comma:
            return "."
        if point := self._describe_first_match(names, _WITH_POINT):
            evidence = f"{comma}, but {point}"
        elif self._describe_first_match(names, _WITH_COMMA, unless=_PERHAPS_THOUSANDS):
            return ","
        else:
            evidence = comma
        raise HumbleError(
            f"{self.path} has {evidence}. A comma may mark decimals or thousands. "
            'Save the numbers with one decimal mark and no thousands separator, or set decimal=",".'
        )

    def _describe_first_match(self, names: Sequence[str], pattern: str, unless: str = "") -> str | None:
        for name in names:
            column = self._column(name)
            condition = f"regexp_full_match({column}, '{pattern}') AND NOT regexp_full_match({column}, '{unless}')"
            rows = np.flatnonzero(self._select(condition))
            if len(rows):
                return f"{self.texts(name)[rows[0]]!r} in data row {rows[0] + 1}, column {name!r}"
        return None

    def _column(self, name: str) -> str:
        """DuckDB's name of a column. Only these enter a query, and never the file's own text."""
        key = _key(name)
        found = [column for column, title in zip(self._columns, self.header, strict=True) if _key(title) == key]
        if len(found) != 1:
            raise HumbleError(f"{self.path} has {len(found)} columns named {name!r}, and needs one: {self.header}.")
        return found[0]

    def _select(self, expression: str) -> np.ndarray:
        result = self._database.execute(f"SELECT {expression} AS value {self._data_rows} ORDER BY rowid")
        return np.asarray(result.fetchnumpy()["value"])

    def _count_rows(self, condition: str = "true") -> int:
        result = self._database.execute(f"SELECT count(*) {self._data_rows} AND {condition}")
        return result.fetchall()[0][0]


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
    return f"{place} holds {text!r}, which is not {expected}"


def _key(name: str) -> str:
    """Letter case and spacing do not tell columns apart."""
    words = unicodedata.normalize("NFKC", name).casefold().replace("_", " ").split()
    return " ".join(words)


def _keys(names: Iterable[str]) -> set[str]:
    return {_key(name) for name in names}
