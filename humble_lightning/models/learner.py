"""The steps, optimiser and self-description that this package's modules share."""

import math
from typing import Any, Literal

import torch
from lightning.pytorch import LightningModule
from torch import Tensor

from humble_lightning.core.labels import class_indices
from humble_lightning.errors import HumbleError, check_choice, check_fraction, check_positive
from humble_lightning.models.muon import Muon
from humble_lightning.models.pretrained import Pretrained


class Learner(LightningModule):
    """A module that trains on batches of ``(inputs, target)``. Subclasses implement ``forward`` and ``loss``.

    Args:
        lr: The learning rate; its peak under ``one_cycle``.
        optimizer: AdamW; SGD with Nesterov momentum; or Muon for the convolutions' kernels, with Adam for the rest.
        schedule: A constant rate, or a linear rise and fall.
        weight_decay: On weight matrices and kernels only; under ``muon``, on kernels only.
        warm_up: The share of the steps over which ``one_cycle`` rises.
    """

    def __init__(
        self,
        lr: float = 1e-3,
        optimizer: Literal["adam", "sgd", "muon"] = "adam",
        schedule: Literal["constant", "one_cycle"] = "constant",
        weight_decay: float = 0.0,
        warm_up: float = 0.2,
    ) -> None:
        super().__init__()
        self.lr = check_positive("lr", lr)
        self.weight_decay = check_positive("weight_decay", weight_decay, zero=True)
        self.optimizer = check_choice("optimizer", optimizer, ("adam", "sgd", "muon"))
        self.schedule = check_choice("schedule", schedule, ("constant", "one_cycle"))
        self.warm_up = check_fraction("warm_up", warm_up)

    def loss(self, outputs: Tensor, target: Tensor) -> Tensor:
        """Returns a batch's mean loss, from what ``forward`` gave."""
        raise NotImplementedError

    def labels(self, target: Tensor, outputs: Tensor) -> Tensor:
        """Returns one class index for each row of ``outputs``, and refuses a target that gives none."""
        # The check makes the host wait for the device, and the first epoch has seen the labels.
        seen = self.training and self.current_epoch > 0 and not target.is_cpu
        if seen and target.dtype == torch.long and target.ndim == 1:
            return target
        return class_indices(target, outputs)

    def training_loss(self, inputs: Tensor, target: Tensor) -> Tensor:
        """Returns what training minimises, which is ``loss`` unless a subclass says otherwise."""
        return self.loss(self(inputs), target)

    def training_step(self, batch: tuple[Tensor, Tensor], batch_idx: int) -> Tensor:
        """Returns ``training_loss``, and logs it as ``train/loss``."""
        loss = self.training_loss(*batch[:2])
        interval = self.trainer.log_every_n_steps  # type: ignore[attr-defined]
        is_written = (self.global_step + 1) % interval == 0
        if is_written or batch_idx == 0:  # logging is not free
            self.log("train/loss", loss, prog_bar=True)
        return loss

    def validation_step(self, batch: tuple[Tensor, Tensor], batch_idx: int) -> None:
        """Logs ``val/loss``."""
        inputs, target = batch[:2]
        loss = self.loss(self(inputs), target)
        self.log("val/loss", loss, prog_bar=True, sync_dist=True, batch_size=len(inputs))

    def test_step(self, batch: tuple[Tensor, Tensor], batch_idx: int) -> None:
        """Logs ``test/loss``."""
        inputs, target = batch[:2]
        loss = self.loss(self(inputs), target)
        self.log("test/loss", loss, sync_dist=True, batch_size=len(inputs))

    def configure_optimizers(self) -> Any:
        """Returns the optimiser, under ``one_cycle`` with a scheduler that moves at every step."""
        optimizer = self._make_optimizer()
        if self.schedule == "constant":
            return optimizer
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": self._one_cycle(optimizer), "interval": "step"}}

    def reset_parameters(self) -> None:
        """Draws the weights again, as a new instance would under the same seed. A pretrained backbone stays."""
        kept = {layer for part in self.modules() if isinstance(part, Pretrained) for layer in part.modules()}
        for layer in self.modules():
            if layer is not self and layer not in kept and hasattr(layer, "reset_parameters"):
                layer.reset_parameters()  # type: ignore[operator]

    def blueprint(self) -> dict[str, Any] | None:
        """Returns the name and arguments by which a file rebuilds this module.

        A user's subclass returns ``None``: its code must be supplied.
        """
        if not type(self).__module__.startswith("humble_lightning."):
            return None
        arguments = {name: value for name, value in self.hparams.items() if not name.startswith("_")}
        return {"name": type(self).__name__, "arguments": arguments}

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        """Adds the ``blueprint``."""
        checkpoint["blueprint"] = self.blueprint()

    def _make_optimizer(self) -> torch.optim.Optimizer:
        least_axes = 3 if self.optimizer == "muon" else 2
        decayed = []
        others = []
        for name, weight in self.named_parameters():
            if weight.ndim >= least_axes and not name.endswith("_log_std"):
                decayed.append(weight)
            else:
                others.append(weight)
        if self.optimizer == "muon":
            return Muon(decayed, others, self.lr, self.weight_decay)
        groups: list[dict[str, Any]] = [{"params": decayed, "weight_decay": self.weight_decay}, {"params": others}]
        # Lightning cannot clip the gradients of an optimiser that unscales them itself.
        fused = not (self.trainer.gradient_clip_val and "mixed" in str(self.trainer.precision))
        if self.optimizer == "adam":
            return torch.optim.AdamW(groups, self.lr, weight_decay=0, fused=fused)
        # If the first step overflows in float16, the fused SGD skips it and leaves its momentum uninitialised.
        fused = fused and self.trainer.precision != "16-mixed"
        return torch.optim.SGD(groups, self.lr, momentum=0.9, nesterov=True, fused=fused)

    def _one_cycle(self, optimizer: torch.optim.Optimizer) -> torch.optim.lr_scheduler.LRScheduler:
        steps = self.trainer.estimated_stepping_batches
        if not 0 < steps < math.inf:
            raise HumbleError("The one_cycle schedule needs a known end. Set max_epochs or max_steps.")

        def factor(step: int) -> float:
            rising = (step + 1) / (self.warm_up * steps + 1)
            falling = (steps - step) / ((1 - self.warm_up) * steps)
            return max(0.0, min(rising, falling))

        return torch.optim.lr_scheduler.LambdaLR(optimizer, factor)
