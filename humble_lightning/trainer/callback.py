"""What all of this package's callbacks do: guard the Trainer, undo their patches, and keep their state whole."""

import weakref
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, ClassVar

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.plugins.io import TorchCheckpointIO

from humble_lightning.core.isolation import patch
from humble_lightning.core.network import samples_differ, weight_sample
from humble_lightning.core.randomness import random_state, set_random_state
from humble_lightning.errors import HumbleError
from humble_lightning.files import atomic, check_version, is_remote
from humble_lightning.trainer import internals
from humble_lightning.trainer.loaders import generators_of
from humble_lightning.trainer.packages import Callback, either, log_as, package_of
from humble_lightning.trainer.ranks import gather
from humble_lightning.trainer.requeue import guard_requeue
from humble_lightning.trainer.spawning import carry_back

#: Version 2 only adds keys, so each callback's ``load_state`` reads version 1 too.
STATE_VERSION = 2
STATE_PREFIX = "humble_lightning."
LINEAGE_LIMIT = 1000
_SHARDED = either("strategies.FSDPStrategy", "strategies.DeepSpeedStrategy", "strategies.ModelParallelStrategy")


class AtomicCheckpointIO(TorchCheckpointIO):
    """Lightning's own writes to the system's temporary folder and then copies, which a kill can cut short."""

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> None:
        if is_remote(path) or storage_options is not None:
            return super().save_checkpoint(checkpoint, path, storage_options)
        with atomic(path) as scratch:
            torch.save(checkpoint, scratch)


class _Owners:
    """The module that a callback served last, and the states of those before it, for as long as they exist."""

    def __init__(self) -> None:
        self.latest: weakref.ref[LightningModule] | None = None
        self.states: weakref.WeakKeyDictionary[LightningModule, dict[str, Any]] = weakref.WeakKeyDictionary()

    def __reduce__(self) -> tuple[Any, ...]:
        return _Owners, ()


class HumbleCallback(Callback):
    """A callback with versioned state. ``undo`` closes when a stage ends, in any way."""

    #: Whether it changes training. Its checkpoints then hold the random state too, so that they resume exactly.
    trains: ClassVar[bool] = False
    #: While a stage runs: reads a further checkpoint, as the user allowed theirs to be read.
    read_checkpoint: Callable[[Any], dict[str, Any]]

    def __init__(self) -> None:
        self.undo = ExitStack()
        self._random_states: list[dict[str, Any]] = []
        self._owners = _Owners()
        # Samples of the weights that the state belongs to: those of each checkpoint of its fit, and the last.
        self._lineage: list[dict[str, torch.Tensor]] = []

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"undo": ExitStack(), "_random_states": [], "read_checkpoint": None}

    @property
    def state_key(self) -> str:
        return STATE_PREFIX + type(self).__name__

    def save_state(self, trainer: Trainer, weights_only: bool) -> dict[str, Any] | None:
        """Tensors and plain values for the checkpoint. Called on every rank."""
        return {} if self.trains else None

    def load_state(self, state: dict[str, Any] | None) -> None:
        """``None`` where a checkpoint was loaded that has no state of this callback."""

    def on_model_built(self, trainer: Trainer, module: LightningModule) -> None:
        """Called when ``setup`` and ``configure_model`` have made the layers, before a checkpoint is loaded."""

    def on_weights_ready(self, trainer: Trainer, module: LightningModule, loaded: bool) -> None:
        """Called next, when any checkpoint is ``loaded``."""
        if loaded and self._has_state:
            self._lineage = [weight_sample(module)]

    def belongs_to(self, module: LightningModule) -> bool:
        """Whether the module's weights are those that the state was made with. True where no fit has made any."""
        now = weight_sample(module)
        return not self._lineage or not all(samples_differ(sample, now) for sample in reversed(self._lineage))

    def forget(self) -> None:
        """Drops the state, for a new fit."""
        self.load_state(None)
        self._lineage = []

    def outcome(self, trainer: Trainer) -> dict[str, Any]:
        """What a spawned process sends back to the callback that the user holds."""
        return {"state": self.save_state(trainer, False), "lineage": self._lineage}

    def take_outcome(self, trainer: Trainer, outcome: dict[str, Any]) -> None:
        """Takes what ``outcome`` gave."""
        self.load_state(outcome["state"])
        self._lineage = outcome["lineage"]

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
        self._turn_to(trainer, pl_module)
        if self is internals.callbacks(trainer, HumbleCallback)[0]:
            _add_hooks(self.undo, trainer, pl_module)
            internals.call_checkpoint_hooks_always(trainer, HumbleCallback)
            if type(trainer.strategy.checkpoint_io) in either("plugins.io.TorchCheckpointIO"):
                trainer.strategy.checkpoint_io = AtomicCheckpointIO()
            if stage == "fit":
                internals.remember_fit_loaders(trainer)
                guard_requeue(trainer)

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self.undo.close()
        self._note_weights(trainer, pl_module)

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self.undo.close()
        if trainer.global_step:
            self._note_weights(trainer, pl_module)

    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        weights_only = "optimizer_states" not in checkpoint
        if (state := self.save_state(trainer, weights_only)) is None:
            return
        self._note_weights(trainer, pl_module)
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

    @property
    def _has_state(self) -> bool:
        return type(self).save_state is not HumbleCallback.save_state

    def _note_weights(self, trainer: Trainer, module: LightningModule) -> None:
        # A checkpoint that is saved after the fit has ended may be of any weights.
        if self._has_state and trainer.state.fn == "fit" and not trainer.state.finished:
            self._lineage = [*self._lineage[-LINEAGE_LIMIT:], weight_sample(module)]

    def _turn_to(self, trainer: Trainer, module: LightningModule) -> None:
        """Folds may share a callback. Each module then gets back the state that it last had."""
        owners = self._owners
        latest = owners.latest() if owners.latest else None
        if latest is not module and self._has_state:
            if latest is not None:
                owners.states[latest] = HumbleCallback.outcome(self, trainer)
            if module in owners.states:
                HumbleCallback.take_outcome(self, trainer, owners.states.pop(module))
        owners.latest = weakref.ref(module)

    def _resume_randomness(self, trainer: Trainer) -> None:
        if len(self._random_states) == trainer.world_size:
            state = self._random_states[trainer.global_rank]
            internals.restart_epoch(trainer, lambda: set_random_state(state, *_generators(trainer)))


carry_back(HumbleCallback)


def _add_hooks(undo: ExitStack, trainer: Trainer, module: LightningModule) -> None:
    def built() -> None:
        for callback in internals.callbacks(trainer, HumbleCallback):
            callback.on_model_built(trainer, module)

    def ready(loaded: bool, read_checkpoint: Callable[[Any], dict[str, Any]]) -> None:
        for callback in internals.callbacks(trainer, HumbleCallback):
            patch(callback.undo, callback, "read_checkpoint", read_checkpoint)
            callback.on_weights_ready(trainer, module, loaded)

    internals.around_restoring(undo, trainer, built, ready)


def _generators(trainer: Trainer) -> tuple[torch.device, list[torch.Generator]]:
    return trainer.strategy.root_device, generators_of(internals.fit_loaders(trainer, "train"))
