"""The key in the name of each of a study's folders, which changes with anything that decides the folder's content."""

import ast
import functools
import glob
import hashlib
import inspect
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from humble_lightning import __version__
from humble_lightning.cli import configs
from humble_lightning.core.digests import digest

_LIBRARIES = ("humble_lightning", "lightning", "lightning_fabric", "pytorch_lightning", "torch", "builtins")
#: Settings that name where a run writes, or the run itself. A download fills its folder after the key is made.
_NOT_INPUTS = ("download_to", "default_root_dir", "output_dir", "dirpath", "save_dir", "cache", "name", "class_path")
#: What a study writes, relative to its folder.
_OWN_OUTPUT = re.compile(r"[^/]+/(fit|test)-[0-9a-f]{8}(\.lock)?|report-[0-9a-f]{8}\.\w+|attacks")


def folder_key(settings: Any, output: Path) -> str:
    """Digests some settings, the source files of the user's own classes, and the data that either of them names.

    Args:
        settings: Plain, nested values.
        output: The study's own folder. What the study writes there does not count.

    Returns:
        Eight hexadecimal digits.
    """
    code = []
    names = list(_texts(settings))
    for class_path in configs.class_paths(settings):
        named = configs.import_class(class_path)
        for source in _own_sources(named):
            code.append(source.hex())
            if hasattr(named, "train_dataloader"):
                names += _written_paths(source)
    paths = dict.fromkeys(path for name in names for path in _matches(name))
    files = [state for path in paths for state in _file_states(path, output)]
    return digest([__version__, settings, files, code])[:8]


def _own_sources(named: type) -> Iterator[bytes]:
    for base in named.__mro__:
        if base.__module__.partition(".")[0] in _LIBRARIES:
            continue
        file = getattr(inspect.getmodule(base), "__file__", None)
        if file and file.endswith(".py"):
            yield Path(file).read_bytes()


def _texts(settings: Any, key: str = "") -> Iterator[str]:
    """Any text may name data, whatever its setting is called."""
    if isinstance(settings, dict):
        for name, value in settings.items():
            yield from _texts(value, name)
    elif isinstance(settings, list):
        for value in settings:
            yield from _texts(value, key)
    elif isinstance(settings, str) and key not in _NOT_INPUTS:
        is_path_setting = key in configs.PATH_KEYS or key.endswith("dir")
        if is_path_setting or _has_a_name(settings):
            yield settings


def _written_paths(source: bytes) -> list[str]:
    """The texts in a source file that may be paths to data."""
    constants = [node.value for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Constant)]
    return [text for text in constants if isinstance(text, str) and _has_a_name(text) and not os.path.ismount(text)]


def _has_a_name(text: str) -> bool:
    """Texts such as ``.``, ``/`` and ``*`` are far more often separators than paths."""
    return text.isprintable() and any(map(str.isalnum, text))


def _matches(text: str) -> list[Path]:
    path = os.path.expanduser(text)  # noqa: PTH111 - Path raises for a text such as ~x
    found = [path] if os.path.exists(path) else sorted(glob.glob(path, recursive=True))  # noqa: PTH110, PTH207
    return [Path(match).resolve() for match in found]


def _file_states(path: Path, output: Path) -> Iterator[Any]:
    """A file counts by its content, so that copying it again costs no training. A folder may be too large to read."""

    def counts(entry: Path) -> bool:
        if not entry.is_relative_to(output):
            return True
        parts = entry.relative_to(output).parts
        return not any(_OWN_OUTPUT.fullmatch("/".join(parts[:depth])) for depth in (1, 2))

    if path.is_file() and counts(path):
        yield _content_digest(path, _size_and_time(path))
    visited = set()
    for folder, subfolders, names in path.walk(follow_symlinks=True):
        if folder.resolve() in visited:
            subfolders.clear()
            continue
        visited.add(folder.resolve())
        subfolders[:] = [name for name in sorted(subfolders) if not _is_hidden(name) and counts(folder / name)]
        for file in (folder / name for name in sorted(names) if not _is_hidden(name)):
            if file.is_file() and counts(file):
                yield str(file), *_size_and_time(file)


def _is_hidden(name: str) -> bool:
    return name.startswith(".") or name == "__pycache__"


def _size_and_time(file: Path) -> tuple[int, int]:
    status = file.stat()
    return status.st_size, status.st_mtime_ns


@functools.cache
def _content_digest(file: Path, size_and_time: tuple[int, int]) -> str:
    """``size_and_time`` only keeps the cache from going stale."""
    with file.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()
