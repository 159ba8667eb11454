"""Reading and writing files without running their content, losing a result or leaving half of one."""

import itertools
import os
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from humble_lightning.errors import HumbleError


def existing(path: str | Path, what: str) -> Path:
    path = Path(path).expanduser()
    if not path.exists():
        raise HumbleError(f"The {what} {path} does not exist.")
    return path


def unused(path: Path, *endings: str) -> Path:
    """``path``, or the first of ``name_1``, ``name_2``, ... that is free, under any further ``endings`` too."""
    numbered = (path.with_stem(f"{path.stem}_{number}") for number in itertools.count(1))
    candidates = itertools.chain([path], numbered)
    return next(each for each in candidates if not any(p.exists() for p in (each, *map(each.with_suffix, endings))))


def writable(path: str | Path, *endings: str) -> Path:
    """An unused name for ``path``, in a folder that takes new files. For finding out before the work is done."""
    path = Path(path).expanduser()
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=path.parent).close()
    except OSError as error:
        raise HumbleError(f"Cannot write {path}: {error.strerror}.") from error
    return unused(path, *endings)


@contextmanager
def atomic(path: str | Path) -> Iterator[Path]:
    """Yields a scratch path that becomes ``path`` only if the block succeeds."""
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    scratch = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        yield scratch
        with scratch.open("rb+") as file:
            os.fsync(file.fileno())
        scratch.replace(path)
    finally:
        scratch.unlink(missing_ok=True)


def read_tensors(path: str | Path, what: str) -> dict[str, Any]:
    """Loads a dictionary written by ``torch.save``, admitting only tensors and plain values."""
    import torch

    path = existing(path, what)
    try:
        content = torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:  # a damaged file fails with whichever error its bytes happen to cause
        raise HumbleError(
            f"{path} is not a readable {what}: it is cut short, of another format, or holds Python objects, "
            f"which are never loaded ({type(error).__name__})."
        ) from error
    if not isinstance(content, dict):
        raise HumbleError(f"{path} is not a {what}: it holds a {type(content).__name__}.")
    return content


def check_version(what: str, found: Any, newest: int) -> None:
    if not isinstance(found, int) or found > newest:
        raise HumbleError(
            f"{what} has format version {found}, and this release reads up to {newest}. Upgrade humble-lightning."
        )


def read_yaml(path: Path) -> dict[str, Any]:
    import yaml

    class Loader(yaml.SafeLoader):
        """Plain YAML keeps the last of two equal keys, and would lose a setting silently."""

        def construct_mapping(self, node: Any, deep: bool = False) -> Any:
            names = [key.value for key, _ in node.value]
            for key, _ in node.value:
                if names.count(key.value) > 1:
                    raise HumbleError(f"{path} sets {key.value} twice, first on line {key.start_mark.line + 1}.")
            return super().construct_mapping(node, deep)

    try:
        content = yaml.load(path.read_bytes(), Loader)
    except yaml.YAMLError as error:
        raise HumbleError(f"{path} is not valid YAML: {' '.join(str(error).split())}") from error
    if not isinstance(content, dict | None):
        raise HumbleError(f"{path} must hold settings as `name: value` lines.")
    return content or {}
