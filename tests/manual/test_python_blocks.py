"""Runs each page's Python in order, with what its reader is taken to have: a project, trained and tested."""

import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import lightning.pytorch as L
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

import humble_lightning
from humble_lightning import metrics
from tests.helpers import monitor, trainer
from tests.manual.blocks import PAGES, ROOT, blocks

pytestmark = pytest.mark.slow
TUTORIAL = ROOT / "docs/tutorial.md"


def readers_names():
    project = runpy.run_path(ROOT / "examples/project.py")
    module = project["Classifier"]()
    data = project["Handwriting"]()
    watch = monitor()
    run = trainer(watch)
    run.fit(module, datamodule=data)
    run.save_checkpoint("best.ckpt", weights_only=False)
    run.test(module, datamodule=data, verbose=False)
    watch.predictor.save("predictor.pt")
    images, labels = next(iter(data.test_dataloader())).values()
    logits = module.eval()(images).detach()
    unknown = DataLoader([{"image": image} for image in torch.rand(40, 1, 8, 8)], 20)
    names = {name: getattr(package, name) for package in (humble_lightning, metrics) for name in package.__all__}
    names |= {"L": L, "torch": torch, "nn": nn, "pytest": pytest}
    names |= dict.fromkeys(("Classifier", "MyModule"), project["Classifier"])
    names |= dict.fromkeys(("loader", "pool_loader", "other_loader"), unknown)
    names |= {"module": module, "network": module, "data": data, "monitor": watch, "predictor": watch.predictor}
    names |= {"training_loader": data.train_dataloader(), "held_out_loader": data.val_dataloader()}
    names |= {"test_loader": data.test_dataloader(), "images": images, "indices_so_far": [0, 1]}
    names |= {"logits": logits[:200], "labels": labels[:200], "test_logits": logits[200:], "test_labels": labels[200:]}
    return names | {"probs": logits.softmax(1), "target": labels}


@pytest.mark.parametrize(
    "page", [page for page in PAGES if page != TUTORIAL and blocks(page, "python")], ids=lambda page: page.stem
)
def test_a_pages_python_runs(page):
    names = readers_names()
    for block in blocks(page, "python"):
        exec(compile(block, page.name, "exec"), names)


def test_the_tutorial_runs_as_a_script_and_ends_with_a_promise_kept():
    shutil.copy(ROOT / "examples/project.py", ".")
    Path("script.py").write_text("\n".join(blocks(TUTORIAL, "python")))
    done = subprocess.run([sys.executable, "script.py"], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    results = humble_lightning.Results.load("lightning_logs/version_2")
    assert results["clean/risk"] < 0.05
    assert results["clean/deferral"] < 0.5
    assert "ensemble" in Path("comparison.html").read_text()
