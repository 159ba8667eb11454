import pytest
import torch
from torch import nn

from humble_lightning import PGD, Digits, Shift, TransferPGD, VariationalCNN
from humble_lightning.core.draws import NetworkDraws
from humble_lightning.core.network import Network
from humble_lightning.evaluation import evaluate
from tests.helpers import blobs, fit_and_test, gated, mlp, monitor, trained


def tripped(predictor, attacks=(), rows=None):
    results = evaluate(predictor, [rows or blobs(600, 5, noise=0.4)], attacks=attacks)
    return {check["check"] for check in results.summary["checks"]}


@pytest.mark.slow
@pytest.mark.parametrize(("initial_std", "expected"), [(1.0, {"chance", "score"}), (0.02, set())])
def test_the_published_variational_model_trips_the_checks_and_a_healthy_one_does_not(initial_std, expected):
    module = VariationalCNN(in_channels=1, image_size=8, initial_std=initial_std, prior_std=1.0, kl_weight=1.0)
    watch, _ = fit_and_test(module=module, data=Digits(), watch=monitor(attacks=[PGD(0.05, 2, rows=50)]), max_epochs=5)
    found = {check["check"] for check in watch.results[0].summary["checks"]} - {"classes"}  # some digits are harder
    assert found >= expected if expected else not found


def test_equal_draws_and_invalid_rows():
    net, (x, y) = trained(), blobs(100, 5)
    assert tripped(gated(NetworkDraws(Network.of(net), 3))) == {"draws"}
    x[0] = torch.nan
    assert tripped(gated(net), rows=(x, y)) == {"invalid"}


def test_masked_gradients():
    class Rounding(nn.Module):
        def forward(self, x):
            return (50 * x).round() / 50

    attacks = [PGD(0.2, 5), TransferPGD(trained(seed=1), 0.2, 5)]
    assert "masked" in tripped(gated(nn.Sequential(Rounding(), trained())), attacks)
    assert "masked" not in tripped(gated(trained()), attacks)


def test_deferral_that_falls_under_a_transferred_attack():
    victim, source = (trained(mlp(outputs=2), seed, classes=2) for seed in (0, 1))
    assert "deferral" in tripped(gated(victim, classes=2), [TransferPGD(source, 0.9, 10)], blobs(600, 5, classes=2))


@pytest.mark.parametrize("name", ["noise", "blur", "contrast", "rotation", "jpeg"])
def test_shifts_grow_with_severity_and_ignore_the_batch(name):
    images, shift = torch.rand(6, 3, 4, 4).repeat_interleave(8, 2).repeat_interleave(8, 3), Shift(name)
    changes = [float((shift(images, severity) - images).abs().mean()) for severity in (1, 3, 5)]
    assert 0 < changes[0] < changes[1] < changes[2]
    torch.testing.assert_close(shift(images[2:3], 3), shift(images, 3)[2:3])
