"""The steps, optimiser and self-description that this package's modules share."""

from typing import Any, Literal

import torch
from lightning.pytorch import LightningModule
from torch import Tensor

from humble_lightning.errors import HumbleError, check_choice, check_positive


class Learner(LightningModule):
    """Subclasses implement ``forward`` and ``loss``.

    Args:
        lr: The learning rate; its peak under ``one_cycle``.
        optimizer: AdamW, or SGD with Nesterov momentum.
        schedule: A constant rate, or a linear rise and fall.
        weight_decay: On weight matrices and kernels only.
    """

    def __init__(
        self,
        lr: float = 1e-3,
        optimizer: Literal["adam", "sgd"] = "adam",
        schedule: Literal["constant", "one_cycle"] = "constant",
        weight_decay: float = 0.0,
    ) -> None:
        super().__init__()
        self.lr, self.weight_decay = check_positive("lr", lr), check_positive("weight_decay", weight_decay, zero=True)
        self.optimizer = check_choice("optimizer", optimizer, ("adam", "sgd"))
        self.schedule = check_choice("schedule", schedule, ("constant", "one_cycle"))

    def loss(self, outputs: Tensor, target: Tensor) -> Tensor:
        raise NotImplementedError

    def training_loss(self, inputs: Tensor, target: Tensor) -> Tensor:
        return self.loss(self(inputs), target)

    def training_step(self, batch: tuple[Tensor, Tensor], batch_idx: int) -> Tensor:
        loss = self.training_loss(*batch)
        interval = self.trainer.log_every_n_steps  # type: ignore[attr-defined]
        if (self.global_step + 1) % interval == 0 or not batch_idx:  # logging is not free
            self.log("train/loss", loss, prog_bar=True)
        return loss

    def validation_step(self, batch: tuple[Tensor, Tensor], batch_idx: int) -> None:
        self.log(
            "val/loss", self.loss(self(batch[0]), batch[1]), prog_bar=True, sync_dist=True, batch_size=len(batch[0])
        )

    def test_step(self, batch: tuple[Tensor, Tensor], batch_idx: int) -> None:
        self.log("test/loss", self.loss(self(batch[0]), batch[1]), sync_dist=True, batch_size=len(batch[0]))

    def configure_optimizers(self) -> Any:
        decayed = {name: w for name, w in self.named_parameters() if w.ndim > 1 and not name.endswith("_log_std")}
        others = [weight for name, weight in self.named_parameters() if name not in decayed]
        groups: list[dict[str, Any]] = [
            {"params": list(decayed.values()), "weight_decay": self.weight_decay},
            {"params": others},
        ]
        # Lightning cannot clip the gradients of an optimiser that unscales them itself.
        fused = not (self.trainer.gradient_clip_val and "mixed" in str(self.trainer.precision))
        optimizer: torch.optim.Optimizer
        if self.optimizer == "adam":
            optimizer = torch.optim.AdamW(groups, self.lr, weight_decay=0, fused=fused)
        else:
            optimizer = torch.optim.SGD(groups, self.lr, momentum=0.9, nesterov=True, fused=fused)
        if self.schedule == "constant":
            return optimizer
        steps = self.trainer.estimated_stepping_batches
        if not 0 < steps < float("inf"):
            raise HumbleError("The one_cycle schedule needs a known end. Set max_epochs or max_steps.")
        scheduler = torch.optim.lr_scheduler.LambdaLR(
            optimizer, lambda step: max(0.0, min((step + 1) / (0.2 * steps + 1), (steps - step) / (0.8 * steps)))
        )
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}

    def reset_parameters(self) -> None:
        """As a new instance would be under the same seed."""
        for layer in self.modules():
            if layer is not self and hasattr(layer, "reset_parameters"):
                layer.reset_parameters()  # type: ignore[operator]

    def blueprint(self) -> dict[str, Any] | None:
        """What a file needs to rebuild this module. A user's subclass has none: its code must be supplied."""
        if not type(self).__module__.startswith("humble_lightning."):
            return None
        arguments = {name: value for name, value in self.hparams.items() if not name.startswith("_")}
        return {"name": type(self).__name__, "arguments": arguments}

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint["blueprint"] = self.blueprint()
