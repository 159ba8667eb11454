"""Files that ``torch.save`` wrote, read without importing or running anything that they name."""

import argparse
import collections
import datetime
import decimal
import fractions
import types
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import Any

from humble_lightning.errors import HumbleError
from humble_lightning.files.paths import existing

#: The entries of a checkpoint that loading its weights never uses.
SETTINGS = ("hyper_parameters", "datamodule_hyper_parameters")

_PLAIN_TYPES = (
    argparse.Namespace,
    datetime.date,
    datetime.datetime,
    datetime.time,
    datetime.timedelta,
    datetime.timezone,
    decimal.Decimal,
    fractions.Fraction,
    frozenset,
    range,
    slice,
    types.SimpleNamespace,
)


class Unread:
    """Stands in for an object whose class is never imported or built. ``name`` is that class's path."""

    name = ""

    def __init__(self, *arguments: Any) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        pass


def read_tensors(path: str | Path, what: str) -> dict[str, Any]:
    """Loads a dictionary written by ``torch.save``, admitting only tensors and harmless values such as paths.

    Args:
        path: The file.
        what: Names the kind of file in errors.

    Returns:
        The dictionary, with its tensors on the CPU. Any other object among a checkpoint's ``SETTINGS`` is ``Unread``.
    """
    import torch  # slow to load, and not every command needs it

    path = existing(path, what)
    try:
        _check_sums(path)
        with harmless_objects(path):
            content = torch.load(path, map_location="cpu", weights_only=True)
    except HumbleError:
        raise
    except (PermissionError, IsADirectoryError) as error:
        raise HumbleError(f"Cannot read the {what} {path}: {error.strerror}.") from error
    except Exception as error:  # a damaged file fails with whichever error its bytes happen to cause
        raise HumbleError(
            f"{path} is not a readable {what}: it is cut short, of another format, or holds Python objects, "
            f"which are never loaded ({type(error).__name__})."
        ) from error
    if unread := _first_unread(content):
        raise HumbleError(
            f"{path} is not a readable {what}: it holds Python objects, which are never loaded ({unread})."
        )
    if not isinstance(content, dict):
        raise HumbleError(f"{path} is not a {what}: it holds a {type(content).__name__}.")
    return content


@contextmanager
def harmless_objects(path: str | Path) -> Iterator[None]:
    """Lets ``torch.load(path, weights_only=True)`` build the file's harmless values, and ``Unread`` for all others."""
    from torch import serialization

    def admit_only(admitted: list[Any]) -> None:
        serialization.clear_safe_globals()
        serialization.add_safe_globals(admitted)

    before = serialization.get_safe_globals()
    try:
        # Some libraries admit defaultdict, which torch then builds and cannot fill.
        admit_only([each for each in before if each is not collections.defaultdict])
        names = serialization.get_unsafe_globals_in_checkpoint(path) if zipfile.is_zipfile(path) else []
        serialization.add_safe_globals(_substitutes(names))
        yield
    finally:
        admit_only(before)


def _substitutes(names: list[str]) -> list[Any]:
    harmless = _harmless()
    admitted: list[Any] = [(harmless.get(name) or _stand_in(name), name) for name in names]
    if "numpy.dtype" in names:  # its instances have classes that the file does not name
        import numpy as np

        classes = {type(np.dtype(code)) for code in "?bhilqBHILQefdFDU"}
        admitted += [(dtype, f"numpy.dtype of {dtype.__name__}") for dtype in classes]
    return admitted


def check_version(what: str, found: Any, newest: int) -> None:
    """Refuses a format version that is missing or above ``newest``. ``what`` begins the error's sentence."""
    if not isinstance(found, int) or found < 1:
        raise HumbleError(f"{what} is damaged: it has format version {found}.")
    if found > newest:
        raise HumbleError(
            f"{what} has format version {found}, and this release reads up to {newest}. Upgrade humble-lightning."
        )


def _check_sums(path: Path) -> None:
    """torch reads a weight with a changed bit as another number, although the file has checksums."""
    if not zipfile.is_zipfile(path):
        return
    with zipfile.ZipFile(path) as archive:
        has_sums = any(entry.CRC for entry in archive.infolist())
        if has_sums and (damaged := archive.testzip()):
            raise HumbleError(f"{path} is damaged: its part {damaged} fails its checksum. Copy it again.")


def _harmless() -> dict[str, Any]:
    import numpy as np

    known: dict[str, Any] = {f"{plain.__module__}.{plain.__name__}": plain for plain in _PLAIN_TYPES}
    known["numpy.dtype"] = np.dtype
    for module in ("numpy.core.multiarray", "numpy._core.multiarray"):
        known[f"{module}.scalar"] = lambda dtype, data: np.frombuffer(data, dtype).item()
    for module in ("pathlib", "pathlib._local"):  # the second is Python 3.13's
        for pure in (PurePosixPath, PureWindowsPath):
            known[f"{module}.{pure.__name__}"] = pure
            known[f"{module}.{pure.__name__.removeprefix('Pure')}"] = pure
        known[f"{module}.{type(Path()).__name__}"] = type(Path())
    return known


def _stand_in(name: str) -> type:
    # torch fills only plain dictionaries, so kinds of them such as Lightning's AttributeDict become one.
    if name.lower().endswith("dict"):
        return type("PlainDict", (), {"__new__": lambda *arguments: {}})
    return type("Unread", (Unread,), {"name": name})


def _first_unread(content: Any) -> str | None:
    pending = [content]
    if isinstance(content, dict):
        pending = [value for key, value in content.items() if key not in SETTINGS]
    seen = set()
    while pending:
        value = pending.pop()
        if isinstance(value, Unread) or (isinstance(value, type) and issubclass(value, Unread)):
            return value.name
        if isinstance(value, argparse.Namespace | types.SimpleNamespace):
            value = vars(value)
        if isinstance(value, dict | list | tuple | set | frozenset) and id(value) not in seen:
            seen.add(id(value))
            pending += value
            if isinstance(value, dict):
                pending += value.values()
    return None
