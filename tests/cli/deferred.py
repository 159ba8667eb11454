"""A user's classes whose annotations name what only type checkers import, or what does not exist at all."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import lightning.pytorch as L
import torch
import torch.nn.functional as F
from torch import nn

from humble_lightning import BaselineCNN
from tests.helpers import Data, mlp

if TYPE_CHECKING:
    from collections.abc import Sequence
    from pathlib import Path

    from lightning.pytorch import Trainer
    from not_installed import Palette
    from torch import Tensor


@dataclass
class Loss:
    smoothing: float = 0.0
    weight: Tensor | None = None


class Head(nn.Module):
    def __init__(self, scale: float = 1.0, offset: Tensor | None = None):
        super().__init__()
        self.scale = scale

    def forward(self, x: Tensor) -> Tensor:
        return self.scale * x


class Net(L.LightningModule):
    def __init__(
        self,
        lr: float,
        betas: Sequence[float] = (0.9, 0.99),
        palette: Palette | None = None,
        dtype: torch.no_such_type = None,
        head: nn.Module | None = None,
        loss: Loss | None = None,
    ):
        super().__init__()
        self.save_hyperparameters(ignore=["head", "loss"])
        self.net = nn.Sequential(mlp(), head or nn.Identity())
        self.loss = loss or Loss()

    def forward(self, x: Tensor) -> Tensor:
        return self.net(x)

    def training_step(self, batch: tuple[Tensor, Tensor], batch_idx: int) -> Tensor:
        return F.cross_entropy(self(batch[0]), batch[1], label_smoothing=self.loss.smoothing)

    def validation_step(self, batch: tuple[Tensor, Tensor], batch_idx: int) -> None:
        self.log("loss", F.cross_entropy(self(batch[0]), batch[1]))

    test_step = validation_step

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), self.hparams.lr, tuple(self.hparams.betas))


class Rows(Data):
    def __init__(self, test_rows: int = 101, cache: Path | None = None):
        super().__init__(test_rows)
        self.cache = cache


class Note(L.Callback):
    def __init__(self, path: Path):
        self.path = path

    def on_train_end(self, trainer: Trainer, pl_module: L.LightningModule) -> None:
        self.path.write_text("trained")


class CNN(BaselineCNN):
    def __init__(self, prior: Tensor | None = None, **kwargs):
        super().__init__(**kwargs)
