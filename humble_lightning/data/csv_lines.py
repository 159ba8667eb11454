"""Accounts for every line of a CSV file: it is a title, the header, empty or a row, or else an error names it."""

import csv
import itertools
import re
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from humble_lightning.errors import HumbleError

DELIMITERS = "|\t;,"
#: The header lies within this many rows of the top.
HEADER_WITHIN = 100
MOST_COLUMNS = 100_000
#: Stands between the cells of a row, which is kept as one text since an object for each cell costs 50 bytes more.
SEPARATOR = "\0"

_NUMBER = re.compile(r"\s*[+-]?\d+([.,]\d*)?([eE][+-]?\d+)?\s*")


class _Header(NamedTuple):
    names: list[str]
    delimiter: str
    #: The rows above it.
    titles: list[list[str]]
    #: The number of lines up to its end.
    end: int


def read_cells(path: Path, needed: Sequence[str], encoding: str) -> tuple[list[str], list[str]]:
    """Reads a table whose header is the first row that has all ``needed`` names.

    Returns:
        The columns' names, and each data row's cells joined by ``SEPARATOR``.
    """
    lines = _read_lines(path, encoding)
    header = _find_header(path, lines, needed)
    _check_titles(path, header)
    rows = list(_data_rows(path, lines, header, column_keys(needed)))
    if not rows:
        raise HumbleError(f"{path} has no rows below its header.")
    width = rows[0].count(SEPARATOR) + 1
    return header.names[:width], rows


def column_key(name: str) -> str:
    """Returns one spelling of a column's name. Letter case and spacing do not tell columns apart."""
    words = unicodedata.normalize("NFKC", name).casefold().replace("_", " ").split()
    return " ".join(words)


def column_keys(names: Iterable[str]) -> set[str]:
    """Returns the ``column_key`` of each name."""
    return {column_key(name) for name in names}


def _read_lines(path: Path, encoding: str) -> list[str]:
    not_text = f"{path} is not {encoding} text. Save it as CSV UTF-8, or set encoding."
    try:
        with path.open(encoding=encoding) as file:
            # Each of several joined exports may begin with a byte-order mark.
            lines = [line.replace("\ufeff", "") for line in file]
    except (UnicodeError, LookupError) as error:
        raise HumbleError(not_text) from error
    except OSError as error:
        raise HumbleError(f"Cannot read the table {path}: {error.strerror}.") from error
    for number, line in enumerate(lines, start=1):
        if SEPARATOR in line:
            raise HumbleError(f"{not_text} Line {number} holds a zero byte.")
    if all(line.isspace() or not line for line in lines):
        raise HumbleError(f"{path} is empty.")
    return lines


def _find_header(path: Path, lines: list[str], needed: Sequence[str]) -> _Header:
    """The names decide the delimiter, since the rows of a file with decimal commas fit more than one."""
    needed_keys = column_keys(needed)
    headers = []
    seen: list[list[str]] = [[]]
    for delimiter in DELIMITERS:
        reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
        titles: list[list[str]] = []
        with suppress(csv.Error):  # under the wrong delimiter, a long line is one cell that is too long
            for cells in itertools.islice(reader, HEADER_WITHIN):
                if len(cells) > MOST_COLUMNS:
                    raise HumbleError(f"{path} has {len(cells):,} columns, and the limit is {MOST_COLUMNS:,}.")
                if needed_keys <= column_keys(cells):
                    headers.append(_Header([cell.strip() for cell in cells], delimiter, titles, reader.line_num))
                    break
                titles.append(cells)
        seen += titles
    if headers:
        return max(headers, key=lambda header: len(header.names))

    closest = max(seen, key=lambda cells: (len(needed_keys & column_keys(cells)), _word_count(cells)))
    missing = needed_keys - column_keys(closest)
    name = next(name for name in needed if column_key(name) in missing)
    raise HumbleError(
        f"{path} has no column {name!r}. Its header reads {[cell[:80] for cell in closest[:30]]}. "
        "Commas, semicolons, tabs or bars must stand between columns."
    )


def _word_count(cells: list[str]) -> int:
    return sum(cell.strip()[:1].isalpha() for cell in cells)


def _check_titles(path: Path, header: _Header) -> None:
    """What stands above the header is dropped, so it must not be part of a table."""
    keys = column_keys(header.names) - {""}
    for number, cells in enumerate(header.titles, start=1):
        filled = column_keys(cells) - {""}
        numbers = len(_number_columns(cells))
        is_header = len(filled & keys) >= 2
        is_data = numbers >= 2 or (numbers == 1 and len(filled) >= max(len(keys), 3))
        if is_header or is_data:
            raise HumbleError(
                f"In {path}, line {number} looks like part of a table, but the header with all needed columns is on "
                f"line {header.end}. Give all rows one header, and remove what stands above it."
            )


def _data_rows(path: Path, lines: list[str], header: _Header, needed_keys: set[str]) -> Iterator[str]:
    keys = [column_key(name) for name in header.names]
    key_set = set(keys)
    named_width = max(number for number, key in enumerate(keys, start=1) if key or number == 1)
    first_line = 0
    width = 0
    for line, cells in _records(path, lines, header):
        row = SEPARATOR.join(cells)
        if not any(map(str.strip, cells)):
            continue
        if column_key(cells[0]) in key_set:
            row_keys = [column_key(cell) for cell in cells]
            if row_keys == keys:
                continue  # the header of a further export
            if len(needed_keys) > 1 and needed_keys.issubset(row_keys):
                raise HumbleError(f"In {path}, line {line} is a second header, with other columns or another order.")

        # A delimiter may end the header, or every row, but cells may not shift from one row to the next.
        fits_header = len(cells) >= named_width and not any(map(str.strip, cells[len(keys) :]))
        if not fits_header or (width and len(cells) != width):
            other = f"line {first_line} has {width}" if width else f"the header has {len(keys)}"
            raise HumbleError(
                f"In {path}, line {line} has {len(cells)} cells, and {other}. All rows need the same number of cells, "
                f"and a cell that holds {header.delimiter!r} needs quotes."
            )
        first_line = first_line or line
        width = len(cells)
        yield row


def _records(path: Path, lines: list[str], header: _Header) -> Iterator[tuple[int, list[str]]]:
    """Each record below the header, with the number of its first line."""
    reader = csv.reader(lines[header.end :], delimiter=header.delimiter, skipinitialspace=True, strict=True)
    start = header.end
    try:
        for cells in reader:
            end = header.end + reader.line_num
            if end > start + 1 and _are_rows(lines[start:end], header):
                raise HumbleError(
                    f"In {path}, a quote on line {start + 1} joins the rows up to line {end} into one. "
                    'Remove it, or write a ditto mark or an inch sign as """".'
                )
            yield start + 1, cells
            start = end
    except csv.Error as error:
        raise HumbleError(
            f"In {path}, line {start + 1} has a quote that is not matched, or a cell of more than "
            f"{csv.field_size_limit():,} characters ({error})."
        ) from error


def _are_rows(lines: list[str], header: _Header) -> bool:
    """Whether the lines of one record would be rows without their quotes, unlike the lines of a long note."""
    first, *others = (line.split(header.delimiter) for line in lines)
    width = len(header.names)
    if len(first) < width:
        return False
    if any(cell.strip() == '"' for cell in first):
        return any(len(cells) >= width for cells in others)
    numbers = _number_columns(first)
    return any(len(cells) >= width and numbers & _number_columns(cells) for cells in others)


def _number_columns(cells: list[str]) -> set[int]:
    return {column for column, cell in enumerate(cells) if _NUMBER.fullmatch(cell)}
