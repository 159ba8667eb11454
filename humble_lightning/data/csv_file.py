"""Named columns of a CSV file. DuckDB works out the dialect; every cell stays text until it is asked for."""

import io
import re
import unicodedata
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from humble_lightning.errors import HumbleError
from humble_lightning.files import existing

MISSING = ("", "na", "n/a", "#n/a", "nan", "null", "none", "?", "-")
NUMBER = r"[+-]?(\d+[{0}]?\d*|[{0}]\d+)([eE][+-]?\d+)?"
THOUSANDS = r"[+-]?[1-9]\d{0,2},\d{3}"
HEADER_WITHIN = 100


class Sheet:
    """The header is the first row with all of ``needed``, so a title may stand above it. Empty rows are no data."""

    def __init__(self, path: str | Path, needed: Sequence[str], encoding: str = "utf-8") -> None:
        import duckdb

        self.path, self._database = existing(path, "table"), duckdb.connect(config={"temp_directory": ""})
        self._database.execute("SET enable_progress_bar = false")
        try:
            with io.StringIO(re.sub(r"(?m)^[ \t]+$", "", self.path.read_text(encoding))) as text:
                options = {"all_varchar": True, "header": False, "comment": "", "quotechar": '"', "escapechar": '"'}
                cells = self._database.read_csv(text, **options)  # type: ignore[arg-type]
                cells.select(
                    ", ".join(f"trim(coalesce({c}, ''), ' \t\n\u00a0\ufeff') AS {c}" for c in cells.columns)
                ).create("cells")
        except (UnicodeError, LookupError) as error:
            raise HumbleError(f"{self.path} is not {encoding} text. Save it as CSV UTF-8, or set encoding.") from error
        except (duckdb.Error, OSError) as error:
            cause = " ".join(str(error).splitlines()[:2])
            raise HumbleError(
                f"{self.path} cannot be read as a table. Its rows need one delimiter, the same number of cells and "
                f"matching quotes. ({cause})"
            ) from error
        top = self._database.execute(f"FROM cells LIMIT {HEADER_WITHIN}").fetchall()
        wanted = set(map(_key, needed))
        at = next((number for number, row in enumerate(top) if wanted <= set(map(_key, row))), None)
        if at is None:
            raise HumbleError(self._lacking(needed, top))
        self.header: list[str] = list(top[at])
        self._columns = cells.columns
        self._body = f"FROM cells WHERE rowid > {at} AND concat({', '.join(cells.columns)}) != ''"
        self.rows: int = self._one(f"SELECT count(*) {self._body}")
        if not self.rows:
            raise HumbleError(f"{self.path} has no rows below its header.")

    def others(self, taken: Sequence[str]) -> list[str]:
        """The remaining columns' names."""
        for name, column in zip(self.header, self._columns, strict=True):
            if not name and self._one(f"SELECT count(*) {self._body} AND {column} != ''"):
                raise HumbleError(
                    f"Column {self._columns.index(column) + 1} of {self.path} has no name. List the features."
                )
        return [name for name in self.header if name and _key(name) not in set(map(_key, taken))]

    def has(self, name: str) -> bool:
        return _key(name) in map(_key, self.header)

    def same(self, first: str, second: str) -> bool:
        return self._column(first) == self._column(second)

    def texts(self, name: str) -> list[str]:
        return self._fetch(self._column(name)).tolist()

    def numbers(self, names: Sequence[str], decimal: str | None) -> np.ndarray:
        """``(rows, columns)``, with NaN for a cell that is not a number."""
        mark = decimal or self._decimal_mark(names)
        values = np.empty((self.rows, len(names)))
        for number, column in enumerate(map(self._column, names)):
            cell = f"replace({column}, '\u2212', '-')"
            valid = f"regexp_full_match({cell}, '{NUMBER.format(mark)}')"
            values[:, number] = self._fetch(f"if({valid}, replace({cell}, ',', '.'), 'nan')::DOUBLE")
        values[np.abs(values) > np.finfo(np.float32).max] = np.nan
        return values

    def fault(self, row: int, name: str, text: str, expected: str = "a number") -> str:
        found = "has no value" if text.lower() in MISSING else f"holds {text!r}, which is not {expected}"
        return f"data row {row + 1}, column {name!r} {found}"

    def _decimal_mark(self, names: Sequence[str]) -> str:
        def first(pattern: str, unless: str = "") -> str | None:
            for name in names:
                column = self._column(name)
                tests = [f"regexp_full_match({column}, '{each}')" for each in (pattern, unless)]
                if len(rows := np.flatnonzero(self._fetch(f"{tests[0]} AND NOT {tests[1]}"))):
                    return f"{self.texts(name)[rows[0]]!r} in data row {rows[0] + 1}, column {name!r}"
            return None

        if not (comma := first(r"[+\-\x{2212}]?\d*,\d+([eE][+-]?\d+)?")):
            return "."
        point = first(r"[+\-\x{2212}]?\d*\.\d+([eE][+-]?\d+)?")
        if point or not first(r"[+\-\x{2212}]?\d*,\d+([eE][+-]?\d+)?", THOUSANDS):
            raise HumbleError(
                f"{self.path} has {comma}{f', but {point}' if point else ''}. A comma may mark decimals or thousands. "
                'Save the numbers with one decimal mark and no thousands separator, or set decimal=",".'
            )
        return ","

    def _column(self, name: str) -> str:
        found = [column for column, own in zip(self._columns, self.header, strict=True) if _key(own) == _key(name)]
        if len(found) != 1:
            raise HumbleError(f"{self.path} has {len(found)} columns named {name!r}, and needs one: {self.header}.")
        return found[0]

    def _fetch(self, expression: str) -> np.ndarray:
        return np.asarray(
            self._database.execute(f"SELECT {expression} AS value {self._body} ORDER BY rowid").fetchnumpy()["value"]
        )

    def _one(self, query: str) -> int:
        return self._database.execute(query).fetchall()[0][0]

    def _lacking(self, needed: Sequence[str], top: list[tuple[str, ...]]) -> str:
        if not top:
            return f"{self.path} is empty."
        header = max(top, key=lambda row: len(set(map(_key, needed)) & set(map(_key, row))))
        lacking = [name for name in needed if _key(name) not in map(_key, header)]
        message = f"{self.path} has no column {lacking[0]!r}. Its header reads {[cell[:80] for cell in header[:30]]}."
        if not any(_key(lacking[0]) in _key(cell) for cell in header) and len(lacking) < len(needed):
            return message
        lines = self.path.read_text(errors="replace").splitlines()
        widths = {n: len(re.split(r"[,;\t|]", re.sub(r'"[^"]*"', "", line))) for n, line in enumerate(lines, 1) if line}
        odd = next((number for number, width in widths.items() if width != next(iter(widths.values()))), None)
        return message + (f" All rows need the same number of cells: look at line {odd}." if odd else "")


def _key(name: str) -> str:
    """Letter case and spacing do not tell columns apart."""
    return " ".join(unicodedata.normalize("NFKC", name).casefold().replace("_", " ").split())
