"""The process that trains one member."""

import importlib
import io
import logging
import math
import multiprocessing
import os
import queue
import signal
import threading
import traceback
import types
import warnings
from dataclasses import dataclass
from multiprocessing.connection import Connection
from multiprocessing.reduction import ForkingPickler
from pathlib import Path
from typing import Any

import cloudpickle
import torch
from lightning.pytorch import LightningModule, Trainer, seed_everything
from lightning.pytorch.loggers.logger import DummyLogger
from lightning.pytorch.utilities import rank_zero_only
from torch.utils.data import DataLoader

from humble_lightning.allocator import keep_freed_memory
from humble_lightning.errors import HumbleError
from humble_lightning.trainer import internals
from humble_lightning.trainer.annotations import lenient_annotations
from humble_lightning.trainer.callback import HumbleCallback
from humble_lightning.trainer.loaders import each_loader, generators_of, sampler_of, unshard
from humble_lightning.trainer.packages import either, is_overridden, package_of
from humble_lightning.workers.payload import Payload, apply_backend_settings
from humble_lightning.workers.weights import EvaluatedWeights, FrozenWeights, without_shared

#: The epoch, the batches done in it, and 1 once the validation after them is done.
type Position = tuple[float, float, int]
START: Position = (-1, 0, 0)
END: Position = (math.inf, 0, 0)


@dataclass
class Job:
    """What sets one member's worker apart from the others."""

    payload: Path
    checkpoint: Path | None
    seed: int
    device: torch.device
    threads: int
    environment: dict[str, str]
    start_method: str | None


def run(job: Job, pipe: Connection) -> None:
    """The whole life of a worker process."""
    for name in ("SIGINT", "SIGUSR1", "SIGUSR2"):  # the parent hears Ctrl-C and a scheduler's warning too, and decides
        if hasattr(signal, name):
            signal.signal(getattr(signal, name), signal.SIG_IGN)
    station = Station(pipe)
    try:
        with lenient_annotations():
            _train(job, station)
    except BaseException as error:
        pipe.send(("error", (traceback.format_exc(), _is_out_of_memory(error))))
    threading.Event().wait()  # for the parent to end it, so that any other exit is a fault


def _is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or "can't allocate memory" in str(error)


def check_finite(module: LightningModule) -> None:
    """Refuses a module whose training has diverged."""
    for name, weight in module.named_parameters():
        if weight.requires_grad and not weight.isfinite().all():
            raise HumbleError(f"Training diverged: the loss or gradients turned NaN, and {name} is no longer finite.")


class Station(HumbleCallback, *either("callbacks.Checkpoint")):  # type: ignore[misc]
    """Where the worker waits for the parent. As a ``Checkpoint`` it runs when the parent's checkpoints are taken."""

    trains = True

    def __init__(self, pipe: Connection) -> None:
        super().__init__()
        self.pipe = pipe
        self.permit = START
        self.batches = 0
        self.frozen: FrozenWeights | None = None
        self.inbox: queue.SimpleQueue[tuple[str, Any]] = queue.SimpleQueue()
        self.logs: list[tuple[dict[str, float], int | None]] = []
        self.final: dict[str, Any] | None = None
        self.finishing = False

    def listen(self) -> None:
        """Ends the process as soon as the parent is gone, however it went."""
        try:
            while True:
                self.inbox.put(self.pipe.recv())
        except EOFError, OSError:
            os._exit(1)

    def save_state(self, trainer: Trainer, weights_only: bool) -> dict[str, Any]:
        return {"batches": self.batches}

    def load_state(self, state: dict[str, Any] | None) -> None:
        self.batches = state["batches"] if state else 0

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        super().on_train_start(trainer, pl_module)
        self.wait(trainer, START)

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        self.batches = batch_idx + 1
        self.wait(trainer, (trainer.current_epoch, self.batches, 0))

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.wait(trainer, (trainer.current_epoch, self.batches, 1))

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        check_finite(pl_module)
        self.wait(trainer, (trainer.current_epoch, math.inf, 0))

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.final = self._checkpoint(trainer)

    def wait(self, trainer: Trainer, position: Position) -> None:
        """Answers the parent until it permits more than ``position``."""
        while position >= self.permit and not self.finishing:
            kind, content = self.inbox.get()
            if kind == "permit":
                self.permit, stop = content
                trainer.should_stop |= stop
            elif kind == "report":
                self.send_report(trainer)
            elif kind == "checkpoint":
                self.send_checkpoint(trainer, content)
            else:
                self.finishing = trainer.should_stop = True

    def send_checkpoint(self, trainer: Trainer, parents_frozen: set[str]) -> None:
        """Leaves out the frozen weights that have changed neither here nor in the parent."""
        assert self.frozen is not None
        checkpoint = without_shared(self.final or self._checkpoint(trainer), parents_frozen & self.frozen.unchanged())
        buffer = io.BytesIO()
        torch.save(checkpoint, buffer)
        self.pipe.send(("reply", buffer.getvalue()))

    def send_report(self, trainer: Trainer) -> None:
        """Sends what was logged since the last report, and the progress bar's figures."""
        self.pipe.send(("reply", (self.logs, dict(trainer.progress_bar_metrics))))
        self.logs.clear()

    def _checkpoint(self, trainer: Trainer) -> dict[str, Any]:
        check_finite(trainer.lightning_module)
        return {key: part for key, part in internals.dump_checkpoint(trainer).items() if "hyper_param" not in key}


