"""SLURM's requeue, at a moment when a checkpoint is whole.

Lightning saves inside the signal handler, which may interrupt a step, or a request to an ensemble's workers.
"""

import time
from collections.abc import Callable
from typing import Any

from lightning.pytorch import LightningModule, Trainer

from humble_lightning.trainer import internals
from humble_lightning.trainer.packages import Callback, either

#: How many seconds it waits for the epoch's end, from which a fit resumes exactly.
PATIENCE = 20.0


class Requeue(Callback, *either("callbacks.Checkpoint")):  # type: ignore[misc]
    """Joins a fit's callbacks for its length. As a ``Checkpoint``, it runs after all others."""

    def __init__(self, trainer: Trainer) -> None:
        self._heard_at: float | None = None
        self._save_and_requeue: Callable[[], None] = internals.take_over_requeue(trainer, self._hear)

    def on_train_batch_end(self, trainer: Trainer, *_: Any) -> None:
        is_late = self._heard_at is not None and time.monotonic() - self._heard_at > PATIENCE
        self._act(trainer, is_late and not trainer.is_last_batch)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._act(trainer, self._heard_at is not None)

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Under SLURM, Lightning tests the newest of these checkpoints in place of the module's own weights."""
        if path := trainer.strategy.broadcast(internals.next_requeue_path(trainer)):
            trainer.save_checkpoint(path, False)

    def teardown(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        internals.leave(trainer, self)

    on_exception = teardown

    def _hear(self) -> None:
        self._heard_at = self._heard_at or time.monotonic()

    def _act(self, trainer: Trainer, wanted: bool) -> None:
        if trainer.strategy.reduce_boolean_decision(wanted, all=False):  # the ranks hear it at different moments
            self._heard_at = None
            self._save_and_requeue()


def guard_requeue(trainer: Trainer) -> None:
    """Called as a fit is set up."""
    if internals.requeues(trainer):
        trainer.callbacks.append(Requeue(trainer))  # type: ignore[attr-defined]
