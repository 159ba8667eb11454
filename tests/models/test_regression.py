import pytest
import torch
import torch.nn.functional as F
from lightning.pytorch import seed_everything
from torch.utils.data import DataLoader, TensorDataset

from humble_lightning import PGD, SWAG, AdaptivePGD, DeepEnsemble, Laplace, MCDropout, TabularMLP, Variational
from tests.helpers import Project, mlp, monitor, trainer


def noise_at(x):
    return 10 + 10 * (x > 0)


def curve(rows, seed):
    """In large units, with no data between -1 and 1."""
    generator = torch.Generator().manual_seed(seed)
    x = 4 * torch.rand(rows, 1, generator=generator) - 2
    x = x + x.sign()
    y = 1000 + 100 * (2 * x).sin() + noise_at(x) * torch.randn(rows, 1, generator=generator)
    return DataLoader(TensorDataset(x, y), batch_size=max(50, rows // 10), shuffle=seed == 0)


def fit(*methods, rows=1000, steps=600, **settings):
    seed_everything(0)
    module = TabularMLP(**{"hidden": (64, 64), "dropout": 0.0, "lr": 0.02, "schedule": "one_cycle"} | settings)
    run = trainer(*methods, watch := monitor(calibration=curve(400, 1)), max_epochs=-1, max_steps=steps)
    run.fit(module, curve(rows, 0))
    logged = run.test(module, curve(1000, 2), verbose=False)[0]
    return watch.predictor, logged


@pytest.mark.slow
def test_the_split_recovers_the_noise_and_finds_the_gap():
    seen, gap = torch.cat([torch.linspace(-2.8, -1.2, 20), torch.linspace(1.2, 2.8, 20)])[:, None], torch.zeros(1, 1)
    (few, _), (many, logged) = (fit(DeepEnsemble(4), rows=rows) for rows in (50, 2000))
    ratio = many(seen).aleatoric.sqrt() / noise_at(seen)
    assert [float(side.mean()) for side in ratio.split(20)] == pytest.approx([1, 1], abs=0.15)
    assert many(gap).epistemic > 10 * many(seen).epistemic.mean()
    assert many(seen).epistemic.mean() < few(seen).epistemic.mean() / 2
    assert logged["test_clean/answered_rmse"] < logged["test_clean/rmse"] < 18


@pytest.mark.parametrize("variance", [True, False])
@pytest.mark.parametrize("method", [MCDropout, SWAG, Laplace, lambda samples: Variational(["layers.6"], samples)])
@pytest.mark.slow
def test_every_method_gives_intervals_that_cover(method, variance):
    predictor, logged = fit(method(10), steps=200, variance=variance, dropout=0.02)
    assert logged["test_clean/interval_coverage"] == pytest.approx(0.9, abs=0.05)
    assert logged["test_clean/rmse"] < 45
    assert predictor(torch.ones(1, 1)).epistemic > 0


@pytest.mark.slow
def test_a_users_pair_of_outputs_with_two_targets_under_attack():
    class Pair(Project):
        def forward(self, x):
            return self.net(x).chunk(2, 1)

        def loss(self, batch):
            mean, log_variance = self(batch[0])
            return F.gaussian_nll_loss(mean, batch[1], log_variance.exp())

    def rows(count):
        return DataLoader(TensorDataset(x := torch.randn(count, 8), x[:, :2] + 0.2 * torch.randn(count, 2)), 50)

    attacks = [PGD(0.3, 3, bounds=None), AdaptivePGD(0.3, 3, bounds=None)]
    run = trainer(Laplace(10), watch := monitor(output="mean_logvar", attacks=attacks, report=True), max_epochs=10)
    run.fit(module := Pair(mlp(outputs=4)), rows(300), rows(300))
    logged = run.test(module, rows(300), verbose=False)[0]
    assert logged["test_clean/interval_coverage"] == pytest.approx(0.9, abs=0.05)
    assert (
        logged["test_adaptive/wrong_answered"]
        >= logged["test_pgd/wrong_answered"]
        > logged["test_clean/wrong_answered"]
    )
    assert (watch.folder / "figures" / "reliability.png").exists()


def test_scaling_comes_from_training_rows_only():
    trainer(max_epochs=1).fit(module := TabularMLP(), training := curve(100, 0), curve(100, 1))
    torch.testing.assert_close(module.target_mean, training.dataset.tensors[1].mean(0))
    torch.testing.assert_close(module.feature_std, training.dataset.tensors[0].std(0, correction=0))
