"""When SWAG starts and takes its snapshots.

Training is measured in batches, which neither several optimisers nor a schedule of accumulation distort. Optimiser
steps count only where the user has set a number of them.
"""

import math
from typing import Any

from lightning.pytorch import Trainer

from humble_lightning.errors import HumbleError

DEFAULT_START = 0.75
SNAPSHOTS = 20
SNAPSHOTS_AN_EPOCH = 4


class Timing:
    """The clock of one fit.

    Args:
        start: An epoch, a fraction of training, or ``None`` for ``DEFAULT_START``.
        every: Optimiser steps between snapshots, or ``None``.
        stream_length: The batches in the last whole epoch of a loader that has no length.
    """

    def __init__(self, start: int | float | None, every: int | None, stream_length: int | None = None) -> None:
        self.start = DEFAULT_START if start is None else start
        self.every = every
        self.stream_length = stream_length

    def check(self, trainer: Trainer) -> None:
        """Refuses a fit that is known to give fewer than two snapshots, or whose snapshots cannot be spaced."""
        length = self._epoch_length(trainer)
        first_epoch = self.start if isinstance(self.start, int) else math.floor(self.start * _epochs(trainer) or 0)
        by_steps = trainer.max_steps > 0 and not isinstance(self.start, int)
        if length is None and not (first_epoch or by_steps or self.every):
            raise HumbleError("The training loader has no length, so SWAG needs every=, in optimiser steps.")
        total = trainer.estimated_stepping_batches
        if not 0 < total < math.inf or length is None:
            return
        epoch_steps = math.ceil(length / trainer.accumulate_grad_batches)
        first = self.start * epoch_steps if isinstance(self.start, int) else math.floor(self.start * total)
        usual = max(1, epoch_steps // SNAPSHOTS_AN_EPOCH) if isinstance(self.start, int) else 1
        if total < first + 2 * (self.every or usual):
            raise HumbleError(
                f"SWAG would start at step {first} of {total} and take fewer than two snapshots. Train for longer, or "
                "lower SWAG's start or every."
            )

    def is_due(self, trainer: Trainer, batch_idx: int) -> bool:
        """Whether the batch that is about to run lies after the start."""
        if isinstance(self.start, int):
            return trainer.current_epoch >= self.start
        return self._due_by_steps(trainer) or self._due_by_epochs(trainer, batch_idx)

    def plan(self, trainer: Trainer, batch_idx: int) -> dict[str, Any]:
        """The ``unit`` of the clock, the interval ``every``, and the time of the ``next`` snapshot, at the start."""
        length = self._epoch_length(trainer)
        unit = "batches"
        if self.every:
            unit = "steps"
            every = self.every * (len(trainer.optimizers) if trainer.max_steps < 0 else 1)
        elif isinstance(self.start, int):
            every = (length or 0) // SNAPSHOTS_AN_EPOCH
        elif length is None or self._due_by_steps(trainer):
            unit = "steps"
            epoch_steps = math.ceil(length / trainer.accumulate_grad_batches) if length else trainer.max_steps
            every = min((trainer.max_steps - trainer.global_step) // SNAPSHOTS, epoch_steps)
        else:
            every = min((_epochs(trainer) * length - self.now(trainer, unit, batch_idx)) // SNAPSHOTS, length)
        every = max(1, every)
        return {"unit": unit, "every": every, "next": self.now(trainer, unit, batch_idx) + every}

    def now(self, trainer: Trainer, unit: str, batches_done: int) -> int:
        """The time, after ``batches_done`` of this epoch's batches."""
        if unit == "steps":
            return trainer.global_step
        return trainer.current_epoch * (self._epoch_length(trainer) or 0) + batches_done

    def _epoch_length(self, trainer: Trainer) -> int | None:
        batches = trainer.num_training_batches
        return self.stream_length if math.isinf(batches) else int(batches)

    def _due_by_steps(self, trainer: Trainer) -> bool:
        return trainer.max_steps > 0 and trainer.global_step >= math.floor(self.start * trainer.max_steps)

    def _due_by_epochs(self, trainer: Trainer, batch_idx: int) -> bool:
        if not _epochs(trainer):
            return False
        if (length := self._epoch_length(trainer)) is None:
            return bool(self.every) and trainer.current_epoch >= math.floor(self.start * _epochs(trainer))
        return self.now(trainer, "batches", batch_idx) >= math.floor(self.start * _epochs(trainer) * length)


def _epochs(trainer: Trainer) -> int:
    """0 where there is no limit."""
    return max(0, trainer.max_epochs or 0)
