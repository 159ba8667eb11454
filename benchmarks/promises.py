"""How often each promise holds in simulation, and what it costs beside MAPIE.

The model is a calibrated logit for one disease. Each trial calibrates on a new sample, and is judged on one row of each
of 100,000 other patients. The tests run the same simulation.
"""

import argparse
import functools
import math
import statistics
import time
from typing import NamedTuple

import numpy as np
import torch
from torch import nn

from humble_lightning import calibrate

POPULATION = 100_000
SEPARATION = 2.6


class Clinic(NamedTuple):
    patients: int
    rows: int | None  # of each patient, or None for 1 to 40, with more of those who are easy to judge
    prevalence: float = 0.5


CLINICS = {
    "independent rows": Clinic(2000, 1),
    "equal groups": Clinic(400, 10),
    "unequal groups": Clinic(400, None),
    "3% prevalence": Clinic(5000, 1, 0.03),
}
PROMISES = {
    "max_risk": {"max_risk": 0.05},
    "max_missed": {"max_missed": 0.1},
    "max_missed with confidence": {"max_missed": 0.1, "confidence": 0.95},
    "conformal": {"conformal": 0.9},
}


def sample(clinic, seed):
    """The logits, labels and patients of its rows. Nine tenths of a row's noise is its patient's."""
    generator = torch.Generator().manual_seed(seed)
    sick = torch.rand(clinic.patients, generator=generator) < clinic.prevalence
    ease = torch.randn(clinic.patients, generator=generator)
    sizes = (40 * torch.special.ndtr(ease) ** 3).ceil().long() if clinic.rows is None else clinic.rows
    patient = torch.arange(clinic.patients).repeat_interleave(sizes)
    noise = 0.9**0.5 * ease[patient] + 0.1**0.5 * torch.randn(len(patient), generator=generator)
    evidence = (2 * sick[patient] - 1) * (SEPARATION / 2 + noise)
    logits = SEPARATION * evidence + math.log(clinic.prevalence / (1 - clinic.prevalence))
    return logits[:, None], sick[patient].long(), patient


@functools.cache
def population(prevalence):
    return sample(Clinic(POPULATION, 1, prevalence), seed=10**6)[:2]


def aims_for(clinic, promise):
    """Calling everyone healthy has a risk of the prevalence, so the bound must be lower."""
    aims = PROMISES[promise]
    return {"max_risk": min(aims["max_risk"], clinic.prevalence / 3)} if promise == "max_risk" else aims


def trial(clinic, promise, seed, grouped=True):
    """Whether a guarantee is claimed, the true loss, and the share of rows answered or given a set of one class."""
    groups = 2 if grouped and clinic.rows != 1 else None
    predictor = calibrate(nn.Identity(), [sample(clinic, seed)], groups=groups, **aims_for(clinic, promise))
    logits, sick = population(clinic.prevalence)
    answer = predictor(logits)
    if promise == "max_risk":
        useful = ~answer.deferred
        losses = (answer.label != sick)[useful]
    elif promise == "conformal":
        useful = answer.label_set.sum(1) < 2
        losses = ~answer.label_set.gather(1, sick[:, None])
    else:
        useful = ~answer.label_set[:, 1]
        losses = useful[sick == 1]
    claimed = predictor.info["calibration"]["guaranteed"]
    return claimed, float(losses.float().mean().nan_to_num()), float(useful.float().mean())


def simulate(clinic, promise, trials, grouped=True):
    """The bound, and for each trial what ``trial`` gives."""
    claimed, losses, useful = np.array([trial(clinic, promise, seed, grouped) for seed in range(trials)]).T
    return aims_for(clinic, promise).get("max_risk", 0.1), claimed.astype(bool), losses, useful


def print_simulations(trials):
    print("| Rows | Promise | Bound | Claimed | Broken | Mean loss | Answered |")
    for name, clinic in CLINICS.items():
        for promise in PROMISES:
            bound, claimed, losses, useful = simulate(clinic, promise, trials)
            counts = f"{claimed.sum()} | {(claimed & (losses > bound)).sum()}"
            print(f"| {name} | {promise} | {bound:.0%} | {counts} | {losses.mean():.2%} | {useful.mean():.1%} |")


def probabilities(logits):
    positive = torch.as_tensor(logits).sigmoid().numpy()
    return np.hstack([1 - positive, positive])


