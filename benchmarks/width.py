"""Times each interface on inputs that nothing was tuned to, beside the least that the job could cost."""

import argparse
import functools
import subprocess
import sys
import tempfile
from pathlib import Path

import lightning.pytorch as L
import numpy as np
import torch
from common import QUIET, Users, hush, loader, plain, predictor_of
from PIL import Image
from timing import race, show
from torch import nn
from torchvision.models import resnet18

from humble_lightning import (
    PGD,
    AdaptivePGD,
    BaselineCNN,
    DeepEnsemble,
    Digits,
    Laplace,
    MCDropout,
    UncertaintyMonitor,
    metrics,
)
from humble_lightning.cli import main as humble
from humble_lightning.core.network import Network
from humble_lightning.data.unlabelled import unlabelled
from humble_lightning.methods.weight_samples import batch_norm_statistics, learning_batch_norms
from humble_lightning.report.dashboard import publish


def rows(count, shape, classes, batch):
    return list(zip(torch.rand(count, *shape).split(batch), torch.randint(classes, (count,)).split(batch), strict=True))


def passes(function, batches):
    @torch.no_grad()
    def run():
        for x, _ in batches:
            function(x)

    return run


def prediction(title, net, batches, methods, rounds=3):
    contestants = {"a plain pass": passes(net.eval(), batches)}
    for name, method in methods.items():
        contestants[name] = passes(predictor_of(Users(net), batches[:1], *method, training=batches[:1]), batches)
    show(title, race(contestants, rounds))


def resnet():
    net = resnet18()
    net.fc = nn.Sequential(nn.Dropout(0.2), net.fc)
    batches, norms = rows(32, (3, 224, 224), 1000, 32), learning_batch_norms(net)
    methods = {"the Predictor": [], "MC dropout, 50": [MCDropout()], "Laplace, 100": [Laplace(prior_precision=1.0)]}
    prediction("ResNet-18, 1,000 classes, 32 photos of 224 pixels", net, batches, methods)
    network = Network.of(net)
    refresh = {
        "a plain pass": passes(net, batches),
        "one draw's refresh": lambda: batch_norm_statistics(network, {}, norms, [(batches[0][0], 32)]),
    }
    show("BatchNorm refresh on the same", race(refresh, 2))


def transformer():
    class Encoder(nn.Module):
        def __init__(self):
            super().__init__()
            self.body = nn.TransformerEncoder(nn.TransformerEncoderLayer(128, 4, 512, batch_first=True), 2)
            self.head = nn.Linear(128, 10)

        def forward(self, x):
            return self.head(self.body(x).mean(1))

    methods = {"MC dropout, 50, in every layer": [MCDropout()], "Laplace, 100": [Laplace(prior_precision=1.0)]}
    prediction("A 2-layer transformer, 64 rows of 64 tokens", Encoder(), rows(64, (64, 128), 10, 64), methods)


def single():
    methods = {"the Predictor": [], "MC dropout, 50": [MCDropout()], "Laplace, 100": [Laplace(prior_precision=1.0)]}
    prediction("The published CNN, 300 calls at batch size 1", plain(), rows(300, (3, 32, 32), 10, 1), methods)


def attacks():
    ((x, _),) = batches = rows(100, (3, 32, 32), 10, 100)
    predictor = predictor_of(Users(plain()), batches, MCDropout())
    y = predictor(x).label
    contestants = {kind.__name__: lambda kind=kind: kind(1e-5, 5)(predictor, x, y) for kind in (PGD, AdaptivePGD)}
    show("Attacks that win no row, which is their worst case: MC dropout, 100 images, 5 steps", race(contestants, 2))


def many_rows():
    def test(count, classes=10):
        net, data = (
            nn.Sequential(nn.Linear(16, 64), nn.Dropout(), nn.Linear(64, classes)),
            rows(count, (16,), classes, 1000),
        )

        def run():
            monitor = UncertaintyMonitor(calibration=loader(rows(1000, (16,), classes, 1000)), report=False)
            L.Trainer(callbacks=[MCDropout(), monitor], default_root_dir=folder, **QUIET).test(
                Users(net), loader(data), verbose=False
            )
            return monitor.results[0]

        return run

    contestants = {
        "100,000 rows": test(100_000),
        "1,000,000 rows": test(1_000_000),
        "10,000 rows of 1,000 classes": test(10_000, 1000),
    }
    show("trainer.test with 50 draws, every metric and interval", outcomes := race(contestants, 1))
    show(
        "Figures and report",
        race({name: lambda o=o: publish([], o.answer, "test", 0) for name, o in outcomes.items()}, 1),
    )


