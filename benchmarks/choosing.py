"""Times BatchBALD, the novelty scores and a sampler's step beside their peers. A ratio is a time over ours."""

import contextlib
import functools
import io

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
from torchvision.models import resnet18

from humble_lightning import SGMCMC, BaselineCNN, Network, NetworkDraws, Novelty, Predictor, calibrate, select
from humble_lightning.core.features import Reading
from humble_lightning.scores.knn import NearestNeighbours
from humble_lightning.scores.mahalanobis import Mahalanobis
from humble_lightning.selection.batchbald import COMBINATIONS
from humble_lightning.tasks.classification import Classification


def batchbald(rows=4000, draws=32):
    weights = (torch.randn(10, 32) + 0.5 * torch.randn(draws, 10, 32)) / 2
    network = Network.of(nn.Sequential(nn.Linear(32, 10, bias=False)))
    predictor = Predictor(NetworkDraws(network, draws, {"0.weight": weights}), Classification())
    pool = torch.randn(rows, 32)
    predictor.draws.prepare(pool)

    def theirs():
        log_probs = predictor.draws(pool).log_softmax(2).transpose(0, 1)
        with contextlib.redirect_stderr(io.StringIO()):  # its progress bars
            return get_batchbald_batch(log_probs, 10, COMBINATIONS, torch.float32).indices

    outcomes = race(
        {"ours": lambda: select(predictor, pool.split(1000), 10, "batchbald").tolist(), "batchbald_redux": theirs}, 1
    )
    show(f"BatchBALD: 10 of {rows:,} rows, {draws} draws, {COMBINATIONS} combinations of labels", outcomes)
    ours, peer = (outcome.answer for outcome in outcomes.values())
    assert ours[:4] == peer[:4], "the exact picks differ"


def novelty_scores(rows=10_000, width=512):
    classes = torch.arange(rows) % 10
    centres = torch.randn(10, width)[classes]
    familiar = centres + torch.randn(rows, width)
    new = torch.rand(rows, 1) * centres + torch.randn(rows, width)  # from familiar to of no class
    for kind, peer in (
        (NearestNeighbours, functools.partial(KNN, None, k=5, normalize=True)),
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
def novelty_in_a_pass(name, network):
    images = torch.rand(250, 3, 32, 32)
    batches = [(images, torch.arange(250) % 10)]
    predictors = {"no novelty": calibrate(network, batches)}
    for score in ("combined", "mahalanobis"):
        training = batches * (40 if score == "combined" else 4)  # only the neighbours' time depends on their number
        predictors[score] = calibrate(network, batches, training=training, novelty=Novelty(score))
    contestants = {score: functools.partial(predictor, images) for score, predictor in predictors.items()}
    show(f"{name}: the Predictor on 250 images, with 10,000 training rows' features", race(contestants, 15))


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
    novelty_in_a_pass("The published CNN", BaselineCNN())
    novelty_in_a_pass("ResNet-18", resnet18(num_classes=10).eval())
    sampler_step()
