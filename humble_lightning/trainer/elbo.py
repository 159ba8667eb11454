"""Adds the KL term of variational layers to a training loss."""

from lightning.pytorch import LightningModule, Trainer
from torch import Tensor

from humble_lightning.errors import HumbleError
from humble_lightning.methods.variational import kl_divergence
from humble_lightning.trainer import internals
from humble_lightning.trainer.loaders import each_loader, row_total


def with_kl(module: LightningModule, loss: Tensor, weight: float, rows: int) -> Tensor:
    """The negative evidence lower bound for each row: ``loss + weight * KL / rows``. Its two parts are logged apart."""
    kl = kl_divergence(module) / rows
    module.log_dict({"variational/data_loss": loss.detach(), "variational/kl_per_row": kl.detach()}, batch_size=1)
    return loss + weight * kl


def training_rows(trainer: Trainer, use: str = "The KL term is divided by") -> int:
    """The number of rows that the fit trains on, over all ranks. ``use`` begins the refusal where that is unknown."""
    first, *others = each_loader(internals.fit_loaders(trainer, "train"))
    if others:
        raise HumbleError(
            f"{use} the number of training rows, and with {1 + len(others)} loaders only you know "
            "which of them the loss is a mean over. Set rows=."
        )
    rows = row_total(first)
    if rows is None:
        raise HumbleError(f"{use} the number of training rows, which the loader hides. Set rows=.")
    return rows
