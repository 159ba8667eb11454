import pytest
import torch
from lightning.pytorch.callbacks import EMAWeightAveraging
from torch import nn

from humble_lightning import SNGP, HumbleError
from tests.helpers import Data, Project, blobs, fit_and_test, loader, mlp, monitor, trainer


@pytest.mark.slow
@pytest.mark.parametrize(("ridge", "epochs"), [(0.001, 1), (1.0, 1), (1.0, 10)])
def test_the_variance_is_that_of_dense_algebra_with_each_row_once(ridge, epochs):
    module = Project()
    watch, _ = fit_and_test(SNGP(features=32, ridge=ridge), module=module, max_epochs=epochs)
    head = module.eval().net[-1]

    @torch.no_grad()
    def features(x):
        standard = ((module.net[:-1](x) - head.gp_centre) / head.gp_spread).double()
        return (standard @ head.gp_frequencies.double().T + head.gp_phases).cos() / 4

    training = features(blobs(128, 1)[0])
    x = torch.rand(9, 8)
    share = ridge * (features(x) @ (ridge * torch.eye(32) + training.T @ training).inverse() * features(x)).sum(1)
    draws = watch.predictor.draws
    offsets = draws(x) - module(x).detach()
    expected = share.sqrt()[:, None] * draws.noise.deviations[:, None]
    torch.testing.assert_close(offsets.double(), expected, rtol=0.01, atol=1e-4)


class Rescaled(Project):
    def __init__(self, scale):
        super().__init__(mlp(dropout=0))
        self.scale = scale

    def forward(self, x):
        return self.net[-1](self.scale * self.net[:-1](x))


@pytest.mark.slow
@pytest.mark.parametrize("scale", [1e-3, 1, 1e3])
def test_it_learns_at_any_scale_and_is_unsure_far_away(scale):
    watch, logged = fit_and_test(SNGP(), module=Rescaled(scale), max_epochs=20)
    assert logged["test_clean/accuracy"] > 0.85
    draws = watch.predictor.draws
    assert draws(30 * torch.randn(200, 8)).std(0).median() > 2 * draws(blobs(200, 5)[0]).std(0).median()


@pytest.mark.slow
@pytest.mark.parametrize("averaged", [False, True])
def test_the_spectral_norm_stays_bounded(averaged):
    module = Project(lr=0.1)
    fit_and_test(SNGP(bound=1.5), *[EMAWeightAveraging(decay=0.5)] * averaged, module=module, max_epochs=10)
    assert 1.2 < torch.linalg.matrix_norm(module.net[0].weight, 2) < 1.6


def test_a_layer_that_starts_above_the_bound_is_not_shrunk():
    module = Project(lr=1e-6)
    module.net[0].weight.data *= 50
    before = module.net[0].weight.detach().clone()
    trainer(SNGP()).fit(module, loader(64))
    torch.testing.assert_close(module.net[0].weight, before, rtol=0.01, atol=0.01)


def test_a_wrong_last_layer_is_refused_before_training():
    module = Project()
    module.auxiliary = nn.Linear(3, 3)
    run = trainer(SNGP(), monitor())
    with pytest.raises(HumbleError, match=r"net\.3.*SNGP\(layer="):
        run.fit(module, datamodule=Data())
    assert run.global_step == 0


def test_an_untrained_layer_is_refused():
    with pytest.raises(HumbleError, match="not been trained"):
        trainer(SNGP(), monitor()).test(Project(), datamodule=Data())
