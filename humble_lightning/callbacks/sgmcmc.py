"""Cyclical SGHMC and SGLD: when the sampler takes the optimiser's place, and when it keeps a sample."""

import functools
import math
from collections.abc import Callable, Iterable, Mapping
from types import MethodType
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from torch import Tensor
from torch.optim import SGD, Optimizer

from humble_lightning.callbacks.method import Context
from humble_lightning.callbacks.snapshots import SnapshotMethod
from humble_lightning.core.isolation import patch
from humble_lightning.core.randomness import own_randomness
from humble_lightning.errors import HumbleError, check_count, check_fraction, check_positive
from humble_lightning.methods.sgmcmc import Cycles, langevin_step
from humble_lightning.methods.weight_samples import unpruned
from humble_lightning.trainer.elbo import training_rows
from humble_lightning.trainer.optimising import is_endless, may_stop_early
from humble_lightning.trainer.sources import Sources
from humble_lightning.trainer.witnessing import Probe

#: For an optimiser other than SGD, whose own rate is in other units.
DEFAULT_LR = 0.03


class SGMCMC(SnapshotMethod):
    """Samples the weights' posterior with noisy gradient steps, which take your optimiser's place after a warm-up.

    The likelihood is the step's mean loss times the training rows, and the prior a zero-mean Gaussian on each weight.

    Args:
        samples: The number of weight samples.
        cycles: How often the step size falls from ``lr`` to 0. Each cycle may find another mode.
        lr: The largest step size, in SGD's units. By default that of your SGD, or else 0.03.
        momentum: 0 gives SGLD.
        temperature: The factor on the posterior's variance. Networks with augmentation often do better well below 1.
        prior_precision: One over the prior's variance. It takes the place of weight decay.
        start: The share of training that your own optimiser does first.
        exploration: The share of each cycle that has no noise and gives no sample.
        rows: The number of training rows, where the loader cannot tell.
        refresh_rows: The training rows from which each sample gets its own BatchNorm statistics.
    """

    def __init__(
        self,
        samples: int = 12,
        cycles: int = 3,
        lr: float | None = None,
        momentum: float = 0.9,
        temperature: float = 1.0,
        prior_precision: float = 1.0,
        start: float = 0.25,
        exploration: float = 0.5,
        rows: int | None = None,
        refresh_rows: int = 2000,
    ) -> None:
        super().__init__(refresh_rows)
        self.samples = check_count("samples", samples, 2)
        self.cycles = check_count("cycles", cycles)
        self.lr = None if lr is None else check_positive("lr", lr)
        self.momentum = momentum and check_fraction("momentum", momentum)
        self.temperature = check_positive("temperature", temperature, zero=True)
        self.prior_precision = check_positive("prior_precision", prior_precision, zero=True)
        self.start = start and check_fraction("start", start)
        self.exploration = exploration and check_fraction("exploration", exploration)
        self.rows = None if rows is None else check_count("rows", rows)
        self._schedule = Cycles(self.cycles, self.samples, self.exploration)
        self.load_state(None)

    @property
    def snapshots(self) -> int:
        return len(self.kept)

    def weight_samples(self, context: Context) -> tuple[Iterable[Mapping[str, Tensor]], int]:
        return self.kept, len(self.kept)

    def save_state(self, trainer: Trainer, weights_only: bool) -> dict[str, Any]:
        velocities = {} if weights_only else {name: each.cpu().clone() for name, each in self._velocities.items()}
        own = {"kept": list(self.kept), "velocities": velocities, "seed": self._seed}
        return super().save_state(trainer, weights_only) | own

    def load_state(self, state: dict[str, Any] | None) -> None:
        super().load_state(state)
        #: The samples, each as weights by name.
        self.kept: list[dict[str, Tensor]] = list(state["kept"]) if state else []
        self._velocities: dict[str, Tensor] = dict(state["velocities"]) if state else {}
        self._seed: int | None = state["seed"] if state else None

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        super().setup(trainer, pl_module, stage)
        if stage == "fit" and (may_stop_early(trainer) or is_endless(trainer)):
            raise HumbleError("SGMCMC spreads its cycles over a known length. Set max_epochs, and no other stop.")

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        super().on_train_start(trainer, pl_module)
        if math.isinf(trainer.num_training_batches) and trainer.max_steps < 0:
            raise HumbleError("The training loader has no length, so SGMCMC needs the Trainer's max_steps.")
        sampling_steps = trainer.estimated_stepping_batches * (1 - self.start) * (1 - self.exploration)
        if sampling_steps < self.samples and not trainer.fast_dev_run:  # type: ignore[attr-defined]
            raise HumbleError(f"SGMCMC has {sampling_steps:.0f} steps for {self.samples} samples. Train for longer.")
        self._rows = self.rows or training_rows(trainer, "The likelihood counts")
        if self._seed is None:
            self._seed = trainer.strategy.broadcast(torch.initial_seed())
        for optimizer in trainer.optimizers:
            patch(self.undo, optimizer, "step", self._in_place_of(optimizer, trainer))
            # A fused optimiser would unscale float16 gradients itself. This leaves that to Lightning.
            patch(self.undo, optimizer, "_step_supports_amp_scaling", False)

    def check_before_training(self, probe: Probe) -> None:
        """Each item of a loader may hold many rows, as a graph does its nodes."""
        if self.rows is None and not probe.architecture.traits.cuttable:
            self._rows = Sources(probe.architecture.module.trainer, probe.architecture).training_rows()  # type: ignore[arg-type]

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        super().on_train_batch_start(trainer, pl_module, batch, batch_idx)
        self._progress = self._progress_at(trainer, batch_idx)

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        progress = self._progress_at(trainer, batch_idx + 1)
        if progress <= 0 or len(self.kept) >= self._schedule.samples_due(progress):
            return
        weights = self._snapshot(pl_module, self.kept[-1] if self.kept else ())
        sample = {name: weight.detach().cpu().clone() for name, weight in weights.items()}
        if not all(weight.isfinite().all() for weight in sample.values()):
            raise HumbleError(f"SGMCMC diverged. Set its lr below {self._peak_rate(trainer.optimizers[0]):g}.")
        # A weight that was unfrozen since had its present value, or nearly, in the earlier samples.
        self.kept = [*(sample | earlier for earlier in self.kept), sample]
        for logger in trainer.loggers:
            logger.log_metrics({"sgmcmc/samples": float(len(self.kept))}, trainer.global_step)

    def _progress_at(self, trainer: Trainer, batches: int) -> float:
        """From 0 at the start of sampling to 1 at the end of training, by whichever limit comes first."""
        done = trainer.global_step / trainer.max_steps if trainer.max_steps > 0 else 0.0
        if (epochs := trainer.max_epochs or 0) > 0:
            done = max(done, (trainer.current_epoch + batches / trainer.num_training_batches) / epochs)
        return (done - self.start) / (1 - self.start)

    def _peak_rate(self, optimizer: Optimizer) -> float:
        if self.lr or not isinstance(optimizer, SGD):
            return self.lr or DEFAULT_LR
        return max(float(each.get("max_lr", each.get("initial_lr", each["lr"]))) for each in optimizer.param_groups)

    def _in_place_of(self, optimizer: Optimizer, trainer: Trainer) -> MethodType:
        """A bound method, as a scheduler that is made later expects."""
        own_step = optimizer.step

        @functools.wraps(own_step)
        def step(optimizer: Optimizer, *args: Any, **kwargs: Any) -> Any:
            return self._step(trainer, optimizer, own_step, *args, **kwargs)

        return MethodType(step, optimizer)

    def _step(
        self, trainer: Trainer, optimizer: Optimizer, own_step: Callable[..., Any], closure: Any = None, **options: Any
    ) -> Any:
        if self._progress < 0:
            return own_step(closure=closure, **options)
        optimizer._opt_called = True  # type: ignore[attr-defined]  # or a scheduler would warn
        with torch.enable_grad():
            loss = closure and closure()
        module = trainer.lightning_module
        own = {id(weight) for group in optimizer.param_groups for weight in group["params"] if weight.grad is not None}
        weights = {unpruned(name): weight for name, weight in module.named_parameters() if id(weight) in own}
        self._trained |= weights.keys()
        for name, weight in weights.items():
            velocity = self._velocities.get(name)
            self._velocities[name] = torch.zeros_like(weight) if velocity is None else velocity.to(weight)
        if weights:
            assert self._seed is not None
            # All ranks draw the same noise, and a resumed run that of an unbroken one.
            with own_randomness(module.device, hash((self._seed, trainer.global_step)) % 2**32):
                langevin_step(
                    list(weights.values()),
                    [self._velocities[name] for name in weights],
                    lr=self._peak_rate(optimizer) * self._schedule.step_factor(self._progress),
                    momentum=self.momentum,
                    temperature=self.temperature * self._schedule.is_noisy(self._progress),
                    rows=self._rows,
                    prior_precision=self.prior_precision,
                )
        return loss
