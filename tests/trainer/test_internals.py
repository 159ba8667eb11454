"""One test for each undocumented use of Lightning that no other test would pin by name."""

import signal
from contextlib import ExitStack
from pathlib import Path

import pytest
import torch
from lightning.pytorch import Callback
from lightning.pytorch.utilities.exceptions import SIGTERMException
from torch.utils.data import DataLoader, DistributedSampler, Subset, TensorDataset

from humble_lightning.trainer import internals
from humble_lightning.trainer.callback import AtomicCheckpointIO
from humble_lightning.trainer.loaders import random_batches, row_total, whole
from tests.helpers import Data, Project, blobs, loader, monitor, trainer


def test_we_and_lightning_get_the_same_fit_loaders():
    class Peeks(Callback):
        def on_fit_start(self, trainer, module):
            self.loader = internals.fit_loaders(trainer, "train")

    run = trainer(monitor(), peeks := Peeks(), max_epochs=1)
    run.fit(Project(), datamodule=Data())
    assert run.train_dataloader is peeks.loader


def test_another_trainer_takes_the_same_settings():
    run = trainer(max_steps=3, gradient_clip_val=2, precision="64-true", val_check_interval=2)
    assert internals.trainer_settings(trainer(**internals.trainer_settings(run))) == internals.trainer_settings(run)


def test_sigterm_still_stops_training():
    class Terminates(Callback):
        def setup(self, trainer, *_, **__):
            internals.hear_sigterm_alone(ExitStack(), trainer)

        def on_train_batch_end(self, trainer, *_):
            signal.raise_signal(signal.SIGTERM)

    previous = signal.getsignal(signal.SIGTERM)
    with pytest.raises(SIGTERMException):
        trainer(Terminates()).fit(Project(), loader(64))
    signal.signal(signal.SIGTERM, previous)


def test_predictions_are_named_through_subsets():
    files = TensorDataset(*blobs(6))
    files.samples = [(f"{number}.png", 0) for number in range(6)]
    rows = trainer(monitor(calibration=loader(20))).predict(
        Project(), DataLoader(Subset(files, [4, 1, 3]), batch_size=2)
    )
    assert [row["name"] for row in rows] == ["4.png", "1.png", "3.png"]


def test_a_checkpoint_is_whole_or_absent():
    with pytest.raises(Exception, match="pickle|local"):
        AtomicCheckpointIO().save_checkpoint({"state": torch.ones(9), "fault": lambda: None}, "a.ckpt")
    assert not list(Path().iterdir())


def test_a_users_distributed_sampler_is_seen_through():
    rows = torch.arange(100)
    sharded = DataLoader(rows, batch_size=8, sampler=DistributedSampler(rows, 4, 1, shuffle=False))
    assert torch.equal(torch.cat(list(whole(sharded))), rows)
    assert row_total(sharded) == 100
    assert len(sharded.sampler) == 25
    assert torch.cat(list(random_batches(DataLoader(rows, batch_size=8), 20))).max() > 50
