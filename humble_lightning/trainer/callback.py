"""What all of this package's callbacks do: guard the Trainer, undo their patches, and keep their state whole."""

from contextlib import ExitStack
from typing import Any, ClassVar

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.plugins.io import TorchCheckpointIO

from humble_lightning.core.randomness import random_state, set_random_state
from humble_lightning.errors import HumbleError
from humble_lightning.files import atomic, check_version
from humble_lightning.trainer import internals
from humble_lightning.trainer.loaders import generators_of
from humble_lightning.trainer.packages import Callback, either, log_as, package_of
from humble_lightning.trainer.ranks import gather

#: Version 2 only adds keys, so each callback's ``load_state`` reads version 1 too.
STATE_VERSION = 2
STATE_PREFIX = "humble_lightning."
_SHARDED = either("strategies.FSDPStrategy", "strategies.DeepSpeedStrategy", "strategies.ModelParallelStrategy")


class AtomicCheckpointIO(TorchCheckpointIO):
    """Lightning's own writes to the system's temporary folder and then copies, which a kill can cut short."""

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> None:
        if "://" in str(path) or storage_options is not None:
            return super().save_checkpoint(checkpoint, path, storage_options)
        with atomic(path) as scratch:
            torch.save(checkpoint, scratch)


class HumbleCallback(Callback):
    """A callback with versioned state. ``undo`` closes when a stage ends, in any way."""

    #: Whether it changes training. Its checkpoints then hold the random state too, so that they resume exactly.
    trains: ClassVar[bool] = False

    def __init__(self) -> None:
        self.undo = ExitStack()
        self._random_states: list[dict[str, Any]] = []

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"undo": ExitStack(), "_random_states": []}

    @property
    def state_key(self) -> str:
        return STATE_PREFIX + type(self).__name__

    def save_state(self, trainer: Trainer, weights_only: bool) -> dict[str, Any] | None:
        """Tensors and plain values for the checkpoint. Called on every rank."""
        return {} if self.trains else None

    def load_state(self, state: dict[str, Any] | None) -> None:
        """``None`` where a checkpoint was loaded that has no state of this callback."""

    def state_in(self, checkpoint: dict[str, Any]) -> dict[str, Any] | None:
        """This callback's part of a checkpoint, if it has one."""
        if (state := checkpoint.get("callbacks", {}).get(self.state_key)) is not None:
            check_version(f"The checkpoint's {type(self).__name__} state", state.get("version"), STATE_VERSION)
        return state

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if isinstance(trainer.strategy, _SHARDED):
            raise HumbleError(
                f"{type(self).__name__} needs whole weights in each process, which {type(trainer.strategy).__name__} "
                'splits. Use one device or strategy="ddp".'
            )
        self._random_states = []
        log_as(package_of(trainer).__name__)
        if self is internals.callbacks(trainer, HumbleCallback)[0]:
            internals.call_checkpoint_hooks_always(trainer, HumbleCallback)
            if type(trainer.strategy.checkpoint_io) in either("plugins.io.TorchCheckpointIO"):
                trainer.strategy.checkpoint_io = AtomicCheckpointIO()
            if stage == "fit":
                internals.remember_fit_loaders(trainer)

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self.undo.close()

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self.undo.close()

    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        weights_only = "optimizer_states" not in checkpoint
        if (state := self.save_state(trainer, weights_only)) is None:
            return
        # After an exception the other ranks may be gone, and waiting for them would hang.
        in_training = trainer.state.fn == "fit" and not (trainer.interrupted or trainer.state.finished)
        if self.trains and in_training and not weights_only:
            state = state | {"random": gather(trainer, random_state(*_generators(trainer)))}
        checkpoint.setdefault("callbacks", {})[self.state_key] = state | {"version": STATE_VERSION}

    def on_load_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        state = self.state_in(checkpoint)
        self.load_state(state)
        self._random_states = (state or {}).get("random", [])

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._resume_randomness(trainer)

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._resume_randomness(trainer)

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        self._random_states = []

    def _resume_randomness(self, trainer: Trainer) -> None:
        if len(self._random_states) == trainer.world_size:
            state = self._random_states[trainer.global_rank]
            internals.restart_epoch(trainer, lambda: set_random_state(state, *_generators(trainer)))


def _generators(trainer: Trainer) -> tuple[torch.device, list[torch.Generator]]:
    return trainer.strategy.root_device, generators_of(internals.fit_loaders(trainer, "train"))
