import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from humble_lightning import HumbleError, Laplace
from tests.helpers import Data, Project, blobs, loader, mlp, monitor, trained, trainer


def predictor_of(net, *methods, training=None, kind=Project, **options):
    watch = monitor(calibration=loader(300, 2, **options), training=training or loader(60, 1, **options))
    logged = trainer(*methods, watch).test(kind(net), loader(500, 3, batch_size=250, **options), verbose=False)[0]
    return watch.predictor, logged


@pytest.mark.slow
@torch.no_grad()
def test_draws_have_the_covariance_of_the_dense_kronecker_posterior():
    net = trained()
    predictor, _ = predictor_of(net, Laplace(6000, prior_precision=2.0))
    features, x = net[:-1](blobs(60, 1)[0]), blobs(1, 9)[0]
    probs = net[-1](features).softmax(1)
    curvature = sum(p.diag() - p.outer(p) for p in probs)
    weights = torch.linalg.inv(torch.kron(curvature, features.T @ features / 60) + 2 * torch.eye(48))
    jacobian = torch.kron(torch.eye(3), net[:-1](x))
    expected = jacobian @ weights @ jacobian.T + torch.linalg.inv(curvature + 2 * torch.eye(3))
    logits = predictor.draws(x)[:, 0]
    torch.testing.assert_close(logits.T.cov(), expected, atol=0.06 * float(expected.max()), rtol=0)
    torch.testing.assert_close(logits.mean(0), net(x)[0], atol=1e-4, rtol=0)


@pytest.mark.slow
def test_the_chosen_prior_mends_an_overconfident_network_and_spares_an_underconfident_one():
    for factor, gain in ((4, 0.02), (0.3, -1e-4)):
        net = trained()
        for weight in net[-1].parameters():
            weight.data *= factor
        assert predictor_of(net, Laplace())[1]["test_clean/nll"] < predictor_of(net)[1]["test_clean/nll"] - gain


def test_the_layer_that_runs_last_is_found():
    class HeadFirst(nn.Module):
        def __init__(self):
            super().__init__()
            self.head, self.body = nn.Linear(8, 3), nn.Linear(8, 8)

        def forward(self, x):
            return self.head(self.body(x).relu()).log_softmax(1)

    assert predictor_of(HeadFirst(), Laplace(4))[0].draws.noise.layer == "net.head"
    with pytest.raises(HumbleError, match=r"Laplace\(layer="):
        predictor_of(nn.Sequential(mlp(), nn.Tanh()), Laplace())


@pytest.mark.slow
def test_thousands_of_classes_need_no_square_matrix():
    predictor, _ = predictor_of(mlp(outputs=3000), Laplace(4))
    assert max(tensor.numel() for tensor in predictor.draws.noise.buffers()) == 16 * 3000


def test_linear_regression_recovers_the_exact_posterior():
    class Line(Project):
        def loss(self, batch):
            return F.mse_loss(self(batch[0]), batch[1])

    def rows(count):
        return (x := torch.randn(count, 3)), x.sum(1, keepdim=True) + 0.5 * torch.randn(count, 1)

    (x, y), net = rows(40), nn.Linear(3, 1, bias=False)
    net.weight.data = torch.linalg.lstsq(x, y).solution.T
    training, calibration, test = (DataLoader(TensorDataset(*part), 50) for part in ((x, y), rows(50), rows(5)))
    watch = monitor(output="mean", training=training, calibration=calibration)
    trainer(Laplace(4000), watch).test(Line(net), test, verbose=False)
    prior, new = watch.predictor.draws.noise.prior, torch.tensor([[5.0, -2, 1]])
    covariance = torch.linalg.inv(x.T @ x / F.mse_loss(net(x), y).item() + prior * torch.eye(3))
    assert 0.3 < prior < 3.2  # the weights are near 1
    assert float(watch.predictor(new).epistemic) == pytest.approx(float(new @ covariance @ new.T), rel=0.08)


def test_the_last_layer_may_be_called_by_keyword():
    class ByKeyword(Project):
        def forward(self, x):
            return self.net[3](input=self.net[:3](x))

    net = trained()
    figures = [
        trainer(Laplace(prior_precision=1.0), monitor()).test(kind(net), datamodule=Data(), verbose=False)
        for kind in (Project, ByKeyword)
    ]
    assert figures[0] == figures[1]
