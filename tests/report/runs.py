"""Tested runs whose predictions a test sets itself: each network hands its input on as its output."""

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from tests.helpers import Project, monitor, trainer


class PassThrough(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.ones(()))

    def forward(self, x):
        return x * self.scale


class Distorted(PassThrough):
    """Runs are compared only on the same inputs, so a worse one needs a worse network."""

    def __init__(self, amount):
        super().__init__()
        self.amount = amount

    def forward(self, x):
        return super().forward(x) + self.amount * (1000 * x).sin()


class Gaussian(Project):
    """Its outputs are all the means, then all the variances."""

    def loss(self, batch):
        mean, variance = self(batch[0]).chunk(2, 1)
        return nn.functional.gaussian_nll_loss(mean, batch[1], variance)


def batches(inputs, target):
    return DataLoader(TensorDataset(inputs, target), batch_size=1000)


def overconfident(rows, sharpness=2.0):
    """Logits, and labels that follow them less closely than they claim."""
    logits = sharpness * torch.randn(rows, 3)
    return logits, torch.multinomial((logits / 2).softmax(1), 1)[:, 0]


def gaussians(rows):
    """Means and variances of two targets, and targets that scatter more widely than they claim."""
    mean = torch.randn(rows, 2)
    variance = 0.1 + torch.rand(rows, 2)
    target = mean + 1.3 * variance.sqrt() * torch.randn(rows, 2)
    return torch.cat([mean, variance], 1), target


def run_test(module, calibration, test, *methods, **options):
    """Returns the monitor, after a test on a pair of inputs and targets."""
    watch = monitor(calibration=batches(*calibration), **options)
    trainer(*methods, watch).test(module, batches(*test), verbose=False)
    return watch


def classified(test, calibration=None, **options):
    """Returns the results of logits and labels."""
    return run_test(Project(PassThrough()), calibration or overconfident(200), test, **options).results[0]


def study(test, distortions, **options):
    """Returns a run on the same logits and labels for each name in ``distortions``."""
    calibration = overconfident(200)
    return [
        run_test(
            Project(Distorted(amount)), calibration, test, name=name, output_dir=f"run_{amount}", **options
        ).results[0]
        for name, amount in distortions.items()
    ]


def regressed(test, **options):
    """Returns the results of what ``gaussians`` makes."""
    return run_test(Gaussian(PassThrough()), gaussians(200), test, output="mean_var", **options).results[0]