def ece():
    from torchmetrics.classification import MulticlassCalibrationError

    def feed(make, batches):
        metric = make()
        for batch in batches:
            metric.update(*batch)
        return metric.compute()

    for count, batch in ((1_000_000, 1_000_000), (1_000_000, 10_000), (20_000, 32)):
        batches = [(x.softmax(1), y) for x, y in rows(count, (10,), 10, batch)]
        contestants = {
            "ours": lambda batches=batches: feed(metrics.ExpectedCalibrationError, batches),
            "torchmetrics": lambda batches=batches: feed(lambda: MulticlassCalibrationError(10), batches),
        }
        show(f"ECE of {count:,} rows in batches of {batch:,}", race(contestants, 9))


def compiled():
    batches = rows(640, (3, 32, 32), 10, 64)

    def train(network):
        for images, labels in batches:
            nn.functional.cross_entropy(network(images), labels).backward()

    for backbone in ("plain", "residual"):
        module = BaselineCNN(backbone=backbone)
        networks = {"as it is": module, "with torch.compile": torch.compile(module)}
        contestants = {name: functools.partial(train, network) for name, network in networks.items()}
        show(f"Ten training steps of the {backbone} CNN: the first time", race(contestants, 1))
        show("And again", race(contestants, 3))


def files():
    table, values = Path(folder, "table.csv"), np.random.default_rng(0).random((1_000_000, 5))
    for path, part in ((table, values), (small := Path(folder, "small.csv"), values[:500])):
        np.savetxt(path, part, "%.4f", ",", header="a,b,c,d,y", comments="")
    quiet = ["--trainer.default_root_dir", f"{folder}/run", "--trainer.enable_progress_bar=false"]
    humble(["fit", *f"--config csv --data.path {small} --data.target y --trainer.max_epochs 1".split(), *quiet])
    humble(["test", "--ckpt_path", str(next(Path(folder, "run").rglob("*.ckpt"))), *quiet])
    predictor = next(Path(folder, "run").rglob("predictor.pt"))
    predict = ["predict", *f"--predictor {predictor} --inputs {table} --output {folder}/out.csv".split(), *quiet]
    show("humble predict", race({"a CSV of 1,000,000 rows, to a CSV": lambda: humble(predict)}, 1))
    Path(folder, "photos").mkdir()
    photo = Image.fromarray((255 * values[:1200, :3]).astype(np.uint8).reshape(30, 40, 3)).resize((2000, 1500))
    paths = [Path(folder, "photos", f"{number}.jpg") for number in range(100)]
    for path in paths:
        photo.save(path)
    contestants = {
        "ours": lambda: list(unlabelled(Path(folder, "photos"), {"kind": "images", "size": [224, 224], "channels": 3})),
        "Pillow in a loop": lambda: [Image.open(path).resize((224, 224), Image.Resampling.BILINEAR) for path in paths],
    }
    show("Reading 100 photos of 3 megapixels at 224 pixels", race(contestants, 2))


def start_up():
    def python(*arguments):
        return lambda: subprocess.run([sys.executable, *arguments], check=True, capture_output=True)

    contestants = {
        "import lightning": python("-c", "import lightning"),
        "humble --help": python("-m", "humble_lightning", "--help"),
        "humble fit --help": python("-m", "humble_lightning", "fit", "--help"),
        "import load_predictor": python("-c", "from humble_lightning import load_predictor"),
    }
    show("Start-up", race(contestants, 2))

    def fit(*callbacks):
        module = BaselineCNN(in_channels=1, image_size=8)
        return lambda: L.Trainer(max_steps=1, callbacks=list(callbacks), **QUIET).fit(module, datamodule=Digits())

    contestants = {
        "no workers": fit(),
        "4 workers, first time": fit(DeepEnsemble()),
        "4 workers, again": fit(DeepEnsemble()),
    }
    show("A fit of one step", race(contestants, 1))


if __name__ == "__main__":
    in_order = (ece, resnet, transformer, single, attacks, many_rows, compiled, files, start_up)
    jobs = {job.__name__: job for job in in_order}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", nargs="+", choices=jobs, default=list(jobs))
    hush()
    with tempfile.TemporaryDirectory() as folder:
        for name in parser.parse_args().jobs:
            jobs[name]()
