import pytest
import torch
from torch import nn
from torch.distributions import Normal

from humble_lightning import HumbleError, kl_divergence, make_variational
from humble_lightning.core.network import Network
from humble_lightning.methods.variational import variational_draws


@pytest.mark.parametrize(
    ("layer", "shape"),
    [
        (nn.Conv2d(4, 6, (3, 5), groups=2, dilation=2, bias=False, padding=2, padding_mode="reflect"), (2, 4, 12, 12)),
        (nn.Conv1d(2, 3, 3, stride=2), (2, 2, 9)),
        (nn.Linear(5, 3), (2, 7, 5)),
    ],
)
def test_without_noise_the_output_is_the_originals(layer, shape):
    expected = layer(x := torch.randn(shape))
    make_variational(layer)
    assert torch.equal(layer.eval()(x), expected)
    assert not torch.equal(layer.train()(x), expected)


def test_tied_and_frozen_layers_are_skipped_and_listed():
    net = nn.Sequential(*(nn.Linear(4, 4) for _ in range(4)))
    net[1].weight = net[0].weight
    net[2].requires_grad_(False)
    converted, skipped = make_variational(net)
    assert converted == ["3"]
    assert ["tied" in skipped["0"], "tied" in skipped["1"], "frozen" in skipped["2"]] == [True] * 3
    with pytest.raises(HumbleError, match="matches 'head'"):
        make_variational(net, ["head"])


def test_the_kl_is_that_of_torch_distributions():
    make_variational(layer := nn.Linear(5, 3), prior_std=0.3)
    layer.weight_log_std.data.normal_(-2)
    expected = sum(
        torch.distributions.kl_divergence(Normal(m, s.exp()), Normal(0, 0.3)).sum() for m, s in layer.gaussians()
    )
    torch.testing.assert_close(kl_divergence(layer), expected)


@torch.no_grad()
def test_training_noise_and_draws_both_have_the_posteriors_variance():
    make_variational(net := nn.Sequential(nn.Linear(4, 2)), initial_std=0.2)
    x = torch.randn(1, 4)
    expected = (0.04 * (x.square().sum() + 1)).expand(2)
    drawn = variational_draws(Network.of(net), 4000, torch.Generator().manual_seed(0))
    drawn.prepare(x)
    torch.testing.assert_close(net(x.expand(4000, -1)).var(0), expected, rtol=0.08, atol=0)
    torch.testing.assert_close(drawn(x)[:, 0].var(0), expected, rtol=0.08, atol=0)
