"""SGMCMC and HMC on Bayesian linear regression, whose posterior is known."""

import itertools
import logging

import pytest
import torch
from lightning.pytorch import seed_everything
from lightning.pytorch.callbacks import ModelCheckpoint
from pyro.infer import MCMC, NUTS
from pyro.ops import stats
from scipy.integrate import quad
from scipy.stats import norm
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from humble_lightning import HMC, SGMCMC, HumbleError, calibrate, evaluate
from humble_lightning.methods.hmc import effective_sample_size, run_chain, split_r_hat
from humble_lightning.methods.sgmcmc import Cycles, langevin_step
from humble_lightning.metrics.reference import mixture_distances
from tests.helpers import Data, Interrupt, Project, blobs, fit_and_test, loader, mlp, monitor, same_weights, trainer

PRIOR = 20.0
OUTPUTS = 50


class Linear(Project):
    """Each output is a problem of its own with the same posterior, so that a short run gives many samples."""

    def __init__(self):
        super().__init__(nn.Linear(2, OUTPUTS, bias=False))

    def loss(self, batch):
        return (self(batch[0]) - batch[1]).square().sum(1).mean() / 2


def problem(rows, seed=0):
    generator = torch.Generator().manual_seed(seed)
    x = torch.randn(rows, 2, generator=generator)
    y = x @ torch.tensor([1.0, -2.0]) + torch.randn(rows, generator=generator)
    covariance = (x.T @ x + PRIOR * torch.eye(2)).inverse()
    return TensorDataset(x, y[:, None].expand(-1, OUTPUTS)), covariance @ x.T @ y, covariance


def assert_posterior(weights, mean, covariance, mean_slack=0.15):
    weights = weights.reshape(-1, 2)
    assert ((weights.mean(0) - mean) / covariance.diag().sqrt()).abs().max() < mean_slack
    torch.testing.assert_close(weights.var(0), covariance.diag(), rtol=0.2, atol=0)


@pytest.mark.parametrize(
    ("rows", "batch", "lr", "momentum", "temperature"),
    [
        (40, 40, 0.03, 0.9, 0.25),
        *(
            pytest.param(*each, marks=pytest.mark.slow)
            for each in [
                (40, 40, 0.1, 0, 0.25),
                (40, 20, 0.01, 0.9, 1),
                (400, 100, 0.01, 0.9, 1),
                (400, 400, 0.1, 0, 1),
            ]
        ),
    ],
)
def test_sgmcmc_recovers_it(rows, batch, lr, momentum, temperature):
    data, mean, covariance = problem(rows)
    settings = {"lr": lr, "momentum": momentum, "temperature": temperature, "prior_precision": PRIOR}
    sampler = SGMCMC(20, cycles=1, start=0, exploration=0.1, **settings)
    batches = DataLoader(data, batch, shuffle=True, collate_fn=None)
    trainer(sampler, max_epochs=-1, max_steps=1200).fit(Linear(), batches)
    assert len(sampler.kept) == 20
    # The last samples come as the step size vanishes, and are all but equal.
    assert_posterior(torch.stack([each["net.weight"] for each in sampler.kept[2:16]]), mean, temperature * covariance)


def test_a_step_without_noise_is_one_of_sgd():
    ours, theirs = (nn.Parameter(torch.ones(3)) for _ in range(2))
    velocity = torch.zeros(3)
    optimizer = torch.optim.SGD([theirs], 0.1, momentum=0.9, weight_decay=5 / 100)
    for gradient in torch.randn(5, 3):
        ours.grad = theirs.grad = gradient
        optimizer.step()
        langevin_step([ours], [velocity], 0.1, 0.9, 0, 100, 5)
    torch.testing.assert_close(ours, theirs)


@pytest.mark.parametrize(("cycles", "samples"), [(3, 12), (3, 7), (4, 2), (1, 5)])
def test_every_sample_is_taken_after_its_cycles_exploration(cycles, samples):
    schedule = Cycles(cycles, samples, 0.5)
    due = [schedule.samples_due(step / 600) for step in range(601)]
    assert (due[0], due[-1]) == (0, samples)
    for step, (before, after) in enumerate(itertools.pairwise(due)):
        assert after == before or (after == before + 1 and schedule.is_noisy(step / 600))


def test_sgmcmc_resumes_exactly_and_refreshes_batch_norm():
    def fit(*callbacks, checkpoint=None):
        seed_everything(0)
        module = Project(mlp(norm=True))
        trainer(sampler := SGMCMC(4), *callbacks, max_epochs=8).fit(module, datamodule=Data(), ckpt_path=checkpoint)
        return module, sampler

    _, unbroken = fit()
    with pytest.raises(InterruptedError):
        fit(ModelCheckpoint("kept", save_last=True), Interrupt(5))
    module, resumed = fit(checkpoint="kept/last.ckpt")
    assert all(map(same_weights, resumed.kept, unbroken.kept, strict=True))
    trainer(resumed, watch := monitor()).test(module, datamodule=Data(), verbose=False)
    means = watch.predictor.draws.arguments()["overrides"]["net.1.running_mean"]
    for sample, mean in zip(resumed.kept, means, strict=True):
        torch.testing.assert_close(mean, blobs(128, 1)[0].mean(0) @ sample["net.0.weight"].T + sample["net.0.bias"])


