"""Gives a Predictor its rule for stopping early, before its sets and its gate are fitted."""

import math

import torch

from humble_lightning.calibration.exits import LEAST_ROWS, exit_bounds
from humble_lightning.calibration.gate import deferral_threshold
from humble_lightning.core.early_exit import STAGED, EarlyExit
from humble_lightning.core.predictor import Predictor, Score
from humble_lightning.core.task import Mixture, Task
from humble_lightning.core.trees import Rows
from humble_lightning.errors import HumbleError

#: Under a bound on the risk, the gate will answer between so many of the rows that the tuning rows allow, and all.
CAUTION = 0.6


def check_exit(task: Task, score: str | Score | None) -> None:
    """Refuses what no first draws can settle."""
    if task.likelihood != "categorical" or isinstance(score, Score):
        raise HumbleError("early_exit needs one label a row, and a score of the draws' outputs such as confidence.")


def start_exit(predictor: Predictor) -> list[str]:
    """Makes the Predictor keep every stage's mixture, if it is to stop early. Returns notes for the user."""
    if not predictor.aims.early_exit:
        return []
    check_exit(predictor.task, predictor.score)
    if len(counts := predictor.draws.stages()) < 2:
        return ["No row stops early: the draws share most of their work, so all cost little more than one."]
    predictor.early_exit = EarlyExit(counts)
    return []


def fit_exit(predictor: Predictor, tuning: Rows) -> list[str]:
    """From rows that hold every stage's mixture. Returns notes for the user."""
    if (rule := predictor.early_exit) is None:
        return []
    if len(tuning["target"]) < LEAST_ROWS:
        predictor.early_exit = None
        return [
            f"No row stops early: the rule needs {LEAST_ROWS} rows to be fitted on, and has {len(tuning['target'])}."
        ]
    task = predictor.task
    stages = _stages(tuning, rule)
    scores = torch.stack([task.score(predictor.score_name, stage) for stage in stages], dim=1)
    labels = torch.stack([task.predict(stage, scores[:, 0], scores[:, 0].isnan()).label for stage in stages], dim=1)
    rule.low, rule.high = exit_bounds(scores, labels == labels[:, -1:], *_likely_thresholds(predictor, tuning))
    return []


def as_it_runs(predictor: Predictor, rows: Rows) -> Rows:
    """Each row with the mixture at which it stops, in place of all stages'."""
    plain = {name: values for name, values in rows.items() if not name.startswith(STAGED)}
    if (rule := predictor.early_exit) is None:
        return plain
    return plain | rule.first_settled(_stages(rows, rule), predictor.task, predictor.score_name)


def _stages(rows: Rows, rule: EarlyExit) -> list[Mixture]:
    staged = {name.removeprefix(STAGED): values for name, values in rows.items() if name.startswith(STAGED)}
    return [{name: values[:, stage] for name, values in staged.items()} for stage in range(len(rule.counts))]


def _likely_thresholds(predictor: Predictor, rows: Rows) -> tuple[float, float]:
    aims = predictor.aims
    scores = predictor.task.score(predictor.score_name, rows)
    if aims.deferral_cost is not None:
        return aims.deferral_cost, aims.deferral_cost
    if aims.max_risk is None:
        return (threshold := deferral_threshold(scores, aims.share)), threshold
    wrong = predictor.task.outcomes(rows)["wrong"][scores.argsort()]
    within = wrong.cumsum(0) <= aims.max_risk * torch.arange(1, len(wrong) + 1)
    answered = float(within.double().mean())
    return deferral_threshold(scores, 1 - CAUTION * answered), math.inf
