"""The data and networks that the benchmarks share."""

import copy
import logging
import warnings

import lightning.pytorch as L
import numpy as np
import torch
from torch import nn

from humble_lightning import CIFAR10, NPZ, BaselineCNN, UncertaintyMonitor
from humble_lightning.data.images import as_floats

BATCH = 250
QUIET = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False, "enable_checkpointing": False}


def hush():
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)


class Cifar:
    def __init__(self, path):
        self.content = (NPZ(path) if path else CIFAR10()).content

    def tensors(self, part, start, rows):
        chosen = self.content.parts[part][start : start + rows]
        return as_floats(self.content.inputs[chosen]).contiguous(), self.content.targets[chosen]

    def batches(self, part, start, rows, size=BATCH):
        return list(zip(*(values.split(size) for values in self.tensors(part, start, rows)), strict=True))

    def save_subset(self, path, train, test):
        arrays = {}
        for part, rows in (("train", train), ("test", test)):
            chosen = self.content.parts[part][:rows]
            arrays |= {f"{part}_images": self.content.inputs[chosen], f"{part}_labels": self.content.targets[chosen]}
        np.savez(path, **arrays)


class Standardise(nn.Module):
    def __init__(self, like):
        super().__init__()
        self.mean, self.std = like.mean, like.std

    def forward(self, images):
        return (images - self.mean) / self.std


def plain(ours=None):
    """The published network as its authors wrote it, with the weights of ``ours``."""
    ours = BaselineCNN() if ours is None else ours
    stages = [(nn.Conv2d(a, b, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)) for a, b in [(3, 32), (32, 64), (64, 128)]]
    head = [nn.Flatten(), nn.Linear(2048, 256), nn.ReLU(), nn.Dropout(0.3), nn.Linear(256, 10)]
    net = nn.Sequential(Standardise(ours.normalise), *(layer for stage in stages for layer in stage), *head)
    sources = (weight for name, weight in ours.named_parameters() if not name.endswith("_log_std"))
    for target, source in zip(net.parameters(), sources, strict=True):
        target.data.copy_(source)
    return net.eval()


def tuned(ours=None):
    """Our layout of it, as a bare network that a peer can take."""
    ours = BaselineCNN() if ours is None else copy.deepcopy(ours)
    return nn.Sequential(ours.normalise, *ours.backbone, *ours.head).eval()


class Users(L.LightningModule):
    def __init__(self, net):
        super().__init__()
        self.net = net

    def forward(self, x):
        return self.net(x)

    def test_step(self, batch, batch_idx):
        pass


def loader(batches):
    return torch.utils.data.DataLoader(batches, batch_size=None)


def predictor_of(module, calibration, *methods, training=None, **options):
    monitor = UncertaintyMonitor(calibration=loader(calibration), training=training and loader(training), **options)
    trainer = L.Trainer(callbacks=[*methods, monitor], accelerator="cpu", **QUIET)
    trainer.predict(
        module,
        loader([calibration[0][0][:2]]) if isinstance(calibration[0][0], torch.Tensor) else loader(calibration[:1]),
    )
    return monitor.predictor
