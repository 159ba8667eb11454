"""Each simulation allows for its own noise: of 200 runs, 92% lies two standard errors under 95%."""

import numpy as np
import pytest
import torch
from scipy import stats

from humble_lightning import metrics as m
from humble_lightning.metrics.intervals import rate_estimate


def coverage(make, truth, sample, runs=200):
    hits = 0
    for _ in range(runs):
        metric = make()
        metric.update(*sample())
        hits += (estimate := metric.estimate()).low <= truth <= estimate.high
    return hits / runs


def binary(rows, sharpness, offset):
    confidence = 1 - 0.5 * torch.rand(rows) ** sharpness
    return torch.stack([confidence, 1 - confidence], 1), (torch.rand(rows) > confidence - offset).long()


@pytest.mark.parametrize(("rate", "rows"), [(1 / 400, 400), (0.05, 30), (0.5, 100)])
def test_rates_cover_exactly(rate, rows):
    covered = [k for k in range(rows + 1) if rate_estimate(k, rows).low <= rate <= rate_estimate(k, rows).high]
    assert stats.binom.pmf(covered, rows, rate).sum() >= 0.95
    assert rate_estimate(1, rows)[1:] == pytest.approx(stats.binomtest(1, rows).proportion_ci())


@pytest.mark.slow
@pytest.mark.parametrize("binning", ["width", "mass"])
@pytest.mark.parametrize(
    ("rows", "sharpness", "offset"), [(100, 1, 0.0), (1000, 8, 0.0), (300, 3, 0.03), (2000, 1, 0.1)]
)
def test_ece_covers(binning, rows, sharpness, offset):
    found = coverage(
        lambda: m.ExpectedCalibrationError(binning=binning), offset, lambda: binary(rows, sharpness, offset)
    )
    assert found >= 0.92


def test_the_ece_interval_is_still_narrow_enough_to_use():
    metric = m.ExpectedCalibrationError()
    metric.update(*binary(8000, 3, 0.05))
    assert 0.02 < metric.estimate().low < 0.05 < metric.estimate().high < 0.07


@pytest.mark.slow
@pytest.mark.parametrize("kind", [m.NegativeLogLikelihood, m.BrierScore])
@pytest.mark.parametrize(("rows", "sharpness"), [(50, 1), (400, 4)])
def test_means_cover(kind, rows, sharpness):
    def sample(count=rows):
        logits = sharpness * (torch.randn(count, 3) + torch.tensor([3.0, 0, 0]))
        return logits.softmax(1), torch.zeros(count, dtype=torch.long)

    assert coverage(kind, float(kind()(*sample(500_000))), sample) >= 0.92


def test_regression_and_detection_cover():
    def scores():
        return torch.randn(300) + (flags := torch.arange(300) >= 200), flags

    assert coverage(m.RMSE, 2.0, lambda: (2 * torch.randn(60), torch.zeros(60))) >= 0.92
    entropy = float(stats.norm.entropy())
    assert coverage(m.GaussianNLL, entropy, lambda: (torch.zeros(60), torch.ones(60), torch.randn(60))) >= 0.92
    assert coverage(m.DetectionAUROC, stats.norm.cdf(1 / np.sqrt(2)), scores) >= 0.92
    assert coverage(m.FPRAt95, stats.norm.cdf(stats.norm.ppf(0.95) - 1), scores, 100) >= 0.92
