"""Where results go: to a local place that no other result has, whole or not at all."""

import errno
import os
import re
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from humble_lightning.errors import HumbleError

#: The system's errors for a disk, a quota or a limit on a file's size that is used up.
NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)

# One slash is enough, since Path turns s3://bucket into s3:/bucket. One letter is a drive of Windows.
_ADDRESS = re.compile(r"(\w+::)*[A-Za-z][\w+.-]+:([/\\]|$)")
_PROBE_BYTES = 2**20


def is_remote(path: str | Path) -> bool:
    """Returns whether ``path`` is an address such as ``s3://bucket``, even after ``Path`` has tidied it."""
    return bool(_ADDRESS.match(os.fspath(path)))


def local(path: str | Path) -> Path:
    """Returns ``path`` with ``~`` expanded. Refuses a remote address, which would become a folder such as ``s3:``."""
    if is_remote(path):
        raise HumbleError(f"{path} is a remote address, and only local paths work here. Use one, and copy the files.")
    return Path(path).expanduser()


def existing(path: str | Path, what: str) -> Path:
    """Returns the local ``path`` with ``~`` expanded, if it exists. ``what`` names the kind of file in the error."""
    path = local(path)
    if not path.exists():
        raise HumbleError(f"The {what} {path} does not exist.")
    return path


def unused(path: Path, *endings: str) -> Path:
    """Finds a name that overwrites nothing now. Another process may find the same: ``claim`` makes it one's own.

    Args:
        path: The name to try first.
        *endings: Of files that will be written beside it, under the same name.

    Returns:
        ``path``, or the first of ``name_1``, ``name_2``, ... that is free under every ending.
    """
    candidate = path
    number = 0
    while os.path.lexists(candidate) or any(candidate.with_suffix(ending).exists() for ending in endings):
        number += 1
        candidate = path.with_stem(f"{path.stem}_{number}")
    return candidate


def writable(path: str | Path, *endings: str) -> Path:
    """Makes the folder of ``path`` and checks that it takes new files, so that a fault shows before the work is done.

    Returns:
        A name for ``path`` that is free now, as from ``unused``.
    """
    path = local(path)
    with _explained(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryFile(dir=path.parent, buffering=0) as file:
            file.write(b"room")
    return unused(path, *endings)


def claim(path: str | Path, *endings: str, folder: bool = False) -> Path:
    """Takes a free name, as from ``unused``, by making an empty file or folder that no other process can make too.

    Args:
        path: The name to try first.
        *endings: Of files that will be written beside it, under the same name.
        folder: Whether to make a folder.

    Returns:
        The new file, to be replaced, or the new folder.
    """
    while True:
        candidate = writable(path, *endings)
        with _explained(candidate), suppress(FileExistsError):
            if folder:
                candidate.mkdir()
            else:
                candidate.touch(exist_ok=False)
            return candidate


@contextmanager
def claimed(path: str | Path, *endings: str) -> Iterator[Path]:
    """Yields a file from ``claim``, and removes it if the block leaves it empty."""
    path = claim(path, *endings)
    try:
        yield path
    finally:
        if not path.stat().st_size:
            path.unlink()


@contextmanager
def atomic(path: str | Path) -> Iterator[Path]:
    """Yields a scratch path that becomes ``path`` only if the block succeeds."""
    path = local(path)
    scratch = path.with_name(f".{uuid.uuid4().hex}.partial")
    with _explained(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            yield scratch
            with scratch.open("rb+") as file:
                os.fsync(file.fileno())
            scratch.replace(path)
        except RuntimeError:
            # torch.save hides the system's error behind "unexpected pos", so one more write asks for it.
            with scratch.open("ab") as file:
                file.write(bytes(_PROBE_BYTES))
            raise
        finally:
            scratch.unlink(missing_ok=True)


@contextmanager
def _explained(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.strerror is None:  # not the system's own
            raise
        raise HumbleError(f"Cannot write {path}: {error.strerror}.") from error
