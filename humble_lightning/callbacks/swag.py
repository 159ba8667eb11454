"""SWAG (Maddox et al., 2019): when to take snapshots, and the learning rate that spreads them."""

import functools
import math
from numbers import Integral
from pathlib import Path
from typing import Any, Literal

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.utilities import rank_zero_info
from torch import Tensor, nn
from torch.optim import Optimizer

from humble_lightning.callbacks.method import Context, Method
from humble_lightning.core.architecture import Architecture, plain_name
from humble_lightning.core.draws import Draws
from humble_lightning.core.network import Network
from humble_lightning.errors import HumbleError, check_count, check_fraction, check_positive
from humble_lightning.files import unused
from humble_lightning.methods.swag import SWAGMoments, learning_batch_norms, swag_draws
from humble_lightning.trainer import internals
from humble_lightning.trainer.packages import either

DEFAULT_START = 0.75
SNAPSHOTS = 20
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
        self._last_checkpoint: Path | None = None
        self.load_state(None)

    def draws(self, network: Network, context: Context) -> Draws:
        if self.moments.count < 2:
            raise HumbleError(self._too_few(context.sources.trainer))
        samples = (self.moments.sample(context.generator, self.scale) for _ in range(self.samples))
        training = functools.partial(context.sources.training_batches, self.refresh_rows)
        return swag_draws(network, context.inputs, samples, self.samples, self._trained, self._norms, training)

    def reads_training_rows(self, module: LightningModule) -> bool:
        return any(getattr(layer, "track_running_stats", False) for layer in module.modules())

    def save_state(self, trainer: Trainer, weights_only: bool) -> dict[str, Any]:
        return {
            "moments": self.moments.state_dict(),
            "phase": self._phase,
            "peaks": self._peaks,
            "norms": self._norms,
            "trained": sorted(self._trained),
        }

    def load_state(self, state: dict[str, Any] | None) -> None:
        self.moments = SWAGMoments(self.rank)
        if state is not None:
            self.moments.load_state_dict(state["moments"])
        self._phase: dict[str, Any] | None = state and state["phase"]
        self._peaks: list[float] = state["peaks"] if state else []
        self._norms: list[str] = state["norms"] if state else []
        self._trained: set[str] = set(state.get("trained", self.moments.shapes) if state else ())

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        super().setup(trainer, pl_module, stage)
        if stage != "fit":
            return
        if not trainer.global_step:
            self.load_state(None)
        endless = (trainer.max_epochs or -1) < 0 and trainer.max_steps < 0
        if self.start is None and internals.callbacks(trainer, either("callbacks.EarlyStopping", "callbacks.Timer")):
            raise HumbleError("Training may stop early, so SWAG cannot find its last quarter. Set SWAG(start=epoch).")
        if endless and not isinstance(self.start, int):
            raise HumbleError("Training has no known end, so SWAG cannot find its last part. Set SWAG(start=epoch).")

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        super().on_train_start(trainer, pl_module)
        total = trainer.estimated_stepping_batches
        first = self._first_step(trainer)
        trial = trainer.fast_dev_run  # type: ignore[attr-defined]
        if 0 < total < first + 2 * self._interval(trainer) and self._phase is None and not trial:
            raise HumbleError(
                f"SWAG would start at step {first} of {total} and take fewer than two snapshots. Train for longer, or "
                "lower SWAG's start or every."
            )

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        super().on_train_batch_start(trainer, pl_module, batch, batch_idx)
        if self._phase is None:
            rates = [float(group["lr"]) for group in _groups(trainer)]
            self._peaks = [max(pair) for pair in zip(rates, [*self._peaks, *[0.0] * len(rates)], strict=False)]
            if self._is_due(trainer):
                self._begin(trainer, rates)
        self._hold(trainer)

    def on_before_optimizer_step(self, trainer: Trainer, pl_module: LightningModule, optimizer: Optimizer) -> None:
        self._hold(trainer)
        if self._phase is not None and trainer.global_step + len(trainer.optimizers) >= self._phase["next"]:
            self._trained |= {
                plain_name(name) for name, weight in pl_module.named_parameters() if weight.grad is not None
            }

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        self._hold(trainer)
        if self._phase is None or trainer.global_step < self._phase["next"]:
            return
        self._phase = self._phase | {"next": trainer.global_step + self._phase["every"]}
        self.moments.add(_varying_weights(pl_module))
        self._norms = [plain_name(name) for name in learning_batch_norms(pl_module)]
        progress = {"swag/snapshots": float(self.moments.count), "swag/lr": float(_groups(trainer)[0]["lr"])}
        for logger in trainer.loggers:
            logger.log_metrics(progress, trainer.global_step)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """The best checkpoint may come from before the start, and be the only one kept."""
        saver: Any = trainer.checkpoint_callback
        keeps_best = isinstance(saver, either("callbacks.ModelCheckpoint")) and saver.monitor
        if keeps_best and saver.dirpath and "://" not in str(saver.dirpath):
            self._last_checkpoint = trainer.strategy.broadcast(unused(Path(saver.dirpath) / LAST_CHECKPOINT))
            trainer.save_checkpoint(str(self._last_checkpoint), weights_only=False)

    def _is_due(self, trainer: Trainer) -> bool:
        if isinstance(self.start, int):
            return trainer.current_epoch >= self.start
        if trainer.estimated_stepping_batches > 0:
            return trainer.global_step >= self._first_step(trainer) * _steps_a_batch(trainer)
        return trainer.current_epoch >= math.floor((self.start or DEFAULT_START) * (trainer.max_epochs or 0))

    def _first_step(self, trainer: Trainer) -> int:
        if isinstance(self.start, int):
            return self.start * (_epoch_steps(trainer) or 0)
        return math.floor((self.start or DEFAULT_START) * trainer.estimated_stepping_batches)

    def _interval(self, trainer: Trainer) -> int:
        if self.every:
            return self.every
        epoch = _epoch_steps(trainer)
        total = trainer.estimated_stepping_batches
        if isinstance(self.start, int) or total < 0:
            if epoch is None:
                raise HumbleError("The training loader has no length, so SWAG needs every=, in optimiser steps.")
            return max(1, epoch // 4)
        return max(1, min(int(total - self._first_step(trainer)) // SNAPSHOTS, epoch or int(total)))

    def _begin(self, trainer: Trainer, rates: list[float]) -> None:
        if self.lr == "auto":
            rates = [max(rate, LEAST_RATE * peak) for rate, peak in zip(rates, self._peaks, strict=True)]
        elif self.lr != "keep":  # groups keep their proportions
            rates = [self.lr * peak / (max(self._peaks) or 1) for peak in self._peaks]
        # A one-cycle schedule moves the momentum too.
        held = [
            {"lr": rate} | {key: group[key] for key in ("momentum", "betas") if key in group}
            for rate, group in zip(rates, _groups(trainer), strict=True)
        ]
        every = self._interval(trainer) * _steps_a_batch(trainer)
        self._phase = {"held": [] if self.lr == "keep" else held, "every": every, "next": trainer.global_step + every}
        rate = "under your own schedule" if self.lr == "keep" else f"holding the learning rate at {max(rates):.3g}"
        rank_zero_info(f"SWAG starts at step {trainer.global_step}, {rate}.")

    def _hold(self, trainer: Trainer) -> None:
        for group, held in zip(_groups(trainer), self._phase["held"] if self._phase else (), strict=False):
            group.update(held)

    def _too_few(self, trainer: Trainer) -> str:
        found = f"SWAG has {self.moments.count} snapshots, and needs two."
        if trainer.ckpt_path is None:
            return f"{found} Fit with it for longer or from an earlier start, or pass such a fit's ckpt_path."
        last = self._last_checkpoint or Path(trainer.ckpt_path).with_name(LAST_CHECKPOINT)
        advice = f"Use the last one: ckpt_path='{last}'" if last.exists() else "Use the last one of a fit with SWAG"
        return f"{found} The checkpoint {trainer.ckpt_path} is from before SWAG began. {advice}."


def _varying_weights(module: LightningModule) -> dict[str, Tensor]:
    """The trainable parameters, and those that ``eval()`` folds them into."""
    architecture = Architecture(module)
    live = architecture.live_weights()
    weights = architecture.evaluation_weights()
    parameters = {name: weight for name, weight in weights.items() if isinstance(weight, nn.Parameter)}
    return {name: weight for name, weight in parameters.items() if weight.requires_grad or weight is not live[name]}


def _groups(trainer: Trainer) -> list[dict[str, Any]]:
    return [group for optimizer in trainer.optimizers for group in optimizer.param_groups]


def _epoch_steps(trainer: Trainer) -> int | None:
    batches = trainer.num_training_batches
    return None if math.isinf(batches) else math.ceil(batches / trainer.accumulate_grad_batches)


def _steps_a_batch(trainer: Trainer) -> int:
    """``global_step`` counts each optimiser's steps, and the Trainer's estimate from epochs does not."""
    return len(trainer.optimizers) if trainer.max_steps < 0 else 1
