"""Tests segmentation networks on images of 512×512 with 21 classes and 30 dropout draws: the time, and the memory."""

import argparse
import multiprocessing
import resource
import tempfile
from concurrent.futures import ProcessPoolExecutor

import lightning.pytorch as L
import torch
import torch.nn.functional as F
from common import QUIET, hush
from timing import race, show
from torch import nn
from torch.utils.data import DataLoader
from torchvision.models.segmentation import deeplabv3_mobilenet_v3_large

from humble_lightning import MCDropout, UncertaintyMonitor

SIDE = 512
CLASSES = 21
DRAWS = 30


class DeepLab(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = deeplabv3_mobilenet_v3_large(weights_backbone=None, num_classes=CLASSES)

    def forward(self, x):
        return self.net(x)["out"]


def tiny():
    """Next to nothing but its outputs, so that all the time and memory are the library's."""
    layers = [nn.Conv2d(3, 32, 4, stride=4), nn.ReLU(), nn.Dropout(0.2), nn.Conv2d(32, CLASSES, 1)]
    return nn.Sequential(*layers, nn.Upsample(SIDE))


class Project(L.LightningModule):
    def __init__(self, net):
        super().__init__()
        self.net = net

    def forward(self, x):
        return self.net(x)

    def test_step(self, batch, batch_idx):
        self.log("loss", F.cross_entropy(self(batch[0]), batch[1], ignore_index=255))


class Scenes(torch.utils.data.Dataset):
    def __init__(self, rows, start=0):
        self.seeds = range(start, start + rows)

    def __len__(self):
        return len(self.seeds)

    def __getitem__(self, index):
        generator = torch.Generator().manual_seed(self.seeds[index])
        mask = torch.randint(CLASSES, (SIDE, SIDE), generator=generator)
        mask[:8] = 255
        return torch.rand(3, SIDE, SIDE, generator=generator), mask


def ours(net, rows, batch_size, plain=False):
    """The time includes calibrating on one image, which the peer does not do."""
    with tempfile.TemporaryDirectory() as folder:
        monitor = UncertaintyMonitor(calibration=DataLoader(Scenes(1, 10_000)), report=False)
        callbacks = [] if plain else [MCDropout(DRAWS), monitor]
        trainer = L.Trainer(callbacks=callbacks, accelerator="cpu", default_root_dir=folder, **QUIET)
        (logged,) = trainer.test(Project(net), DataLoader(Scenes(rows), batch_size), verbose=False)
    return logged.get("test_clean/nll")


def theirs(net, rows):
    """One image at a time, since each takes gigabytes. It reads a hundredth of the pixels for the NLL and the ECE."""
    from torch_uncertainty.methods import mc_dropout
    from torch_uncertainty.routines import SegmentationRoutine

    routine = SegmentationRoutine(mc_dropout(net, DRAWS, on_batch=False), CLASSES)
    (logged,) = L.Trainer(accelerator="cpu", **QUIET).test(routine, DataLoader(Scenes(rows)), verbose=False)
    return logged["test/seg/NLL"]


def peak_mb(rows, plain):
    hush()
    ours(tiny(), rows, 4, plain)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def time_both(rows):
    for name, make in (("DeepLabV3 on MobileNetV3", DeepLab), ("Two convolutions", tiny)):
        net = make().eval()
        contestants = {
            "ours": lambda net=net: ours(net, rows, 1),
            "torch-uncertainty": lambda net=net: theirs(net, rows),
        }
        outcomes = race(contestants, 1)
        show(f"{name}, {rows} images", outcomes)
        own, peer = (outcome.answer for outcome in outcomes.values())
        assert abs(own - peer) < 0.02, "the two give another NLL"


def measure_memory(rows):
    print("\nPeak memory with two convolutions, in batches of 4")
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, context, max_tasks_per_child=1) as fresh:
        for count, plain in ((20, True), (20, False), (rows, False)):
            name = "a plain test" if plain else "ours"
            print(f"  {name}, {count} images: {fresh.submit(peak_mb, count, plain).result():.0f} MB", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--timed", type=int, default=3, help="The number of images to time.")
    parser.add_argument("--measured", type=int, default=200, help="The number of images to measure the memory on.")
    options = parser.parse_args()
    hush()
    if options.measured:
        measure_memory(options.measured)
    if options.timed:
        time_both(options.timed)