class _Forwarder(DummyLogger):
    def __init__(self, logs: list[tuple[dict[str, float], int | None]]) -> None:
        super().__init__()
        self.logs = logs

    def log_metrics(self, metrics: dict[str, float], step: int | None = None) -> None:  # type: ignore[override]
        self.logs.append((metrics, step))


def _train(job: Job, station: Station) -> None:
    threading.Thread(target=station.listen, daemon=True).start()
    _settle(job)
    payload = Payload.load(job.payload, job.device)
    module = payload.module
    package = package_of(module)
    environments = importlib.import_module(f"{package.__name__}.plugins.environments")
    station.frozen = FrozenWeights(module)
    _prepare_data(payload, job.seed)
    trainer = package.Trainer(
        accelerator=job.device.type,
        devices=1 if job.device.type == "cpu" else [job.device.index or 0],
        plugins=[environments.LightningEnvironment()],
        callbacks=[EvaluatedWeights(), *payload.callbacks, station],
        logger=_Forwarder(station.logs),
        enable_checkpointing=True,  # by the station alone
        enable_progress_bar=False,
        enable_model_summary=False,
        num_sanity_val_steps=0,
        default_root_dir=job.payload.parent,
        **payload.settings,
    )
    apply_backend_settings(payload.backends)
    module.cpu()
    seed_everything(job.seed, workers=os.environ.get("PL_SEED_WORKERS") == "1", verbose=False)
    if job.checkpoint is None:
        payload.reset.apply(module)
    module.strict_loading = False  # its checkpoint lacks the frozen weights, which the payload has
    trainer.fit(module, datamodule=payload.datamodule, ckpt_path=job.checkpoint, weights_only=False)
    station.wait(trainer, END)
    station.send_report(trainer)
    station.finishing = False
    station.wait(trainer, END)  # for the last request for its checkpoint


def _settle(job: Job) -> None:
    os.environ.clear()
    os.environ.update(job.environment)
    rank_zero_only.rank = 0  # type: ignore[attr-defined]
    multiprocessing.set_start_method(job.start_method, force=True)  # for the loaders' own workers
    ForkingPickler.reducer_override = _main_by_value  # type: ignore[attr-defined, method-assign]
    torch.set_num_threads(job.threads)
    keep_freed_memory()
    # Member 0 runs the same code, and has said it all.
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)


def _main_by_value(pickler: Any, value: Any) -> Any:
    """A loader's own workers cannot import the user's script, since this process did not run it."""
    if isinstance(value, type | types.FunctionType) and value.__module__ == "__main__":
        return cloudpickle.loads, (cloudpickle.dumps(value),)
    return NotImplemented


def _prepare_data(payload: Payload, seed: int) -> None:
    """Setting up again could draw another split, and put validation rows into training."""
    for owner in filter(None, (payload.module, payload.datamodule)):
        vars(owner).update(dict.fromkeys(("prepare_data", "setup", "teardown", "configure_callbacks"), _nothing))
    if is_overridden("configure_model", payload.module):
        vars(payload.module)["configure_model"] = _nothing
    if payload.loaders is None:
        return
    for number, generator in enumerate(generators_of(payload.loaders["train"])):
        generator.manual_seed(seed + number)
    if payload.ranks > 1 and not payload.module.automatic_optimization:
        payload.loaders["train"] = _widened(payload.loaders["train"], payload.ranks)
    for split, loaders in payload.loaders.items():
        for loader in each_loader(loaders):
            unshard(sampler_of(loader), seed)
        if loaders is not None:
            vars(payload.datamodule or payload.module)[f"{split}_dataloader"] = lambda loaders=loaders: loaders


def _widened(loader: Any, ranks: int) -> DataLoader:
    """Manual optimisation cannot accumulate, so the batch itself takes every rank's rows."""
    if not isinstance(getattr(loader, "batch_sampler", None), torch.utils.data.BatchSampler):
        raise HumbleError("Under DDP with manual optimisation, an ensemble needs one DataLoader with a batch_size.")
    loader.batch_sampler.batch_size *= ranks
    return loader


def _nothing(*args: Any, **kwargs: Any) -> None:
    pass
