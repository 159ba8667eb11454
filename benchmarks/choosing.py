"""Times BatchBALD, the novelty scores and a sampler's step beside their peers. A ratio is a time over ours."""

import functools

import lightning.pytorch as L
import posteriors
import torch
import torch.nn.functional as F
from batchbald_redux.batchbald import get_batchbald_batch
from common import QUIET, hush, tuned
from pytorch_ood.detector import KNN, RMD
from timing import race, show
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from humble_lightning import SGMCMC, BaselineCNN, Network, NetworkDraws, Predictor, calibrate, select
from humble_lightning.core.features import Reading
from humble_lightning.scores.knn import NearestNeighbours
from humble_lightning.scores.mahalanobis import Mahalanobis
from humble_lightning.selection.batchbald import COMBINATIONS
from humble_lightning.tasks.classification import Classification


def batchbald(rows=10_000, draws=32):
    weights = (torch.randn(10, 32) + 0.5 * torch.randn(draws, 10, 32)) / 2
    network = Network.of(nn.Sequential(nn.Linear(32, 10, bias=False)))
    predictor = Predictor(NetworkDraws(network, draws, {"0.weight": weights}), Classification())
    pool = torch.randn(rows, 32)
    predictor.draws.prepare(pool)

    def theirs():
        log_probs = predictor.draws(pool).log_softmax(2).transpose(0, 1)
        return get_batchbald_batch(log_probs, 10, COMBINATIONS, torch.float32).indices

    outcomes = race(
        {"ours": lambda: select(predictor, pool.split(1000), 10, "batchbald").tolist(), "batchbald_redux": theirs}, 1
    )
    show(f"BatchBALD: 10 of {rows:,} rows, {draws} draws, {COMBINATIONS} combinations of labels", outcomes)
    ours, peer = (outcome.answer for outcome in outcomes.values())
    assert ours[:4] == peer[:4], "the exact picks differ"


def novelty_scores(rows=10_000, width=512):
    classes = torch.arange(rows) % 10
    familiar, new = (torch.randn(10, width)[classes] + 3 * torch.randn(rows, width) for _ in range(2))
    for kind, peer in (
        (NearestNeighbours, functools.partial(KNN, None, k=5)),
        (Mahalanobis, functools.partial(RMD, None)),
    ):
        contestants = {
            "ours": lambda kind=kind: kind.fit(Reading(familiar, familiar), classes)(Reading(new, new)),
            "pytorch-ood": lambda peer=peer: peer().fit_features(familiar, classes).predict_features(new),
        }
        outcomes = race(contestants, 3)
        show(f"{kind.kind}: fit on {rows:,} rows of {width} features, and score as many", outcomes)
        agreement = torch.corrcoef(torch.stack([outcome.answer.float().flatten() for outcome in outcomes.values()]))
        assert agreement[0, 1] > 0.9, "the scores differ"


@torch.no_grad()
def novelty_in_a_pass(rows=1000):
    images = torch.rand(rows, 3, 32, 32)
    batches = [(part, torch.arange(250) % 10) for part in images.split(250)]
    plain = calibrate(BaselineCNN(), batches)
    guarded = calibrate(plain, batches, training=batches * 10, novelty=True)
    contestants = {
        name: lambda predictor=predictor: [predictor(part) for part, _ in batches]
        for name, predictor in {"with novelty": guarded, "without": plain}.items()
    }
    show(f"The published CNN's Predictor on {rows:,} images, with 10,000 training rows' features", race(contestants, 7))


def sampler_step(steps=60):
    rows = TensorDataset(torch.rand(64 * steps, 3, 32, 32), torch.arange(64 * steps) % 10)
    batches = list(DataLoader(rows, 64))

    def fit(*callbacks):
        module = BaselineCNN(optimizer="sgd")
        L.Trainer(max_epochs=1, callbacks=list(callbacks), **QUIET).fit(module, DataLoader(batches, None))

    def theirs():
        network = tuned().train()

        def log_posterior(weights, batch):
            loss = F.cross_entropy(torch.func.functional_call(network, weights, batch[0]), batch[1])
            return -loss + posteriors.diag_normal_log_prob(weights) / len(rows), torch.empty(0)

        sampler = posteriors.sgmcmc.sghmc.build(log_posterior, 0.01, temperature=1 / len(rows))
        state = sampler.init(dict(network.named_parameters()))
        for batch in batches:
            state, _ = sampler.update(state, batch, inplace=True)

    contestants = {
        "ours, with noise in every step": lambda: fit(SGMCMC(2, start=0, exploration=0, rows=len(rows))),
        "plain SGD": fit,
        "posteriors, given our network, without Lightning": theirs,
    }
    show(f"SGHMC: {steps} steps of the published CNN", race(contestants, 3))


if __name__ == "__main__":
    hush()
    torch.manual_seed(0)
    batchbald()
    novelty_scores()
    novelty_in_a_pass()
    sampler_step()
