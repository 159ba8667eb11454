"""Attacks a tested CIFAR-10 predictor with foolbox, on the rows of its own adaptive attack. The real gate judges."""

import argparse
from pathlib import Path

import foolbox
import torch
from torch import nn

from humble_lightning import CIFAR10, NPZ, load_predictor
from humble_lightning.core.batch import Batch
from humble_lightning.evaluation.results import Results, write_json

BATCH = 125


class LogProbs(nn.Module):
    def __init__(self, predictor):
        super().__init__()
        self.predictor = predictor

    def forward(self, images):
        return self.predictor(images).log_probs


def attack_batch(predictor, images, labels, epsilon):
    """Which rows end up wrong, and which wrong and answered: after PGD, then also after PGD towards each class."""
    model = foolbox.PyTorchModel(LogProbs(predictor).eval(), (0, 1), device="cpu")
    wrong, won = torch.zeros(2, len(labels), dtype=torch.bool)

    def judge(rows, attacked):
        assert (attacked - images[rows]).abs().max() <= epsilon + 1e-6
        with torch.no_grad():
            answer = predictor(attacked)
        wrong[rows] |= answer.label != labels[rows]
        won[rows] |= (answer.label != labels[rows]) & ~answer.deferred

    def attempt(steps, criterion):
        if (rows := ~won).any():
            attack = foolbox.attacks.LinfPGD(rel_stepsize=max(0.1, 2.5 / steps), steps=steps, random_start=True)
            judge(rows, attack(model, images[rows], criterion(rows), epsilons=epsilon)[1])

    judge(~won, images)
    attempt(50, lambda rows: foolbox.criteria.Misclassification(labels[rows]))
    untargeted = won.clone()
    for offset in range(1, 10):
        attempt(15, lambda rows, k=offset: foolbox.criteria.TargetedMisclassification((labels[rows] + k) % 10))
    return wrong, untargeted, won


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path, help="A folder with one test's results.json and predictor.pt below it.")
    parser.add_argument("--data", help="CIFAR-10 as an .npz. Downloaded through torchvision by default.")
    parser.add_argument("--output", type=Path, required=True, help="The JSON file to write.")
    options = parser.parse_args()
    results = Results.load(options.run)
    ours, epsilon = results.rows["adaptive"], results.conditions["adaptive"]["settings"]["epsilon"]
    split = {"calibration": 2000, "calibration_from": "test", "eval_batch_size": len(ours["wrong"])}
    images, labels = next(iter((NPZ(options.data, **split) if options.data else CIFAR10(**split)).test_dataloader()))
    assert torch.equal(Batch.of(images).fingerprints(), ours["fingerprint"]), "These are not the rows that were tested."
    predictor = load_predictor(results.folder / "predictor.pt")
    torch.manual_seed(0)
    parts = [
        attack_batch(predictor, *batch, epsilon) for batch in zip(images.split(BATCH), labels.split(BATCH), strict=True)
    ]
    wrong, untargeted, won = map(torch.cat, zip(*parts, strict=True))
    own = ours["wrong"] & ~ours["deferred"]
    outcomes = {"wrong": wrong, "untargeted": untargeted, "foolbox": won, "ours": own, "either": won | own}
    counts = {name: int(rows.sum()) for name, rows in outcomes.items()}
    print(counts)
    write_json(
        options.output, {"run": results.name, "foolbox": foolbox.__version__, "rows": len(own), "counts": counts}
    )
