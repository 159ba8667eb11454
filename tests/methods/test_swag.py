import numpy as np
import pytest
import torch

from humble_lightning.core import draws
from humble_lightning.core.draws import NetworkDraws
from humble_lightning.core.network import Network
from humble_lightning.methods.swag import SWAGMoments
from humble_lightning.methods.weight_samples import batch_norm_statistics
from tests.helpers import mlp


def moments_of(snapshots, rank=20):
    moments = SWAGMoments(rank)
    for snapshot in snapshots:
        moments.add({"first": snapshot[:2], "second": snapshot[2:]})
    return moments


def test_the_mean_weighs_all_snapshots_alike():
    assert moments_of(torch.tensor([[0.0], [3], [6]])).mean == 3


@pytest.mark.slow
@pytest.mark.parametrize("rank", [3, 20])
def test_samples_have_the_papers_covariance_across_layers(rank):
    snapshots = torch.randn(6, 2).repeat(1, 2)  # the two layers move in lockstep
    moments, generator = moments_of(snapshots, rank), torch.Generator().manual_seed(0)
    samples = np.array([torch.cat(list(moments.sample(generator).values())).numpy() for _ in range(8000)])
    theta = snapshots.double().numpy()
    deviations = (theta - theta.cumsum(0) / np.arange(1, 7)[:, None])[-rank:]
    expected = (np.diag(theta.var(0)) + deviations.T @ deviations / (len(deviations) - 1)) / 2
    np.testing.assert_allclose(np.cov(samples.T), expected, atol=0.05 * expected.max())
    np.testing.assert_allclose(samples.mean(0), theta.mean(0), atol=0.05)


def test_a_small_spread_around_large_weights_survives():
    snapshots = 100 + 0.001 * torch.randn(30, 50)
    np.testing.assert_allclose(moments_of(snapshots).variance, snapshots.double().var(0, correction=0), rtol=0.02)


def test_batch_norm_statistics_are_those_of_the_draws_own_weights():
    net, x, weight = mlp(norm=True), torch.randn(100, 8), torch.randn(16, 8)
    found = batch_norm_statistics(
        Network.of(net), {"0.weight": weight}, ["1"], [(part, len(part)) for part in x.split(64)]
    )
    torch.testing.assert_close(found["1.running_mean"], (x @ weight.T + net[0].bias.detach()).mean(0))
    assert not net[1].running_mean.any()
    assert net[1].momentum == 0.1


def test_large_draws_wait_in_host_memory_and_give_the_same_outputs(monkeypatch):
    network, weights, x = Network.of(mlp()), torch.randn(4, 16, 8), torch.randn(5, 8)
    expected = NetworkDraws(network, 4, {"0.weight": weights})(x)
    monkeypatch.setattr(draws, "DEVICE_WEIGHT_LIMIT", 10)
    large = NetworkDraws(network, 4, {"0.weight": weights})
    assert torch.equal(large(x), expected)
    assert not large.to("meta").arguments()["overrides"]["0.weight"].is_meta
