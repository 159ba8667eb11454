"""SWAG (Maddox et al., 2019): when to take snapshots, and the learning rate that spreads them."""

import functools
import uuid
from collections.abc import Collection
from numbers import Integral
from pathlib import Path
from typing import Any, Literal

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.utilities import rank_zero_info
from torch import Tensor, nn
from torch.optim import Optimizer

from humble_lightning.callbacks.method import Context, Method
from humble_lightning.callbacks.swag_timing import Timing
from humble_lightning.core.architecture import Architecture, plain_name
from humble_lightning.core.draws import Draws
from humble_lightning.core.network import Network
from humble_lightning.errors import HumbleError, check_count, check_fraction, check_positive
from humble_lightning.files import unused
from humble_lightning.methods.swag import SWAGMoments, learning_batch_norms, swag_draws, unpruned
from humble_lightning.trainer import internals
from humble_lightning.trainer.packages import either

# A schedule that has decayed below this share of its peak would leave the snapshots all but equal.
LEAST_RATE = 0.1
LAST_CHECKPOINT = "swag-last.ckpt"


class SWAG(Method):
    """Fits a Gaussian to the weights that the end of training visits, and samples from it.

    Args:
        samples: The number of weight samples.
        start: A fraction of training, or a whole number for an epoch. The last quarter by default.
        lr: The rate to hold from the start on. ``auto`` holds the rate reached, or a tenth of the peak if that is
            more. ``keep`` leaves the schedule alone.
        every: Optimiser steps between snapshots. By default 20 snapshots and at least one an epoch; four an epoch
            where ``start`` is an epoch.
        rank: How many deviations model the correlation between weights.
        scale: The factor on the covariance.
        refresh_rows: The training rows from which each sample gets its own BatchNorm statistics.
    """

    trains = True

    def __init__(
        self,
        samples: int = 30,
        start: int | float | None = None,
        lr: float | Literal["auto", "keep"] = "auto",
        every: int | None = None,
        rank: int = 20,
        scale: float = 0.5,
        refresh_rows: int = 2000,
    ) -> None:
        super().__init__()
        self.samples = check_count("samples", samples, 2)
        self.rank = check_count("rank", rank, 0)
        if start is not None:
            start = check_count("start", start, 0) if isinstance(start, Integral) else check_fraction("start", start)
        self.start = start
        self.lr = lr if lr in ("auto", "keep") else check_positive("lr", lr)
        self.every = every if every is None else check_count("every", every)
        self.scale = check_positive("scale", scale)
        self.refresh_rows = check_count("refresh_rows", refresh_rows, 2)
        self.load_state(None)

    def draws(self, network: Network, context: Context) -> Draws:
        if self.moments.count < 2:
            raise HumbleError(
                f"SWAG has {self.moments.count} snapshots, and needs two. Fit with it, or pass such a fit's ckpt_path."
            )
        samples = (self.moments.sample(context.generator, self.scale) for _ in range(self.samples))
        training = functools.partial(context.sources.training_batches, self.refresh_rows)
        return swag_draws(network, context.inputs, samples, self.samples, self._trained, self._norms, training)

    def reads_training_rows(self, module: LightningModule) -> bool:
        return any(getattr(layer, "track_running_stats", False) for layer in module.modules())

    def not_ready(self) -> str | None:
        if self._fit is None or self.moments.count >= 2:
            return None
        return f"SWAG took {self.moments.count} snapshots before this point of its fit, and needs two."

    def later_checkpoint(self, trainer: Trainer) -> tuple[Path, dict[str, Any]] | None:
        if trainer.ckpt_path is None:
            return None
        for path in sorted(Path(trainer.ckpt_path).parent.glob(f"{Path(LAST_CHECKPOINT).stem}*.ckpt"), reverse=True):
            checkpoint = self.read_checkpoint(path)
            other: Any = self.with_state_of(checkpoint)
            if other._fit == self._fit and other.moments.count >= 2:
                return path, checkpoint
        return None

    def save_state(self, trainer: Trainer, weights_only: bool) -> dict[str, Any]:
        return {
            "fit": self._fit,
            "moments": self.moments.state_dict(),
            "phase": self._phase,
            "peaks": self._peaks,
            "norms": self._norms,
            "trained": sorted(self._trained),
            "stream_length": self._timing.stream_length,
        }

    def load_state(self, state: dict[str, Any] | None) -> None:
        self.moments = SWAGMoments(self.rank)
        if state is not None:
            self.moments.load_state_dict(state["moments"])
        #: Tells the checkpoints of one fit from those of another. Version 1 had none.
        self._fit: str | None = state.get("fit", "") if state else None
        self._phase: dict[str, Any] | None = state["phase"] if state else None
        self._peaks: list[float] = state["peaks"] if state else []
        self._norms: list[str] = state["norms"] if state else []
        self._trained: set[str] = set(state.get("trained", self.moments.shapes) if state else ())
        self._timing = Timing(self.start, self.every, state.get("stream_length") if state else None)
        self._snapshot_step = -1

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        super().setup(trainer, pl_module, stage)
        if stage != "fit" or trainer.fast_dev_run:  # type: ignore[attr-defined]
            return
        endless = (trainer.max_epochs or -1) < 0 and trainer.max_steps < 0
        if self.start is None and internals.callbacks(trainer, either("callbacks.EarlyStopping", "callbacks.Timer")):
            raise HumbleError("Training may stop early, so SWAG cannot find its last quarter. Set SWAG(start=epoch).")
        if endless and not isinstance(self.start, int):
            raise HumbleError("Training has no known end, so SWAG cannot find its last part. Set SWAG(start=epoch).")

    def on_weights_ready(self, trainer: Trainer, module: LightningModule, loaded: bool) -> None:
        super().on_weights_ready(trainer, module, loaded)
        if trainer.state.fn == "fit" and not loaded and not (trainer.global_step and self.belongs_to(module)):
            self.forget()

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        super().on_train_start(trainer, pl_module)
        self._fit = self._fit or trainer.strategy.broadcast(uuid.uuid4().hex)
        if self._phase is None and not trainer.fast_dev_run:  # type: ignore[attr-defined]
            self._timing.check(trainer)

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        super().on_train_batch_start(trainer, pl_module, batch, batch_idx)
        self._stepped = False
        if self._phase is None:
            rates = [float(group["lr"]) for group in _groups(trainer)]
            self._peaks = [max(pair) for pair in zip(rates, [*self._peaks, *[0.0] * len(rates)], strict=False)]
            if self._timing.is_due(trainer, batch_idx):
                self._phase = self._timing.plan(trainer, batch_idx) | {"held": self._rates_to_hold(trainer, rates)}
        self._hold(trainer)

    def on_before_optimizer_step(self, trainer: Trainer, pl_module: LightningModule, optimizer: Optimizer) -> None:
        self._hold(trainer)
        self._stepped = True
        # Which weights get gradients is looked up once after each snapshot, for each optimiser.
        just_after_snapshot = trainer.global_step < self._snapshot_step + len(trainer.optimizers)
        if self._phase is not None and (just_after_snapshot or not self._trained):
            self._trained |= {unpruned(name) for name, each in pl_module.named_parameters() if each.grad is not None}

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        self._hold(trainer)
        if self._phase is None:
            if trainer.is_last_batch:
                self._timing.stream_length = batch_idx + 1
            return
        now = self._timing.now(trainer, self._phase.get("unit", "steps"), batch_idx + 1)
        if now < self._phase["next"] or not self._stepped:
            return
        self._phase = self._phase | {"next": now + self._phase["every"]}
        self._snapshot_step = trainer.global_step
        self.moments.add(_varying_weights(pl_module, self.moments.shapes))
        self._norms = [plain_name(name) for name in learning_batch_norms(pl_module)]
        progress = {"swag/snapshots": float(self.moments.count), "swag/lr": float(_groups(trainer)[0]["lr"])}
        for logger in trainer.loggers:
            logger.log_metrics(progress, trainer.global_step)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """The best checkpoint may come from before the start, and be the only one kept."""
        savers = [each for each in internals.callbacks(trainer, either("callbacks.ModelCheckpoint")) if each.monitor]
        folders = dict.fromkeys(str(saver.dirpath) for saver in savers if saver.dirpath and self.moments.count >= 2)
        for folder in folders:
            if "://" not in folder:
                trainer.save_checkpoint(trainer.strategy.broadcast(unused(Path(folder) / LAST_CHECKPOINT)), False)

    def _rates_to_hold(self, trainer: Trainer, rates: list[float]) -> list[dict[str, Any]]:
        if self.lr == "keep":
            rank_zero_info(f"SWAG starts at step {trainer.global_step}, under your own schedule.")
            return []
        if self.lr == "auto":
            rates = [max(rate, LEAST_RATE * peak) for rate, peak in zip(rates, self._peaks, strict=True)]
        else:  # groups keep their proportions
            rates = [float(self.lr) * peak / (max(self._peaks) or 1) for peak in self._peaks]
        rank_zero_info(f"SWAG starts at step {trainer.global_step}, holding the learning rate at {max(rates):.3g}.")
        # A one-cycle schedule moves the momentum too.
        return [
            {"lr": rate} | {key: group[key] for key in ("momentum", "betas") if key in group}
            for rate, group in zip(rates, _groups(trainer), strict=True)
        ]

    def _hold(self, trainer: Trainer) -> None:
        for group, held in zip(_groups(trainer), self._phase["held"] if self._phase else (), strict=False):
            group.update(held)


def _varying_weights(module: LightningModule, earlier: Collection[str]) -> dict[str, Tensor]:
    """The trainable parameters, those of ``earlier`` snapshots, and those that ``eval()`` folds others into."""
    architecture = Architecture(module)
    live = architecture.live_weights()
    return {
        unpruned(name): weight
        for name, weight in architecture.evaluation_weights().items()
        if isinstance(weight, nn.Parameter)
        and (weight.requires_grad or weight is not live[name] or unpruned(name) in earlier)
    }


def _groups(trainer: Trainer) -> list[dict[str, Any]]:
    return [group for optimizer in trainer.optimizers for group in optimizer.param_groups]
