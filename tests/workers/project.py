"""A user's script, with no ``__main__`` guard. The first argument picks what it does."""

import os
import signal
import sys
import time
from pathlib import Path

import torch
from lightning.pytorch import Callback, seed_everything
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from torch.utils.data import DataLoader, IterableDataset

from humble_lightning import PGD, SWAG, AdaptivePGD, DeepEnsemble, Laplace, PredictionWriter, Variational
from tests.helpers import Data, Manual, OneCycle, Project, blobs, loader, mlp, monitor, trained, trainer

job, devices, nodes = sys.argv[1], int(sys.argv[2]), int(sys.argv[3])
torch.set_num_threads(1)
placed = {"devices": devices, "num_nodes": nodes, "strategy": "ddp" if devices * nodes > 1 else "auto"}
found = {}


class Slow(Callback):
    def on_train_batch_start(self, trainer, *_):
        time.sleep(0.02)


class Dies(Callback):
    def __init__(self, how):
        self.how = how

    def on_train_batch_start(self, trainer, *_):
        if trainer.current_epoch == 2:
            if self.how == "killed":
                os.kill(os.getpid(), signal.SIGKILL)
            raise LookupError("the member's own fault")


class Stream(IterableDataset):
    def __iter__(self):
        return zip(*blobs(11, 3), strict=True)


class Seeing(OneCycle):
    def on_train_batch_start(self, batch, batch_idx):
        self.rows = getattr(self, "rows", 0) + len(batch[0])

    def on_save_checkpoint(self, checkpoint):
        checkpoint["rows"] = self.rows


def fit(*callbacks, kind=OneCycle, ckpt_path=None, shared=()):
    seed_everything(0)
    ensemble, module = DeepEnsemble(3, callbacks=list(shared)), kind()
    run = trainer(ensemble, SWAG(3, start=1), *callbacks, **placed)
    run.fit(module, datamodule=Data(batch_size=8), ckpt_path=ckpt_path)
    return run, [module.state_dict(), *(state["state_dict"] for state in ensemble.states.values())], ensemble


if job == "forever":
    trainer(DeepEnsemble(3), Slow(), ModelCheckpoint("saved"), max_epochs=10_000, **placed).fit(
        Project(), datamodule=Data()
    )
elif job in ("raises", "killed"):
    fit(ModelCheckpoint("saved"), shared=[Dies(job)])
elif job == "resume":
    run, found["members"], _ = fit(ckpt_path=max(Path("saved").glob("*.ckpt")))
elif job == "whole":
    run, found["members"], ensemble = fit(ModelCheckpoint("saved", save_top_k=-1), kind=Seeing)
    found["seeds"], found["steps"] = (
        ensemble.seeds,
        [run.global_step, *(s["global_step"] for s in ensemble.states.values())],
    )
    found["rows"] = [state["rows"] for state in ensemble.states.values()]
    _, found["resumed"], _ = fit(ckpt_path=next(Path("saved").glob("epoch=1*")))
    manual, _, ensemble = fit(kind=Manual)
    found["manual_steps"] = [manual.global_step, *(state["global_step"] for state in ensemble.states.values())]
    run = trainer(Variational(), max_steps=1, **placed)
    seed_everything(0)
    run.fit(Project(), datamodule=Data())
    found["kl"] = float(run.callback_metrics["variational/kl_per_row"])
elif job == "curves":
    seed_everything(0)
    ensemble = DeepEnsemble(3)
    run = trainer(ensemble, monitor(), logger=CSVLogger("logs", version=devices * nodes), max_epochs=1, **placed)
    run.fit(module := Project(), loader(32, 1), loader(11, 2, batch_size=4))
    found["members"] = [module.state_dict(), *(state["state_dict"] for state in ensemble.states.values())]
elif job == "evaluate":
    watch = monitor(attacks=[PGD(0.2, 3, restarts=2), AdaptivePGD(0.2, 3, rows=7)], temperature=True)
    for rows in (11, 1):
        run = trainer(SWAG(3), watch, **placed)
        found[rows] = run.test(Project(mlp(norm=True)), datamodule=Data(rows), ckpt_path="swag.ckpt", verbose=False)[0]
    run = trainer(Laplace(4), watch, PredictionWriter("rows.csv"), **placed)
    found["rows"] = run.predict(Project(trained()), datamodule=Data(11, batch_size=4))
    watch = monitor(attacks=[PGD(0.2, 3)], calibration=loader(50, 2))
    found["stream"] = trainer(watch, **placed).test(Project(trained()), DataLoader(Stream(), 4), verbose=False)[0]
    found["stream_rows"] = watch.results[0].conditions["clean"]["rows"]
    run = trainer(monitor(), **placed)
    run.fit(Project(trained(), lr=0.0), loader(32, 1), loader(11, 2, batch_size=4))
    found["validation"] = {key: float(value) for key, value in run.callback_metrics.items() if "clean" in key}

if run.is_global_zero:
    torch.save(found, f"{job}-{devices * nodes}.pt")
