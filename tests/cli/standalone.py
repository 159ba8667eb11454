"""A user's classes that import ``pytorch_lightning``."""

import pytorch_lightning as pl
import torch
import torch.nn.functional as F

from tests.helpers import loader, mlp


class Net(pl.LightningModule):
    def __init__(self, lr: float = 0.02):
        super().__init__()
        self.net = mlp()
        self.lr = lr

    def forward(self, x):
        return self.net(x)

    def training_step(self, batch, batch_idx):
        return F.cross_entropy(self(batch[0]), batch[1])

    def validation_step(self, batch, batch_idx):
        self.log("loss", F.cross_entropy(self(batch[0]), batch[1]))

    test_step = validation_step

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), self.lr)


class Rows(pl.LightningDataModule):
    def __init__(self):
        super().__init__()

    def train_dataloader(self):
        return loader(128, 1, shuffle=True)

    def val_dataloader(self):
        return loader(100, 2)

    def test_dataloader(self):
        return loader(40, 3)

    predict_dataloader = test_dataloader


class Tag(pl.Callback):
    def __init__(self, text):
        self.text = text
