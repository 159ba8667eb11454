"""A small project as a user might have written it."""

import csv
from pathlib import Path

import lightning.pytorch as L
import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from humble_lightning import UncertaintyMonitor
from humble_lightning.core.draws import NetworkDraws
from humble_lightning.core.network import Network
from humble_lightning.core.predictor import Predictor
from humble_lightning.evaluation import calibrate
from humble_lightning.tasks.classification import Classification


def blobs(rows, seed=0, shape=(8,), classes=3, noise=0.25):
    """Overlapping classes inside [0, 1]."""
    centres = torch.rand(classes, *shape, generator=torch.Generator().manual_seed(99))
    generator = torch.Generator().manual_seed(seed)
    labels = torch.randint(classes, (rows,), generator=generator)
    return (centres[labels] + noise * torch.randn(rows, *shape, generator=generator)).clamp(0, 1), labels


def loader(rows, seed=0, batch_size=32, shuffle=False, **options):
    return DataLoader(TensorDataset(*blobs(rows, seed, **options)), batch_size=batch_size, shuffle=shuffle)


def mlp(norm=False, dropout=0.2, outputs=3):
    return nn.Sequential(
        nn.Linear(8, 16), *[nn.BatchNorm1d(16)] * norm, nn.ReLU(), nn.Dropout(dropout), nn.Linear(16, outputs)
    )


class Project(L.LightningModule):
    def __init__(self, net=None, lr=0.02):
        super().__init__()
        self.net, self.lr = mlp() if net is None else net, lr

    def forward(self, x):
        return self.net(x)

    def loss(self, batch):
        return F.cross_entropy(self(batch[0]), batch[1])

    def training_step(self, batch, batch_idx):
        self.log("train_loss", loss := self.loss(batch), prog_bar=True)
        return loss

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        self.log("val_loss", self.loss(batch), batch_size=1, sync_dist=True)

    def test_step(self, batch, batch_idx, dataloader_idx=0):
        self.log("test_loss", self.loss(batch), batch_size=1, sync_dist=True)

    def configure_optimizers(self):
        return torch.optim.Adam([weight for weight in self.parameters() if weight.requires_grad], self.lr)


class Resettable(Project):
    def reset_parameters(self):
        for layer in self.net:
            if hasattr(layer, "reset_parameters"):
                layer.reset_parameters()


class OneCycle(Resettable):
    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), 0.3, momentum=0.9)
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.3, self.trainer.estimated_stepping_batches)
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]


class Manual(Resettable):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        self.optimizers().zero_grad()
        self.manual_backward(self.loss(batch))
        self.optimizers().step()


class Data(L.LightningDataModule):
    def __init__(self, test_rows=101, batch_size=32, **options):
        super().__init__()
        self.test_rows, self.options = test_rows, options | {"batch_size": batch_size}

    def train_dataloader(self):
        return loader(128, 1, shuffle=True, **self.options)

    def val_dataloader(self):
        return loader(100, 2, **self.options)

    def test_dataloader(self):
        return loader(self.test_rows, 3, **self.options)

    predict_dataloader = test_dataloader


class Interrupt(L.Callback):
    def __init__(self, epoch):
        self.epoch = epoch

    def on_train_batch_start(self, trainer, *_):
        if trainer.current_epoch == self.epoch:
            raise InterruptedError


def trainer(*callbacks, **options):
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    keeps = any(isinstance(callback, L.callbacks.Checkpoint) for callback in callbacks)
    defaults = {"accelerator": "cpu", "devices": 1, "max_epochs": 4, "enable_checkpointing": keeps}
    return L.Trainer(callbacks=list(callbacks), **quiet | defaults | options)


def monitor(**options):
    return UncertaintyMonitor(**{"report": False} | options)


def fit_and_test(*methods, module=None, data=None, watch=None, **options):
    """Returns the monitor and the logged metrics."""
    module, data, watch = Project() if module is None else module, data or Data(), watch or monitor()
    run = trainer(*methods, watch, **options)
    run.fit(module, datamodule=data)
    return watch, run.test(module, datamodule=data, verbose=False)[0]


@torch.enable_grad()
def trained(net=None, seed=0, **options):
    torch.manual_seed(seed)
    net, (x, y) = mlp() if net is None else net, blobs(300, 1, **options)
    optimizer = torch.optim.Adam(net.parameters(), 0.03)
    for _ in range(80):
        optimizer.zero_grad()
        F.cross_entropy(net(x), y).backward()
        optimizer.step()
    return net.eval()


def gated(draws, aims=None, task=None, score=None, **options):
    draws = NetworkDraws(Network.of(draws)) if not hasattr(draws, "count") else draws
    task = task or Classification()
    aims = {"conformal": task.conformal, "temperature": getattr(task, "temperature", None) is not None} | (aims or {})
    return calibrate(Predictor(draws, task, score), loader(200, 2, batch_size=200, **options), **aims)


def same_weights(first, second):
    first, second = (each if isinstance(each, dict) else each.state_dict() for each in (first, second))
    return first.keys() == second.keys() and all(torch.equal(first[name], second[name]) for name in first)


def photo_folders(root, classes, count=20):
    """Noisy photos of mixed sizes, each class with its own colour."""
    random = np.random.default_rng(len(str(root)))
    for label, name in enumerate(classes):
        Path(root, name).mkdir(parents=True)
        for number in range(count):
            pixels = random.integers(0, 100, (*random.integers(12, 30, 2), 3), dtype=np.uint8)
            pixels[..., label] += 150
            Image.fromarray(pixels).save(Path(root, name, f"{number}.JPG"))


def read_csv(path):
    with Path(path).open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))
