"""What early exits and the adaptive attack save, on five members with SWAG that it first trains on CIFAR-10."""

import argparse
import functools
from unittest import mock

import lightning.pytorch as L
import torch
from common import QUIET, Cifar, hush, plain, predictor_of, tuned
from confirm_attack import attack_batch
from timing import race, show
from torch_uncertainty.methods import deep_ensembles

from humble_lightning import (
    CIFAR10,
    NPZ,
    SWAG,
    AdaptivePGD,
    BaselineCNN,
    DeepEnsemble,
    Network,
    NetworkDraws,
    calibrate,
)
from humble_lightning.core.predictor import Predictor
from humble_lightning.core.union import unite
from humble_lightning.tasks.classification import Classification

EPSILON = 1.54 / 255
TIMED_BATCHES = 4


def train(path, epochs):
    L.seed_everything(0, verbose=False)
    options = {"flip": True, "shift": 4, "validation": 0, "calibration": 100, "calibration_from": "test"}
    module, ensemble, swag = BaselineCNN(schedule="one_cycle", lr=2e-3), DeepEnsemble(5), SWAG()
    trainer = L.Trainer(max_epochs=epochs, callbacks=[ensemble, swag], accelerator="cpu", **QUIET)
    trainer.fit(module, datamodule=NPZ(path, **options) if path else CIFAR10(**options))
    return module.eval(), [state["state_dict"] for state in ensemble.states.values()], swag


def as_modules(draws):
    modules = [BaselineCNN() for _ in range(draws.count)]
    for number, module in enumerate(modules):
        module.load_state_dict(
            {name: each[number] for name, each in draws.arguments()["overrides"].items()}, strict=False
        )
    return modules


@torch.no_grad()
def early_exit(title, draws, calibration, test):
    full, early = (
        calibrate(Predictor(draws, Classification()), calibration, early_exit=each) for each in (False, True)
    )
    contestants = {"ours, stopping early": early, "ours, with all draws": full}
    for name, make in {"as its users run it": plain, "given our network": tuned}.items():
        contestants[f"torch-uncertainty, {name}"] = deep_ensembles([make(each) for each in as_modules(draws)]).eval()

    def run(model):
        return [model(images) for images, _ in test[:TIMED_BATCHES]]

    show(title, race({name: functools.partial(run, model) for name, model in contestants.items()}, 2))
    answers = [[model(images) for images, _ in test] for model in (full, early)]
    before, after = (torch.cat([each.label.masked_fill(each.deferred, -1) for each in own]) for own in answers)
    used = torch.cat([each.draws for each in answers[1]]).float().mean()
    print(f"  {used:.2f} draws a row, and {(before != after).float().mean():.2%} of {len(before):,} decisions change")


def adaptive(predictor, images, labels):
    def ours():
        answer = predictor(AdaptivePGD(EPSILON, steps=10)(predictor, images, labels))
        return (answer.label != labels) & ~answer.deferred

    def dropping_nothing():
        with mock.patch("humble_lightning.attacks.adaptive._won", return_value=None):
            return ours()

    contestants = {"ours": ours, "ours, with every row taking every step": dropping_nothing}
    contestants["foolbox, given our network: PGD, then each class"] = lambda: attack_batch(
        predictor, images, labels, EPSILON
    )[2]
    outcomes = race(contestants, 1)
    show(f"The adaptive attack on {len(images)} images", outcomes)
    print(f"  wins: {[int(outcome.answer.sum()) for outcome in outcomes.values()]}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", help="CIFAR-10 as an .npz. Downloaded through torchvision by default.")
    parser.add_argument("--epochs", type=int, default=2)
    options = parser.parse_args()
    hush()
    module, states, swag = train(options.data, options.epochs)
    cifar = Cifar(options.data)
    calibration, test = cifar.batches("test", 0, 2000), cifar.batches("test", 2000, 4000)
    first = Network.of(module)
    members = unite([NetworkDraws(first), *(NetworkDraws(first.with_state(state)) for state in states)])
    early_exit("Prediction with 5 members, 1,000 images", members, calibration, test)
    early_exit("Prediction with 30 SWAG draws", predictor_of(module, calibration[:1], swag).draws, calibration, test)
    adaptive(calibrate(module, calibration), *test[0])
