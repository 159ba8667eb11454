"""Reading and writing files without running their content, losing a result or leaving half of one."""

import os
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import yaml

from humble_lightning.errors import HumbleError


def existing(path: str | Path, what: str) -> Path:
    """Returns ``path`` with ``~`` expanded, if it exists. ``what`` names the kind of file in the error."""
    path = Path(path).expanduser()
    if not path.exists():
        raise HumbleError(f"The {what} {path} does not exist.")
    return path


def unused(path: Path, *endings: str) -> Path:
    """Finds a name that overwrites nothing.

    Args:
        path: The name to try first.
        *endings: Of files that will be written beside it, under the same name.

    Returns:
        ``path``, or the first of ``name_1``, ``name_2``, ... that is free under every ending.
    """
    candidate = path
    number = 0
    while candidate.exists() or any(candidate.with_suffix(ending).exists() for ending in endings):
        number += 1
        candidate = path.with_stem(f"{path.stem}_{number}")
    return candidate


def writable(path: str | Path, *endings: str) -> Path:
    """Makes the folder of ``path`` and checks that it takes new files, so that a fault shows before the work is done.

    Returns:
        A free name for ``path``, as from ``unused``.
    """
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
    """Loads a dictionary written by ``torch.save``, admitting only tensors and plain values.

    Args:
        path: The file.
        what: Names the kind of file in errors.

    Returns:
        The dictionary, with its tensors on the CPU.
    """
    import torch  # slow to load, and not every command needs it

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
    """Refuses a format version that is missing or above ``newest``. ``what`` begins the error's sentence."""
    if not isinstance(found, int) or found > newest:
        raise HumbleError(
            f"{what} has format version {found}, and this release reads up to {newest}. Upgrade humble-lightning."
        )


def read_yaml(path: Path) -> dict[str, Any]:
    """Returns the plain values of a YAML file of ``name: value`` lines. A name that is set twice is an error."""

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