def mapie_gate(logits, sick, max_risk):
    """Learn-then-Test on the error among answered rows. Returns a function that marks the rows that it answers."""
    from mapie.risk_control import BinaryClassificationController, BinaryRisk, abstention_rate

    def decide(probs, threshold):
        return np.where(probs.max(1) >= threshold, probs.argmax(1), np.nan)

    error = BinaryRisk(lambda true, said: said != true, lambda true, said: ~np.isnan(said), higher_is_better=False)
    grid = np.linspace(0.5, 0.995, 100)[:, None]
    controller = BinaryClassificationController(decide, error, max_risk, 0.95, abstention_rate, grid)
    best = controller.calibrate(probabilities(logits), sick.numpy()).best_predict_param
    return lambda new: probabilities(new).max(1) >= (math.inf if best is None else best[0])


def mapie_recall(logits, sick, max_missed, confidence):
    from mapie.risk_control import BinaryClassificationController

    controller = BinaryClassificationController(probabilities, "recall", 1 - max_missed, confidence)
    best = controller.calibrate(logits.numpy(), sick.numpy()).best_predict_param
    return lambda new: probabilities(new)[:, 1] < (best or 0)


def mapie_mean_recall(logits, sick, max_missed):
    """Conformal risk control. It takes only rows that have a positive label."""
    from mapie.risk_control import MultiLabelClassificationController

    controller = MultiLabelClassificationController(
        lambda rows: probabilities(rows)[:, 1:], "recall", "crc", target_level=1 - max_missed
    )
    controller.calibrate(logits[sick == 1].numpy(), sick[sick == 1, None].numpy())
    return lambda new: ~controller.predict(new.numpy())[:, 0, 0].astype(bool)


def mapie_sets(logits, sick, conformal):
    from mapie.classification import SplitConformalClassifier
    from sklearn.linear_model import LogisticRegression

    model = LogisticRegression().fit([[-1], [1]], [0, 1])
    model.coef_[:] = 1
    model.intercept_[:] = 0
    sets = SplitConformalClassifier(model, conformal).conformalize(logits.numpy(), sick.numpy())
    return lambda new: sets.predict_set(new.numpy())[1][:, :, 0].sum(1) < 2


MAPIE = {
    "max_risk": mapie_gate,
    "max_missed": mapie_mean_recall,
    "max_missed with confidence": mapie_recall,
    "conformal": mapie_sets,
}


def print_answered(trials):
    print("| Rows | Promise | Ours answers | MAPIE answers |")
    for name in ("independent rows", "3% prevalence"):
        clinic = CLINICS[name]
        logits, _ = population(clinic.prevalence)
        for promise, peer in MAPIE.items():
            fitted = (peer(*sample(clinic, seed)[:2], **aims_for(clinic, promise)) for seed in range(trials))
            theirs = np.mean([answers(logits).mean() for answers in fitted])
            print(f"| {name} | {promise} | {simulate(clinic, promise, trials)[3].mean():.2%} | {theirs:.2%} |")


def print_times(rounds=3):
    """To calibrate on some rows, and to answer for as many more."""
    print("| Promise | Rows | Ours | MAPIE | Ratio |")
    for promise, aims in PROMISES.items():
        rows = 20_000 if promise == "max_missed" else 10**6  # on a million, MAPIE takes many minutes
        logits, sick, _ = sample(Clinic(rows, 1), seed=0)
        new = sample(Clinic(rows, 1), seed=1)[0]
        times = []
        for _ in range(rounds):
            start = time.perf_counter()
            calibrate(nn.Identity(), [(logits, sick)], **aims)(new)
            middle = time.perf_counter()
            MAPIE[promise](logits, sick, **aims)(new)
            times.append((middle - start, time.perf_counter() - middle))
        ours, theirs = map(statistics.median, zip(*times, strict=True))
        print(f"| {promise} | {rows:,} | {ours:.2f} s | {theirs:.2f} s | {theirs / ours:.1f} |")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=500)
    parser.add_argument("--parts", nargs="+", default=["simulations", "answered", "times"])
    options = parser.parse_args()
    if "simulations" in options.parts:
        print_simulations(options.trials)
    if "answered" in options.parts:
        print_answered(options.trials)
    if "times" in options.parts:
        print_times()
