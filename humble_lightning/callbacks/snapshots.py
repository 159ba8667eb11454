"""What the methods share that keep weights from along the way of training."""

import functools
import uuid
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from typing import Any

from lightning.pytorch import LightningModule, Trainer
from torch import Tensor, nn

from humble_lightning.callbacks.method import Context, Method
from humble_lightning.core.architecture import Architecture, plain_name
from humble_lightning.core.draws import Draws
from humble_lightning.core.network import Network
from humble_lightning.errors import HumbleError, check_count
from humble_lightning.files import is_remote, unused
from humble_lightning.methods.weight_samples import learning_batch_norms, sampled_draws, unpruned
from humble_lightning.trainer import internals
from humble_lightning.trainer.packages import either


class SnapshotMethod(Method):
    """Its draws are sets of weights, each with BatchNorm statistics from ``refresh_rows`` training rows."""

    trains = True

    def __init__(self, refresh_rows: int) -> None:
        super().__init__()
        self.refresh_rows = check_count("refresh_rows", refresh_rows, 2)

    @property
    def snapshots(self) -> int:
        """How many it has taken."""
        raise NotImplementedError

    def weight_samples(self, context: Context) -> tuple[Iterable[Mapping[str, Tensor]], int]:
        """The sets of weights by name, and their number."""
        raise NotImplementedError

    def draws(self, network: Network, context: Context) -> Draws:
        if self.snapshots < 2:
            raise HumbleError(
                f"{type(self).__name__} has {self.snapshots} snapshots, and needs two. Fit with it, or pass such a "
                "fit's ckpt_path."
            )
        samples, count = self.weight_samples(context)
        training = functools.partial(context.sources.training_batches, self.refresh_rows)
        return sampled_draws(network, context.inputs, samples, count, self._trained, self._norms, training)

    def reads_training_rows(self, module: LightningModule) -> bool:
        return any(getattr(layer, "track_running_stats", False) for layer in module.modules())

    def not_ready(self) -> str | None:
        if self._fit is None or self.snapshots >= 2:
            return None
        return f"{type(self).__name__} took {self.snapshots} snapshots before this point of its fit, and needs two."

    def later_checkpoint(self, trainer: Trainer) -> tuple[Path, dict[str, Any]] | None:
        if trainer.ckpt_path is None:
            return None
        for path in sorted(Path(trainer.ckpt_path).parent.glob(f"{self._last_checkpoint}*.ckpt"), reverse=True):
            checkpoint = self.read_checkpoint(path)
            other: Any = self.with_state_of(checkpoint)
            if other._fit == self._fit and other.snapshots >= 2:
                return path, checkpoint
        return None

    def save_state(self, trainer: Trainer, weights_only: bool) -> dict[str, Any]:
        return {"fit": self._fit, "norms": self._norms, "trained": sorted(self._trained)}

    def load_state(self, state: dict[str, Any] | None) -> None:
        #: Tells the checkpoints of one fit from those of another. Version 1 had none.
        self._fit: str | None = state.get("fit", "") if state else None
        self._norms: list[str] = state["norms"] if state else []
        #: The names of the weights that had gradients.
        self._trained: set[str] = set(state.get("trained", ()) if state else ())

    def on_weights_ready(self, trainer: Trainer, module: LightningModule, loaded: bool) -> None:
        super().on_weights_ready(trainer, module, loaded)
        if trainer.state.fn == "fit" and not loaded and not (trainer.global_step and self.belongs_to(module)):
            self.forget()

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        super().on_train_start(trainer, pl_module)
        self._fit = self._fit or trainer.strategy.broadcast(uuid.uuid4().hex)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """The best checkpoint may come from before the first snapshots, and be the only one kept."""
        savers = [each for each in internals.callbacks(trainer, either("callbacks.ModelCheckpoint")) if each.monitor]
        folders = dict.fromkeys(str(saver.dirpath) for saver in savers if saver.dirpath and self.snapshots >= 2)
        for folder in folders:
            if not is_remote(folder):
                path = unused(Path(folder) / f"{self._last_checkpoint}.ckpt")
                trainer.save_checkpoint(trainer.strategy.broadcast(path), False)

    def _snapshot(self, module: LightningModule, earlier: Collection[str]) -> dict[str, Tensor]:
        """The trainable parameters, those of ``earlier`` snapshots, and those that ``eval()`` folds others into."""
        self._norms = [plain_name(name) for name in learning_batch_norms(module)]
        architecture = Architecture(module)
        live = architecture.live_weights()
        return {
            unpruned(name): weight
            for name, weight in architecture.evaluation_weights().items()
            if isinstance(weight, nn.Parameter)
            and (weight.requires_grad or weight is not live[name] or unpruned(name) in earlier)
        }

    @property
    def _last_checkpoint(self) -> str:
        return f"{type(self).__name__.lower()}-last"
