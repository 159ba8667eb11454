"""Every method on every task and kind of batch. A new method joins by one line in ``METHODS``."""

import functools

import pytest
import torch

from humble_lightning import (
    HMC,
    SGMCMC,
    SNGP,
    SWAG,
    AdversarialTraining,
    DeepEnsemble,
    Draws,
    Laplace,
    MCDropout,
    Method,
    NetworkDraws,
    Variational,
)
from humble_lightning.conformance import CASES, check_method
from humble_lightning.conformance.cases import PROBLEMS
from humble_lightning.tasks import task_classes
from tests.helpers import monitor, trainer


class WeightNoise(Method):
    """The manual's example of a user's own method."""

    def draws(self, network, context):
        weight = network.weights["head.weight"]
        noise = torch.randn(20, *weight.shape, generator=context.generator).to(weight)
        return NetworkDraws(network, 20, {"head.weight": weight + 0.01 * noise})


METHODS = {
    "mc_dropout": functools.partial(MCDropout, 4),
    "laplace": functools.partial(Laplace, 4, prior_precision=1.0),
    "swag": functools.partial(SWAG, 4, start=0.5),
    "variational": functools.partial(Variational, samples=4),
    "adversarial_training": functools.partial(AdversarialTraining, 0.02),
    "ensemble": functools.partial(DeepEnsemble, 2),
    "weight_noise": WeightNoise,
    "sngp": functools.partial(SNGP, 4, features=64),
    "sgmcmc": functools.partial(SGMCMC, 4, cycles=1, lr=0.003),
    "hmc": functools.partial(HMC, 6, chains=1, warmup=12, steps=2),
}


def pairs():
    """The quick run gives each method one case, and the slow run all others."""
    for offset, name in enumerate(METHODS):
        for number, case in enumerate(CASES):
            quick = number == 5 * offset % len(CASES)
            yield pytest.param(name, case, id=f"{name}-{case}", marks=() if quick else pytest.mark.slow)


@pytest.mark.parametrize(("name", "case"), list(pairs()))
def test_the_contract_holds(name, case):
    check_method(METHODS[name], case)


def test_the_cases_cover_every_task_and_each_is_found_from_its_step():
    found = {}
    for case in CASES:
        watch = monitor(calibration=case.loader(16, 1))
        trainer(watch).test(case.module(), case.loader(16, 2), verbose=False)
        assert watch.results[0].summary["adapter"]["checked"]
        found.setdefault(case.problem, set()).add((watch.predictor.task.kind, watch.predictor.task.output))
    assert found.keys() == PROBLEMS.keys()
    assert found["mean_logvar"] == {("regression", "mean_logvar")}
    assert found["one_logit"] == {("classification", "logits"), ("segmentation", "logits")}
    assert found["labels"] == {("multilabel", "logits")}
    assert {kind for tasks in found.values() for kind, _ in tasks} == task_classes().keys()


class Wrapped(Draws):
    count = 1

    def __init__(self, network):
        super().__init__()
        self.inner = NetworkDraws(network)

    def forward(self, inputs):
        return self.inner(inputs)


class Centred(Wrapped):
    def forward(self, inputs):
        return (outputs := self.inner(inputs)) - outputs.mean(1, keepdim=True)


class Detached(Wrapped):
    def forward(self, inputs):
        return self.inner(inputs).detach()


class Meddling(Wrapped):
    def prepare(self, inputs):
        self.network.architecture.module.head.bias.data += 1


@pytest.mark.parametrize(
    ("draws", "promise"),
    [
        (lambda network: NetworkDraws(network, 3), "not all the same"),
        (Centred, "alone as in a batch"),
        (Detached, "true gradient"),
        (Meddling, "change nothing"),
    ],
)
def test_a_broken_method_is_told_which_promise_it_breaks(draws, promise):
    class Broken(Method):
        def draws(self, network, context):
            return draws(network)

    with pytest.raises(AssertionError, match=promise):
        check_method(Broken, CASES[0])
