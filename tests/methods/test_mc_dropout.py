import pytest
import torch
import torch.nn.functional as F
from torch import nn

from humble_lightning import HumbleError
from humble_lightning.core import draws
from humble_lightning.core.network import Network
from humble_lightning.methods.mc_dropout import dropout_draws
from tests.helpers import blobs, gated, mlp, same_weights, trained


def masked(net, x, samples=20):
    made = dropout_draws(Network.of(net), x, samples, torch.Generator().manual_seed(0))
    made.prepare(x)
    return made


class Functional(nn.Linear):
    def forward(self, x):
        return super().forward(F.dropout(x, 0.3, training=self.training))


class Sequence(nn.Module):
    def __init__(self, body):
        super().__init__()
        self.body, self.head = body, nn.Linear(8, 3)

    def forward(self, x):
        result = self.body(x)
        return self.head((result[0] if isinstance(result, tuple) else result).mean(1))


NETWORKS = {
    "plain": lambda: (mlp(), (8,)),
    "functional": lambda: (Functional(8, 3), (8,)),
    "in place": lambda: (nn.Sequential(nn.Linear(8, 8), nn.Dropout(0.3, inplace=True), nn.Linear(8, 3)), (8,)),
    "channels": lambda: (nn.Sequential(nn.Conv2d(1, 8, 3), nn.Dropout2d(), nn.Flatten(), nn.Linear(32, 3)), (1, 4, 4)),
    "transformer": lambda: (Sequence(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)), (5, 8)),
    "before an LSTM": lambda: (Sequence(nn.Sequential(nn.Dropout(), nn.LSTM(8, 8, batch_first=True))), (5, 8)),
}


@pytest.mark.parametrize("name", NETWORKS)
@torch.no_grad()
def test_draws_differ_and_equal_the_loop_in_any_batch(name):
    net, shape = NETWORKS[name]()
    made = masked(net, x := torch.randn(6, *shape))
    outputs = made(x)
    assert outputs.std(0).min() > 1e-3
    made.plan["vectorise"] = False
    torch.testing.assert_close(torch.cat([made(row[None]) for row in x], 1), outputs)


@pytest.mark.parametrize(("trunk", "passes"), [(0, 20), (6, 1)])
def test_a_large_batch_takes_the_loop_only_where_draws_share_little(trunk, passes, monkeypatch):
    net = nn.Sequential(*(nn.Linear(8, 8) for _ in range(trunk)), nn.Dropout(), nn.Linear(8, 64), nn.Linear(64, 3))
    made, calls = masked(net, x := torch.randn(6, 8)), []
    vectorised = made(x)
    net[-1].register_forward_hook(lambda *_: calls.append(1))
    monkeypatch.setattr(draws, "LOOP_FROM", 1)
    torch.testing.assert_close(made(x), vectorised)
    assert len(calls) == passes


@pytest.mark.parametrize("net", [nn.Linear(8, 3), mlp(dropout=0), Sequence(nn.LSTM(8, 8, 2))])
def test_networks_without_usable_dropout_are_refused(net):
    with pytest.raises(HumbleError, match="no dropout"):
        masked(net, torch.randn(4, 5, 8))


@pytest.mark.parametrize("layer", [nn.Dropout(0.3), nn.AlphaDropout(0.3)])
def test_masks_have_the_distribution_of_real_dropout(layer):
    x = torch.full((1, 50), 2.0)
    ours, real = masked(layer, x, 4000)(x)[:, 0], layer.train()(x.expand(4000, -1))
    torch.testing.assert_close(ours.unique(), real.unique())
    assert ours.mean() == pytest.approx(float(real.mean()), abs=0.02)
    assert (ours.T.corrcoef() - torch.eye(50)).abs().max() < 0.08


def test_two_calls_of_one_layer_get_independent_masks():
    class Twice(nn.Dropout):
        def forward(self, x):
            return super().forward(super().forward(x))

    x = torch.ones(1, 100)
    assert (masked(Twice(0.5), x, 200)(x) > 0).double().mean() == pytest.approx(0.25, abs=0.02)


def test_a_longer_input_extends_the_masks():
    made, x = masked(nn.Dropout(), torch.ones(2, 3, 4)), torch.ones(2, 9, 4)
    assert torch.equal(made(x)[:, :, :3], made(x[:, :3]))


def test_batch_norm_gives_the_same_decisions_at_any_batch_size_and_stays_as_it_was():
    net, (x, _) = trained(mlp(norm=True)).train(), blobs(100, 4)
    before = {name: tensor.clone() for name, tensor in net.state_dict().items()}
    predictor = gated(masked(net, x))
    for size in (1, 2):
        assert torch.equal(torch.cat([predictor(part).deferred for part in x.split(size)]), predictor(x).deferred)
    assert same_weights(net, before)
    assert all(layer.training for layer in net.modules())


def test_shared_layers_run_once_and_wide_draws_run_in_chunks(monkeypatch):
    net, x, calls = mlp(), torch.randn(64, 8), []
    made = masked(net, x, 100)
    net[0].register_forward_hook(lambda _, inputs, __: calls.append(len(inputs[0])))
    whole = made(x)
    assert calls == [64]
    monkeypatch.setitem(draws.ACTIVATION_LIMIT, "cpu", 100 * 16 * 8)
    torch.testing.assert_close(made(x), whole)
    assert calls[1:] == [8] * 8


@pytest.mark.parametrize("views", [False, True])
def test_images_run_channels_last_only_where_the_network_allows_it(views):
    class Flat(nn.Module):
        def forward(self, x):
            return x.view(len(x), -1) if views else x.flatten(1)

    made = masked(
        nn.Sequential(nn.Conv2d(3, 4, 3), Flat(), nn.Dropout(), nn.Linear(16, 3)), x := torch.rand(5, 3, 4, 4)
    )
    assert made.plan["channels_last"] != views
    fast, made.plan = made(x), {"vectorise": False}
    torch.testing.assert_close(fast, made(x))
