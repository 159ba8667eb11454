"""What only the simulated device can show: a Mac's lack of float64, waits for the device, and its memory."""

import contextlib

import pytest
import torch
from torch import nn

import humble_lightning as H
from humble_lightning.core import draws
from humble_lightning.core.draws import NetworkDraws
from humble_lightning.core.network import Network
from humble_lightning.core.union import unite
from tests.devices.test_projects import CNNS, METHODS, regression_agrees_with_the_cpu, shipped_cnn_agrees_with_the_cpu
from tests.helpers import Project, blobs, fit_and_test, gated, mlp, monitor, trained, trainer

pytestmark = pytest.mark.only_on("sim")


@pytest.mark.parametrize("method", METHODS)
def test_methods_need_no_float64(method, simulated):
    with simulated.like_mps():
        watch = monitor(attacks=[H.AdaptivePGD(0.1, 2)], temperature=True, conformal=0.9)
        methods = [method(samples=4), H.AdversarialTraining(0.02)]
        module = Project(mlp(norm=True))
        _, logged = fit_and_test(*methods, module=module, watch=watch, accelerator="sim", max_epochs=10)
        assert logged["test_clean/accuracy"] > 0.7
        regression_agrees_with_the_cpu(method, True, "sim")


@pytest.mark.parametrize("kind", CNNS)
def test_shipped_cnns_need_no_float64(kind, simulated):
    with simulated.like_mps():
        shipped_cnn_agrees_with_the_cpu(kind, "sim")


def arguments_of(metric):
    probs = torch.rand(9, 3).softmax(1)
    label = torch.arange(9) % 3
    flag = torch.arange(9) % 2 == 0
    values = torch.rand(9)
    by_name = dict.fromkeys(("AURC", "DetectionAUROC", "FPRAt95"), (values, flag))
    by_name |= dict.fromkeys(("Risk", "WrongAnswered", "AdversarialRisk"), (flag, label == 0))
    by_name |= dict.fromkeys(("RMSE", "IntervalWidth"), (values, values + 1))
    by_name |= dict.fromkeys(("GaussianNLL", "IntervalCoverage"), (values, values + 1, values + 0.5))
    by_name |= dict.fromkeys(("Agreement", "TotalVariation"), (probs, probs.flip(0)))
    by_name |= {"DeferralRate": (flag,), "SetSize": (probs > 0.3,), "SetCoverage": (probs > 0.3, label)}
    return by_name.get(metric, (probs, label))


@pytest.mark.parametrize("float64", [True, False])
@pytest.mark.parametrize("name", [name for name in H.metrics.__all__ if not name.startswith("Estimat")])
def test_a_metric_has_the_cpus_value(name, float64, simulated):
    def made():
        return getattr(H.metrics, name)(*[3] * name.startswith("Classwise"))

    arguments = arguments_of(name)
    with contextlib.nullcontext() if float64 else simulated.like_mps():
        metric = made().to("sim")
        metric(*(each.to("sim") for each in arguments))
        assert float(metric.compute()) == pytest.approx(float(made()(*arguments)))


def test_an_attack_does_not_wait_for_the_device_at_each_step(simulated):
    predictor = gated(trained()).to("sim")
    counts = []
    for steps in (2, 12):
        with simulated.syncs() as waits:
            H.PGD(0.1, steps)(predictor, *blobs(20))
        counts.append(waits)
    assert counts[0] == counts[1]


def test_training_does_not_wait_for_the_device_after_its_first_epoch(simulated):
    counts = []
    for epochs in (1, 2):
        module = H.BaselineCNN(in_channels=1, image_size=8, widths=(4,))
        with simulated.syncs() as waits:
            trainer(accelerator="sim", max_epochs=epochs, limit_val_batches=0).fit(module, datamodule=H.Digits(shift=1))
        counts.append(sum(count for place, count in waits.items() if place.startswith("labels.py")))
    assert counts[0] == counts[1] > 0


def test_weights_beyond_the_limit_stay_off_the_device_even_under_attack(simulated, monkeypatch):
    network = Network.of(nn.Sequential(nn.Linear(8, 256), nn.Linear(256, 256), nn.Linear(256, 3))).to("sim")
    overrides = [{"1.weight": torch.randn(10, 256, 256) / 16} for _ in range(3)]
    x, y = blobs(4)

    def attack():
        predictor = gated(unite([NetworkDraws(network, 10, own) for own in overrides]))
        simulated.peak_bytes()
        return H.PGD(0.1, 3)(predictor, x, y).cpu(), simulated.peak_bytes()

    expected, resident = attack()
    one_member = overrides[0]["1.weight"].nbytes
    monkeypatch.setattr(draws, "DEVICE_WEIGHT_LIMIT", 2 * one_member)
    found, waiting = attack()
    torch.testing.assert_close(found, expected)
    assert waiting < one_member < resident / 3
