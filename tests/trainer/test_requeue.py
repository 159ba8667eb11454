"""SLURM's requeue, with the real signal and a stand-in for ``scontrol``."""

import os
import random
import signal
import threading
import time
from pathlib import Path

import pytest
import torch
from lightning.pytorch import Callback, seed_everything

from humble_lightning import SWAG, DeepEnsemble
from humble_lightning.trainer import requeue
from tests.helpers import Data, Resettable, monitor, same_weights, trainer


@pytest.fixture(autouse=True)
def slurm(monkeypatch):
    Path("scontrol").write_text('#!/bin/sh\necho "$@" >> requeued\n')
    Path("scontrol").chmod(0o755)
    monkeypatch.setenv("PATH", f"{Path.cwd()}:{os.environ['PATH']}")
    settings = {
        "NTASKS": 1,
        "NTASKS_PER_NODE": 1,
        "JOB_NAME": "job",
        "JOB_ID": 7,
        "PROCID": 0,
        "LOCALID": 0,
        "NODEID": 0,
    }
    for name, value in settings.items():
        monkeypatch.setenv(f"SLURM_{name}", str(value))


class Lagging(Callback):
    """So that the parent spends most of its time in requests to the member."""

    def on_train_batch_start(self, *_):
        time.sleep(0.04)


class Slurm(Callback):
    """Signals some seconds into the fit, and ends the job once it has been requeued."""

    def __init__(self, seconds, ends=True):
        self.seconds = seconds
        self.ends = ends

    def on_train_start(self, *_):
        threading.Timer(self.seconds, os.kill, (os.getpid(), signal.SIGUSR1)).start()

    def on_train_batch_start(self, *_):
        time.sleep(0.01)
        if self.ends and Path("requeued").exists():
            raise InterruptedError


def fit(root, *callbacks):
    seed_everything(0)
    module = Resettable()
    ensemble = DeepEnsemble(2, callbacks=[Lagging()])
    run = trainer(ensemble, SWAG(2, start=0.5), *callbacks, max_epochs=6, default_root_dir=root)
    run.fit(module, datamodule=Data())
    return module, ensemble.states[1]["state_dict"], run


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Slurm will run")
def test_an_ensemble_that_is_requeued_at_any_moment_ends_as_the_unbroken_one():
    module, member, _ = fit("unbroken")
    for seed in range(5):
        with pytest.raises(InterruptedError):
            fit(f"job{seed}", Slurm(random.Random(seed).uniform(0, 0.7)))
        assert Path("requeued").read_text() == "requeue 7\n"
        Path("requeued").unlink()
        resumed, resumed_member, run = fit(f"job{seed}")
        assert "hpc_ckpt" in run.ckpt_path
        assert same_weights(resumed, module)
        assert same_weights(resumed_member, member)


def test_a_long_epoch_is_not_waited_for(monkeypatch):
    monkeypatch.setattr(requeue, "PATIENCE", 0.02)
    with pytest.raises(InterruptedError):
        trainer(monitor(), Slurm(0.01), default_root_dir="job").fit(Resettable(), datamodule=Data(batch_size=1))
    assert 0 < torch.load("job/hpc_ckpt_1.ckpt")["global_step"] < 128


def test_the_last_weights_are_tested_after_a_requeue():
    module = Resettable()
    run = trainer(monitor(), Slurm(0, ends=False), default_root_dir="job")
    run.fit(module, datamodule=Data())
    last = {name: weight.clone() for name, weight in module.state_dict().items()}
    assert not same_weights(torch.load("job/hpc_ckpt_1.ckpt")["state_dict"], last)
    run.test(module, datamodule=Data(), verbose=False)
    assert same_weights(module, last)
