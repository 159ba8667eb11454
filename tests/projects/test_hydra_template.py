"""A project in the shape of the usual Lightning and Hydra template, made wholly from its config."""

import lightning as L
import pytest
import torch
from hydra.utils import instantiate
from omegaconf import OmegaConf
from torch import nn
from torchmetrics import MaxMetric, MeanMetric
from torchmetrics.classification import Accuracy

from tests.helpers import blobs, loader
from tests.projects import checks

CONFIG = """
data:
  _target_: tests.projects.test_hydra_template.BlobsDataModule
  rows: [256, 128, 192]
  batch_size: 64
model:
  _target_: tests.projects.test_hydra_template.LitModule
  optimizer: {_target_: torch.optim.Adam, _partial_: true, lr: 0.02}
  scheduler: {_target_: torch.optim.lr_scheduler.ReduceLROnPlateau, _partial_: true, patience: 10}
  net: {_target_: tests.projects.test_hydra_template.DenseNet, sizes: [8, 16, 3]}
  compile: false
trainer:
  _target_: lightning.pytorch.Trainer
  max_epochs: 5
  accelerator: cpu
  logger: false
  enable_progress_bar: false
  enable_model_summary: false
callbacks:
  checkpoint: {_target_: lightning.pytorch.callbacks.ModelCheckpoint, monitor: val/loss}
  monitor:
    _target_: humble_lightning.UncertaintyMonitor
    deferral: 0.25
    names: [ash, birch, cedar]
    report: false
    attacks:
      - {_target_: humble_lightning.PGD, epsilon: 0.1, steps: 3, bounds: [0, 1]}
"""
METHODS = """
callbacks:
  ensemble: {_target_: humble_lightning.DeepEnsemble, members: 2, reinit: all}
  dropout: {_target_: humble_lightning.MCDropout, samples: 8}
"""


class DenseNet(nn.Module):
    def __init__(self, sizes):
        super().__init__()
        inputs, hidden, classes = sizes
        self.model = nn.Sequential(
            nn.Linear(inputs, hidden), nn.BatchNorm1d(hidden), nn.ReLU(), nn.Dropout(0.2), nn.Linear(hidden, classes)
        )

    def forward(self, x):
        batch_size, _channels, _height, _width = x.size()
        return self.model(x.view(batch_size, -1))


class BlobsDataModule(L.LightningDataModule):
    def __init__(self, rows, batch_size):
        super().__init__()
        self.save_hyperparameters(logger=False)

    def split(self, number):
        return loader(self.hparams.rows[number], number, self.hparams.batch_size, not number, shape=(1, 2, 4))

    def train_dataloader(self):
        return self.split(0)

    def val_dataloader(self):
        return self.split(1)

    def test_dataloader(self):
        return self.split(2)


class LitModule(L.LightningModule):
    def __init__(self, net, optimizer, scheduler, compile):
        super().__init__()
        self.save_hyperparameters(logger=False)
        self.net = net
        self.criterion = nn.CrossEntropyLoss()
        self.train_acc = Accuracy(task="multiclass", num_classes=3)
        self.val_acc = Accuracy(task="multiclass", num_classes=3)
        self.test_acc = Accuracy(task="multiclass", num_classes=3)
        self.train_loss = MeanMetric()
        self.val_loss = MeanMetric()
        self.test_loss = MeanMetric()
        self.val_acc_best = MaxMetric()

    def forward(self, x):
        return self.net(x)

    def setup(self, stage):
        if self.hparams.compile and stage == "fit":
            self.net = torch.compile(self.net)

    def on_train_start(self):
        self.val_loss.reset()
        self.val_acc.reset()
        self.val_acc_best.reset()

    def model_step(self, batch):
        x, y = batch
        logits = self.forward(x)
        return self.criterion(logits, y), torch.argmax(logits, dim=1), y

    def training_step(self, batch, batch_idx):
        loss, preds, targets = self.model_step(batch)
        self.train_loss(loss)
        self.train_acc(preds, targets)
        self.log("train/loss", self.train_loss, on_step=False, on_epoch=True, prog_bar=True)
        self.log("train/acc", self.train_acc, on_step=False, on_epoch=True, prog_bar=True)
        return loss

    def validation_step(self, batch, batch_idx):
        loss, preds, targets = self.model_step(batch)
        self.val_loss(loss)
        self.val_acc(preds, targets)
        self.log("val/loss", self.val_loss, on_step=False, on_epoch=True, prog_bar=True)
        self.log("val/acc", self.val_acc, on_step=False, on_epoch=True, prog_bar=True)

    def on_validation_epoch_end(self):
        self.val_acc_best(self.val_acc.compute())
        self.log("val/acc_best", self.val_acc_best.compute(), sync_dist=True, prog_bar=True)

    def test_step(self, batch, batch_idx):
        loss, preds, targets = self.model_step(batch)
        self.test_loss(loss)
        self.test_acc(preds, targets)
        self.log("test/loss", self.test_loss, on_step=False, on_epoch=True, prog_bar=True)
        self.log("test/acc", self.test_acc, on_step=False, on_epoch=True, prog_bar=True)

    def configure_optimizers(self):
        optimizer = self.hparams.optimizer(params=self.trainer.model.parameters())
        scheduler = self.hparams.scheduler(optimizer=optimizer)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "monitor": "val/loss"}}


def train(config):
    """The template's script. Its checkpoints hold the network's object, so they are not weights only."""
    data = instantiate(config.data)
    model = instantiate(config.model)
    callbacks = {name: instantiate(entry) for name, entry in config.callbacks.items()}
    trainer = instantiate(config.trainer, callbacks=list(callbacks.values()))
    trainer.fit(model, datamodule=data)
    best = trainer.checkpoint_callback.best_model_path
    logged = trainer.test(model, datamodule=data, ckpt_path=best, weights_only=False, verbose=False)[0]
    return callbacks["monitor"], logged


def test_figures_are_the_steps():
    _, logged = train(OmegaConf.create(CONFIG))
    checks.assert_figures_are_the_steps(logged, "test/acc", "test/loss")
    assert logged["test_pgd/accuracy"] < logged["test/acc"] - 0.1


@pytest.mark.slow
def test_ensemble_with_dropout_is_gated_and_reloads():
    config = OmegaConf.merge(OmegaConf.create(CONFIG), OmegaConf.create(METHODS))
    monitor, logged = train(config)
    x, y = blobs(192, 2, shape=(1, 2, 4))
    checks.assert_sampled_ensemble_works(monitor, logged, instantiate(config.model), (x,), y)
