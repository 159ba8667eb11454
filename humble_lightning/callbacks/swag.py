"""SWAG (Maddox et al., 2019): when to take snapshots, and the learning rate that spreads them."""

from collections.abc import Iterable, Mapping
from numbers import Integral
from typing import Any, Literal

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.utilities import rank_zero_info
from torch import Tensor
from torch.optim import Optimizer

from humble_lightning.callbacks.method import Context
from humble_lightning.callbacks.snapshots import SnapshotMethod
from humble_lightning.callbacks.swag_timing import Timing
from humble_lightning.errors import HumbleError, check_count, check_fraction, check_positive
from humble_lightning.methods.swag import SWAGMoments
from humble_lightning.methods.weight_samples import unpruned
from humble_lightning.trainer.optimising import is_endless, may_stop_early, param_groups

# A schedule that has decayed below this share of its peak would leave the snapshots all but equal.
LEAST_RATE = 0.1


class SWAG(SnapshotMethod):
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
        super().__init__(refresh_rows)
        self.samples = check_count("samples", samples, 2)
        self.rank = check_count("rank", rank, 0)
        if start is not None:
            start = check_count("start", start, 0) if isinstance(start, Integral) else check_fraction("start", start)
        self.start = start
        self.lr = lr if lr in ("auto", "keep") else check_positive("lr", lr)
        self.every = every if every is None else check_count("every", every)
        self.scale = check_positive("scale", scale)
        self.load_state(None)

    @property
    def snapshots(self) -> int:
        return self.moments.count

    def weight_samples(self, context: Context) -> tuple[Iterable[Mapping[str, Tensor]], int]:
        return (self.moments.sample(context.generator, self.scale) for _ in range(self.samples)), self.samples

    def save_state(self, trainer: Trainer, weights_only: bool) -> dict[str, Any]:
        return super().save_state(trainer, weights_only) | {
            "moments": self.moments.state_dict(),
            "phase": self._phase,
            "peaks": self._peaks,
            "stream_length": self._timing.stream_length,
        }

    def load_state(self, state: dict[str, Any] | None) -> None:
        super().load_state(state)
        self.moments = SWAGMoments(self.rank)
        if state is not None:
            self.moments.load_state_dict(state["moments"])
            self._trained = set(state.get("trained", self.moments.shapes))
        self._phase: dict[str, Any] | None = state["phase"] if state else None
        self._peaks: list[float] = state["peaks"] if state else []
        self._timing = Timing(self.start, self.every, state.get("stream_length") if state else None)
        self._snapshot_step = -1

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        super().setup(trainer, pl_module, stage)
        if stage != "fit" or trainer.fast_dev_run:  # type: ignore[attr-defined]
            return
        if self.start is None and may_stop_early(trainer):
            raise HumbleError("Training may stop early, so SWAG cannot find its last quarter. Set SWAG(start=epoch).")
        if is_endless(trainer) and not isinstance(self.start, int):
            raise HumbleError("Training has no known end, so SWAG cannot find its last part. Set SWAG(start=epoch).")

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        super().on_train_start(trainer, pl_module)
        if self._phase is None and not trainer.fast_dev_run:  # type: ignore[attr-defined]
            self._timing.check(trainer)

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        super().on_train_batch_start(trainer, pl_module, batch, batch_idx)
        self._stepped = False
        if self._phase is None:
            rates = [float(group["lr"]) for group in param_groups(trainer)]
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
        self.moments.add(self._snapshot(pl_module, self.moments.shapes))
        progress = {"swag/snapshots": float(self.moments.count), "swag/lr": float(param_groups(trainer)[0]["lr"])}
        for logger in trainer.loggers:
            logger.log_metrics(progress, trainer.global_step)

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
            for rate, group in zip(rates, param_groups(trainer), strict=True)
        ]

    def _hold(self, trainer: Trainer) -> None:
        for group, held in zip(param_groups(trainer), self._phase["held"] if self._phase else (), strict=False):
            group.update(held)
