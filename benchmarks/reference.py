"""How close each method comes to Hamiltonian Monte Carlo, and what it costs."""

import argparse
import time

import lightning.pytorch as L
import numpy as np
import torch
from common import QUIET, Cifar, hush

from humble_lightning import (
    CSV,
    HMC,
    NPZ,
    SGMCMC,
    SNGP,
    SWAG,
    BaselineCNN,
    DeepEnsemble,
    Laplace,
    MCDropout,
    TabularMLP,
    UncertaintyMonitor,
    Variational,
    evaluate,
)
from humble_lightning.metrics import Agreement, TotalVariation

# The widths are those of the reference's ResNet-20.
RESIDUAL = {"backbone": "residual", "widths": (16, 32, 64), "hidden": 0, "dropout": 0.1}
RECIPE = {"optimizer": "sgd", "schedule": "one_cycle", "lr": 0.1, "weight_decay": 5e-4}
CIFAR_ROWS = 4000
NOISE = 0.3  # in standard deviations of the target


def fit(module, data, epochs, method):
    """Returns the core-seconds that it took. Run with one thread; an ensemble's are its members' sum."""
    L.seed_everything(0, verbose=False)
    module.reset_parameters()
    start = time.process_time()
    trainer = L.Trainer(max_epochs=epochs, callbacks=[method] if method else [], accelerator="cpu", **QUIET)
    trainer.fit(module, datamodule=data)
    return (time.process_time() - start) * getattr(method, "members", 1)


def build(module, data, method):
    start = time.process_time()
    monitor = UncertaintyMonitor(report=False)
    trainer = L.Trainer(
        callbacks=[*[method] * bool(method), monitor], accelerator="cpu", limit_predict_batches=1, **QUIET
    )
    trainer.predict(module, datamodule=data)
    return monitor.predictor, time.process_time() - start


def predictors(make_module, data, epochs, after_training, in_training):
    """Each method's name, Predictor and cost. Those that need no training share the plain fit."""
    module = make_module()
    plain_seconds = fit(module, data, epochs, None)
    for name, method in after_training.items():
        predictor, seconds = build(module, data, method)
        yield name, predictor, plain_seconds + seconds
    for name, method in in_training.items():
        module = make_module()
        fit_seconds = fit(module, data, epochs, method)
        predictor, seconds = build(module, data, method)
        yield name, predictor, fit_seconds + seconds


class KnownNoise(TabularMLP):
    """A Gaussian likelihood of a fixed width. With a predicted variance, HMC's chains do not mix in minutes."""

    def loss(self, outputs, target):
        return super().loss(outputs, target) / (2 * NOISE**2)


def concrete(table, test_rows, fold):
    data = CSV(table, "strength", test_rows=test_rows, fold=fold, validation=0, batch_size=128)
    settings = data.model_arguments() | {"hidden": (50,), "dropout": 0.05, "lr": 0.01, "schedule": "one_cycle"}
    after_training = {"HMC, long": HMC(400, warmup=200, steps=256), "HMC": HMC()}
    after_training |= {"plain": None, "MCDropout": MCDropout(), "Laplace": Laplace()}
    in_training = {
        "DeepEnsemble": DeepEnsemble(),
        "SWAG": SWAG(),
        "Variational": Variational(prior_std=1.0),
        "SNGP": SNGP(),
    }
    in_training["SGMCMC"] = SGMCMC(lr=0.003)
    reference = None
    print("| Method | Total variation | RMSE | NLL | Core-seconds |")
    for name, predictor, seconds in predictors(
        lambda: KnownNoise(variance=False, **settings), data, 200, after_training, in_training
    ):
        reference = reference or predictor
        results = evaluate(predictor, data.test_dataloader(), reference=reference)
        distance = "{:.3f} ({:.3f}–{:.3f})".format(*results.estimate("clean", "total_variation"))
        figures = f"{results['clean/rmse']:.2f} | {results['clean/nll']:.2f} | {seconds:.0f}"
        print(f"| {name} | {distance} | {figures} |", predictor.info["diagnostics"] or "", flush=True)


@torch.no_grad()
def against_stored(predictor, batches, reference):
    probs = torch.cat([predictor(images).probs for images, _ in batches])
    accuracy = (probs.argmax(1) == torch.cat([labels for _, labels in batches])).float().mean()
    cells = [f"{accuracy:.1%}"]
    for metric in (Agreement(), TotalVariation()):
        metric.update(probs, reference)
        cells.append("{:.3f} ({:.3f}–{:.3f})".format(*metric.estimate()))
    return " | ".join(cells)


def cifar(images, stored, epochs):
    data = NPZ(images, flip=True, shift=4, batch_size=128, validation=0, calibration=500)
    batches = Cifar(images).batches("test", 0, CIFAR_ROWS)
    reference = torch.from_numpy(np.load(stored)["probs"][:CIFAR_ROWS]).float()
    after_training = {"plain": None, "MCDropout": MCDropout(), "Laplace": Laplace()}
    in_training = {
        "DeepEnsemble(3)": DeepEnsemble(3),
        "SWAG(12)": SWAG(12, refresh_rows=500),
        "SGMCMC": SGMCMC(temperature=0.01, prior_precision=25, refresh_rows=500),
        "SNGP": SNGP(rows=10_000),
    }
    print("| Method | Accuracy | Agreement | Total variation | Core-minutes |")
    for name, predictor, seconds in predictors(
        lambda: BaselineCNN(**RESIDUAL, **RECIPE), data, epochs, after_training, in_training
    ):
        print(f"| {name} | {against_stored(predictor, batches, reference)} | {seconds / 60:.1f} |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--concrete", nargs=2, metavar=("CSV", "TEST_ROWS"))
    parser.add_argument("--fold", type=int, default=0)
    parser.add_argument("--cifar", nargs=2, metavar=("NPZ", "HMC_NPZ"), help="The second has the test images' probs.")
    parser.add_argument("--epochs", type=int, default=3)
    options = parser.parse_args()
    hush()
    torch.set_num_threads(1)
    if options.concrete:
        concrete(*options.concrete, options.fold)
    if options.cifar:
        cifar(*options.cifar, options.epochs)
