"""The parent's side: starts one process's workers, talks to them, and never leaves one behind."""

import contextlib
import io
import multiprocessing
import os
import queue
import signal
import sys
import tempfile
import threading
import types
from collections.abc import Iterator, Mapping, Sequence
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import torch

from humble_lightning.workers import worker
from humble_lightning.workers.payload import Payload

# A worker is a world of one, whatever launched its parent.
LAUNCHER_VARIABLES = ("SLURM_", "TORCHELASTIC_", "MASTER_", "OMPI_", "PMI_", "LSB_", "JSM_", "GROUP_", "ROLE_")
RANK_VARIABLES = ("RANK", "LOCAL_RANK", "NODE_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE")
MEMORY_ADVICE = (
    "If the members do not fit in memory together, train them in separate fits with different seeds, and test with "
    "DeepEnsemble(checkpoints=[...])."
)


class MemberError(RuntimeError):
    """An ensemble member failed. The message has its number and traceback."""


def worker_context() -> Any:
    """Workers are forked from one clean process, so that Lightning is imported once for all of them."""
    if "forkserver" not in multiprocessing.get_all_start_methods():
        return multiprocessing.get_context("spawn")
    from multiprocessing import forkserver

    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([worker.__name__, "humble_lightning.callbacks", "torch._dynamo"])
    with _main_hidden():
        forkserver.ensure_running()
    return context


class WorkerPool:
    """The workers of one process's members. Any call raises ``MemberError`` once one of them has failed."""

    def __init__(self) -> None:
        self._processes: dict[int, Any] = {}
        self._pipes: dict[int, Connection] = {}
        self._messages: queue.SimpleQueue[tuple[int, str, Any]] = queue.SimpleQueue()
        self._replies: dict[int, list[Any]] = {}
        self._folder = tempfile.TemporaryDirectory(prefix="humble-")

    def start(
        self,
        payload: Payload,
        devices: Mapping[int, torch.device],
        seeds: Sequence[int],
        checkpoints: Mapping[int, dict[str, Any]],
        threads: int,
    ) -> None:
        """Starts a worker for each member in ``devices``, from its checkpoint if it has one."""
        folder = Path(self._folder.name)
        context = worker_context()
        payload.save(folder / "payload.pt")
        environment = {
            name: value
            for name, value in os.environ.items()
            if name not in RANK_VARIABLES and not name.startswith(LAUNCHER_VARIABLES)
        }
        for member, device in devices.items():
            checkpoint = folder / f"{member}.ckpt" if member in checkpoints else None
            if checkpoint:
                torch.save(checkpoints[member], checkpoint)
            method = multiprocessing.get_start_method(allow_none=True)
            job = worker.Job(folder / "payload.pt", checkpoint, seeds[member], device, threads, environment, method)
            self._pipes[member], theirs = context.Pipe()
            process = context.Process(target=worker.run, args=(job, theirs), name=f"member {member}")
            with _main_hidden(), theirs:
                process.start()
            self._processes[member] = process
            self._replies[member] = []
            threading.Thread(target=self._listen, args=(member, self._pipes[member]), daemon=True).start()

    def await_start(self) -> None:
        """Once all have read their files, not even a kill leaves any behind."""
        self.ask("report")
        self._folder.cleanup()

    def tell(self, kind: str, content: Any = None) -> None:
        """Sends every worker a message that needs no reply."""
        for pipe in self._pipes.values():
            with contextlib.suppress(OSError):  # its listener reports the death
                pipe.send((kind, content))
        while not self._messages.empty():
            self._receive()

    def ask(self, kind: str, content: Any = None) -> dict[int, Any]:
        """Sends every worker a message, and returns their replies by member."""
        self.tell(kind, content)
        while not all(self._replies.values()):
            self._receive()
        return {member: _unpack(waiting.pop(0)) for member, waiting in self._replies.items()}

    def stop(self) -> None:
        """Ends every worker at once."""
        for process in self._processes.values():
            process.kill()
        for process in self._processes.values():
            process.join()
        self._processes = {}
        self._pipes = {}
        self._replies = {}
        self._folder.cleanup()

    def _listen(self, member: int, pipe: Connection) -> None:
        with pipe, contextlib.suppress(EOFError, OSError):
            while True:
                kind, content = pipe.recv()
                self._messages.put((member, kind, content))
        self._messages.put((member, "gone", None))

    def _receive(self) -> None:
        member, kind, content = self._messages.get()
        if kind == "reply":
            self._replies[member].append(content)
        elif kind == "error":
            trace, out_of_memory = content
            advice = MEMORY_ADVICE if out_of_memory else ""
            raise MemberError(f"Ensemble member {member} failed:\n\n{trace}{advice}")
        else:
            self._processes[member].join(10)
            code = self._processes[member].exitcode or 0
            how = f"was killed by {signal.Signals(-code).name}" if code < 0 else f"ended with exit code {code}"
            raise MemberError(f"Ensemble member {member} {how}, and left no traceback. {MEMORY_ADVICE}")


def _unpack(reply: Any) -> Any:
    return torch.load(io.BytesIO(reply), map_location="cpu", weights_only=False) if isinstance(reply, bytes) else reply


@contextlib.contextmanager
def _main_hidden() -> Iterator[None]:
    """Otherwise each worker would run the user's script again, which need have no ``__main__`` guard."""
    main = sys.modules["__main__"]
    sys.modules["__main__"] = types.ModuleType("__main__")
    try:
        yield
    finally:
        sys.modules["__main__"] = main