def test_sgmcmc_says_when_it_diverges():
    with pytest.raises(HumbleError, match="lr below 1000"):
        trainer(SGMCMC(2, lr=1000), max_epochs=60).fit(Linear(), DataLoader(problem(40)[0], 10))


def sampled(module, method, training, held_out):
    watch = monitor(training=training, calibration=held_out[0])
    return watch, trainer(method, watch).test(module, held_out[1], verbose=False)[0]


@pytest.mark.slow
@pytest.mark.parametrize(("rows", "batch"), [(40, 7), (400, 400)])
def test_hmc_recovers_it_and_logs_its_health(rows, batch):
    data, mean, covariance = problem(rows)
    held_out = [DataLoader(problem(30, seed)[0], 30) for seed in (1, 2)]
    method = HMC(120, prior_precision=PRIOR, warmup=100, steps=6)
    watch, logged = sampled(Linear(), method, DataLoader(data, batch), held_out)
    assert_posterior(watch.predictor.draws.arguments()["overrides"]["net.weight"], mean, covariance)
    assert 0.6 < logged["test_hmc/acceptance"] <= 1
    assert logged["test_hmc/r_hat"] < 1.1
    assert logged["test_hmc/effective_samples"] > 30
    assert logged["test_hmc/divergences"] == 0
    assert "HMC" not in " ".join(watch.results[0].warnings)


def test_hmc_says_when_its_chains_are_bad(caplog):
    with caplog.at_level(logging.WARNING):
        fit_and_test(HMC(16, warmup=0, steps=4, step_size=3.0))
    assert "0% of the proposals were accepted" in caplog.text
    assert "trajectories diverged" in caplog.text


def test_each_rejection_repeats_the_previous_sample():
    def potential(position):
        return float(position @ position) / 2, position.clone()

    chain = run_chain(potential, torch.zeros(3).double(), 3000, 0, 1, torch.Generator().manual_seed(0), step_size=1.5)
    assert 0.3 < chain.accepted / 3000 < 0.6
    assert int(chain.positions.diff(dim=0, prepend=torch.zeros(1, 3)).any(1).sum()) == chain.accepted
    assert float(chain.positions.var()) == pytest.approx(1, abs=0.12)


def test_the_diagnostics_are_pyros():
    draws = torch.randn(4, 500, 3).double()
    for step in range(1, 500):
        draws[:, step] += torch.tensor([0.0, 0.5, 0.9]) * draws[:, step - 1]
    torch.testing.assert_close(effective_sample_size(draws), stats.effective_sample_size(draws), rtol=0.05, atol=0)
    draws[0, :, 2] += 2
    torch.testing.assert_close(split_r_hat(draws), stats.split_gelman_rubin(draws))


@pytest.mark.slow
def test_hmc_on_one_layer_predicts_as_pyros_sampler_does():
    module = Project(mlp(dropout=0.5))
    watch, _ = sampled(module, HMC(600, layers=["net.3"], steps=16), loader(60, 1), [loader(60, 2), loader(60, 3)])
    assert list(watch.predictor.draws.arguments()["overrides"]) == ["net.3.weight", "net.3.bias"]
    x, y = blobs(60, 1)
    new = blobs(60, 3)[0]
    features, new_features = (
        nn.functional.pad(module.eval().net[:3](each).detach(), (0, 1), value=1) for each in (x, new)
    )

    def potential(values):
        return nn.functional.cross_entropy(features @ values["w"], y, reduction="sum") + values["w"].square().sum() / 2

    oracle = MCMC(
        NUTS(potential_fn=potential), 500, 100, initial_params={"w": torch.zeros(17, 3)}, disable_progbar=True
    )
    oracle.run()
    theirs = (new_features @ oracle.get_samples()["w"]).softmax(2)
    ours = watch.predictor.draws(new).softmax(2)
    assert (ours.mean(0) - theirs.mean(0)).abs().mean() < 0.01
    assert float(ours.std(0).mean()) == pytest.approx(float(theirs.std(0).mean()), rel=0.1)


def test_hmc_refuses_a_large_network_before_training():
    run = trainer(HMC(), monitor())
    with pytest.raises(HumbleError, match=r"HMC\(layers="):
        run.fit(Project(nn.Sequential(nn.Linear(8, 10_000), nn.Linear(10_000, 3))), datamodule=Data())
    assert run.global_step == 0


def test_any_predictor_is_compared_with_a_reference():
    ours, reference = (calibrate(mlp(), loader(50)) for _ in range(2))
    results = evaluate(ours, loader(100, 1), reference=reference)
    first, second = (each(blobs(100, 1)[0]).probs for each in (ours, reference))
    assert results["clean/agreement"] == pytest.approx(float((first.argmax(1) == second.argmax(1)).float().mean()))
    assert results["clean/total_variation"] == pytest.approx(float((first - second).abs().sum(1).mean() / 2))


def test_the_distance_between_mixtures_is_its_integral():
    first = (torch.tensor([[[0.0], [3.0]]]), torch.tensor([[[1.0], [0.25]]]))
    second = (torch.tensor([[[1.0]]]), torch.tensor([[[4.0]]]))
    gap = quad(lambda x: abs((norm.pdf(x) + norm.pdf(x, 3, 0.5)) / 2 - norm.pdf(x, 1, 2)), -20, 20, limit=200)[0]
    assert float(mixture_distances(first, second)) == pytest.approx(gap / 2, abs=2e-3)
