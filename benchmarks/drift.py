"""How soon the alarm finds CIFAR-10 under noise, and how often it goes off on clean streams."""

import argparse
import statistics

import torch
from common import Cifar, hush
from torch import nn

from humble_lightning import DriftAlarm, Shift, calibrate, load_predictor

CALIBRATION_ROWS = 2000
STREAMS = 200


def images_until_raised(predictor, logits, step):
    alarm = DriftAlarm(predictor)
    for batch in logits.split(step):
        alarm.update(predictor(batch))
        if alarm.raised:
            return alarm.rows
    return None


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("predictor", help="The predictor.pt of a plain network on CIFAR-10.")
    parser.add_argument("--data", help="CIFAR-10 as an .npz. Downloaded through torchvision by default.")
    options = parser.parse_args()
    hush()
    torch.manual_seed(0)
    torch.set_grad_enabled(False)
    network = load_predictor(options.predictor)
    images, labels = Cifar(options.data).tensors("test", 0, 10_000)
    versions = {"clean": images} | {f"noise {level}": Shift("noise")(images, level) for level in (1, 2)}
    logits = {name: torch.cat([network(part).log_probs for part in each.split(250)]) for name, each in versions.items()}
    delays = {name: [] for name in logits}
    for _ in range(STREAMS):  # each has a calibration of its own, and streams the other images
        held_out, streamed = torch.randperm(len(labels)).tensor_split([CALIBRATION_ROWS])
        predictor = calibrate(nn.Identity(), [(logits["clean"][held_out], labels[held_out])])
        for name, each in logits.items():
            delays[name].append(images_until_raised(predictor, each[streamed], 500 if name == "clean" else 10))
    for name, each in delays.items():
        raised = [delay for delay in each if delay]
        accuracy = (logits[name].argmax(1) == labels).float().mean()
        timing = f"{sum(delay <= 200 for delay in raised)} within 200 images, median {statistics.median(raised or [0])}"
        print(f"{name}: accuracy {accuracy:.1%}, {len(raised)} of {STREAMS} streams raised it, {timing}")
