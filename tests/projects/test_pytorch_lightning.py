"""A project that imports ``pytorch_lightning``, whose classes are not those of ``lightning.pytorch``."""

import pytest
import pytorch_lightning as pl
import torch
import torch.nn.functional as F
from torchmetrics.functional import accuracy

from humble_lightning import DeepEnsemble, MCDropout
from tests.helpers import blobs, loader, mlp, monitor
from tests.projects import checks

QUIET = {"accelerator": "cpu", "logger": False, "enable_progress_bar": False, "enable_model_summary": False}


class LitClassifier(pl.LightningModule):
    def __init__(self, learning_rate=0.03):
        super().__init__()
        self.save_hyperparameters()
        self.model = mlp()

    def forward(self, x):
        return F.log_softmax(self.model(x), dim=1)

    def training_step(self, batch, batch_idx):
        x, y = batch
        return F.nll_loss(self(x), y)

    def evaluate(self, batch, stage):
        x, y = batch
        logits = self(x)
        self.log(f"{stage}_loss", F.nll_loss(logits, y))
        self.log(f"{stage}_acc", accuracy(logits.argmax(dim=1), y, task="multiclass", num_classes=3))

    def validation_step(self, batch, batch_idx):
        self.evaluate(batch, "val")

    def test_step(self, batch, batch_idx):
        self.evaluate(batch, "test")

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=self.hparams.learning_rate)


class Blobs(pl.LightningDataModule):
    def train_dataloader(self):
        return loader(256, 1, shuffle=True)

    def val_dataloader(self):
        return loader(100, 2)

    def test_dataloader(self):
        return loader(101, 3)


def fit_then_test_the_checkpoint(methods):
    """The test has a new Trainer, a new module and new callbacks, which ``methods`` makes."""
    best = pl.callbacks.ModelCheckpoint(monitor="val_loss")
    callbacks = [*methods(), monitor(), best, pl.callbacks.EarlyStopping("val_loss")]
    pl.Trainer(max_epochs=4, callbacks=callbacks, **QUIET).fit(LitClassifier(), datamodule=Blobs())
    watch = monitor()
    trainer = pl.Trainer(callbacks=[*methods(), watch], **QUIET)
    return watch, trainer.test(LitClassifier(), datamodule=Blobs(), ckpt_path=best.best_model_path, verbose=False)[0]


def test_figures_are_the_steps():
    _, logged = fit_then_test_the_checkpoint(list)
    checks.assert_figures_are_the_steps(logged, "test_acc", "test_loss")


@pytest.mark.slow
def test_ensemble_with_dropout_is_gated_and_reloads():
    watch, logged = fit_then_test_the_checkpoint(lambda: [DeepEnsemble(2), MCDropout(8)])
    x, y = blobs(101, 3)
    checks.assert_sampled_ensemble_works(watch, logged, LitClassifier(), (x,), y)
