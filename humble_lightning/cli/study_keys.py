"""The key in the name of each of a study's folders, which changes with anything that decides the folder's content."""

import functools
import hashlib
import inspect
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from humble_lightning import __version__
from humble_lightning.cli import configs
from humble_lightning.core.digests import digest

_LIBRARIES = ("humble_", "lightning.", "pytorch_lightning.", "torch.")
_PATH_KEY_ENDINGS = ("path", "file", "dir", "checkpoints")


def folder_key(settings: Any, output: Path) -> str:
    """Digests some settings, the files that they name, and the source files of the user's own classes.

    Args:
        settings: Plain, nested values.
        output: The study's own folder, whose files do not count.

    Returns:
        Eight hexadecimal digits.
    """
    code = []
    for class_path in configs.class_paths(settings):
        if class_path.startswith(_LIBRARIES):
            continue
        if source := inspect.getsourcefile(configs.import_class(class_path)):
            code.append(Path(source).read_bytes().hex())
    files = [state for path in _named_paths(settings) for state in _file_states(path, output)]
    return digest([__version__, settings, files, code])[:8]


def _named_paths(settings: Any, key: str = "") -> Iterator[Path]:
    if isinstance(settings, dict):
        for name, value in settings.items():
            yield from _named_paths(value, name)
    elif isinstance(settings, list):
        for value in settings:
            yield from _named_paths(value, key)
    elif isinstance(settings, str) and key != "download_to":  # a download fills its folder after the key is made
        is_path = key in configs.PATH_KEYS or key.endswith(_PATH_KEY_ENDINGS)
        if is_path:
            yield Path(settings).expanduser().resolve()


def _file_states(path: Path, output: Path) -> Iterator[Any]:
    """A file counts by its content, so that copying it again costs no training. A folder may be too large to read."""

    def counts(file: Path) -> bool:
        return file.is_file() and not file.is_relative_to(output) and not file.name.startswith(".")

    if path.is_dir():
        for file in filter(counts, sorted(path.rglob("*"))):
            yield str(file), *_size_and_time(file)
    elif counts(path):
        yield _content_digest(path, _size_and_time(path))


def _size_and_time(file: Path) -> tuple[int, int]:
    status = file.stat()
    return status.st_size, status.st_mtime_ns


@functools.cache
def _content_digest(file: Path, size_and_time: tuple[int, int]) -> str:
    """``size_and_time`` only keeps the cache from going stale."""
    with file.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()
