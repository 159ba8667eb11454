"""The data and networks that the benchmarks share."""

import copy
import logging
import warnings

import lightning.pytorch as L
import numpy as np
import torch
from PIL import Image
from torch import nn
from torch.utils.data import Dataset
from torchvision import transforms

from humble_lightning import CIFAR10, NPZ, BaselineCNN, UncertaintyMonitor
from humble_lightning.data.images import as_floats

BATCH = 250
QUIET = dict.fromkeys(("logger", "enable_progress_bar", "enable_model_summary", "enable_checkpointing"), False)
QUIET["devices"] = 1


def hush():
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)


class Cifar:
    def __init__(self, path, device="cpu"):
        self.device = device
        self.content = (NPZ(path) if path else CIFAR10()).content

    def tensors(self, part, start, rows):
        chosen = self.content.parts[part][start : start + rows]
        images = as_floats(self.content.inputs[chosen]).contiguous()
        return images.to(self.device), self.content.targets[chosen].to(self.device)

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
        self.register_buffer("mean", like.mean)
        self.register_buffer("std", like.std)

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
    return net.to(ours.device).eval()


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


def without_tf32(function):
    """Runs a peer in the Predictor's precision. It changes nothing on a CPU."""

    def run():
        with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
            return function()

    return run


def loader(batches):
    return torch.utils.data.DataLoader(batches, batch_size=None)


def predictor_of(module, calibration, *methods, training=None, **options):
    monitor = UncertaintyMonitor(calibration=loader(calibration), training=training and loader(training), **options)
    device = next(module.parameters()).device
    trainer = L.Trainer(callbacks=[*methods, monitor], accelerator=device.type, **QUIET)
    trainer.predict(
        module,
        loader([calibration[0][0][:2]]) if isinstance(calibration[0][0], torch.Tensor) else loader(calibration[:1]),
    )
    module.to(device)  # Lightning leaves it on the CPU
    return monitor.predictor


class Transformed(Dataset):
    """CIFAR-10 as torchvision serves it."""

    def __init__(self, images, labels):
        self.images, self.labels = images, labels
        self.transform = transforms.Compose(
            [transforms.RandomHorizontalFlip(), transforms.RandomCrop(32, 4), transforms.ToTensor()]
        )

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, index):
        return self.transform(Image.fromarray(self.images[index])), self.labels[index]
