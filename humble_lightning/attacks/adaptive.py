"""An attack on the mixture and its gate together."""

import functools
import math
from collections.abc import Callable

import torch
from torch import Tensor

from humble_lightning.attacks.pgd import PGD, Progress
from humble_lightning.core.batch import Batch, Index
from humble_lightning.core.predictor import Predictor
from humble_lightning.core.task import Mixture
from humble_lightning.core.trees import Inputs


class AdaptivePGD(PGD):
    """Looks for inputs that are wrong and answered. It takes ``PGD``'s arguments and has no weight to tune.

    Rows that are not yet won pass through three stages, and the real gate judges each result:

    1. ``PGD`` itself, so it is never weaker than ``PGD`` with the same arguments.
    2. A climb towards each of the likeliest wrong answers, since a confident error tends to be answered.
    3. A climb that lowers the gate's score while the row is wrong, or first its novelty if that defers it, and restores
       the error when it is not.
    """

    condition = "adaptive"

    def _look(self, predictor: Predictor, inputs: Inputs) -> Mixture:
        return predictor.observe(inputs, differentiable=True)

    def _attack(self, predictor: Predictor, batch: Batch) -> Tensor:
        task = predictor.task
        with torch.no_grad():
            clean = predictor.observe(batch.inputs)
        target = task.targets(batch.target, clean)
        best = self.space(batch).clean.clone()
        wrong = task.wrong(clean, target)
        score = _doubt(predictor, clean)

        def harm(wrong: Tensor, score: Tensor) -> Tensor:
            return wrong * ((score <= predictor.threshold) & (score < math.inf))

        def attempt(stage: Callable[[Index, Batch], Tensor], wanted: Tensor) -> None:
            wanted = wanted & (harm(wrong, score) < 1)
            if not wanted.any():
                return
            rows = batch.span(wanted)
            part = batch.take(rows)
            space = self.space(part)
            found = stage(rows, part)
            with torch.no_grad():
                mixture = predictor.observe(space.inputs(found))
            now_wrong = task.wrong(mixture, target[rows])
            now_score = _doubt(predictor, mixture)
            gain = harm(now_wrong, now_score).float() - harm(wrong[rows], score[rows]).float()
            nearer = (now_wrong > 0) & ((wrong[rows] == 0) | (now_score < score[rows]))
            better = wanted[rows] & ~now_score.isnan() & ((gain > 0) | ((gain == 0) & nearer))
            best[rows] = torch.where(space.per_row(better), found, best[rows])
            score[rows] = torch.where(better, now_score, score[rows])
            wrong[rows] = torch.where(better, now_wrong, wrong[rows])

        def untargeted(rows: Index, part: Batch) -> Tensor:
            return PGD._attack(self, predictor, part)

        def towards(goal: Tensor, rows: Index, part: Batch) -> Tensor:
            space = self.space(part)
            objective = functools.partial(_evade, predictor, target[rows], goal[rows])
            return self._climb(predictor, space, self._starts(space), objective)

        def past_the_gate(rows: Index, part: Batch) -> Tensor:
            objective = functools.partial(_evade, predictor, target[rows], None)
            return self._climb(predictor, self.space(part), [best[rows].clone()], objective)

        valid = ~score.isnan()
        attempt(untargeted, valid)
        for goal in task.attack_goals(clean, target):
            attempt(functools.partial(towards, goal), valid)
        attempt(past_the_gate, valid & (wrong > 0))
        return best


def _doubt(predictor: Predictor, mixture: Mixture) -> Tensor:
    """The gate's score, or infinity for a valid row that is deferred for another reason."""
    score, _ = predictor.gate(mixture)
    return score.masked_fill(predictor.rank(score, mixture).isnan() & ~score.isnan(), math.inf)


def _evade(predictor: Predictor, target: Tensor, goal: Tensor | None, mixture: Mixture) -> Progress:
    task = predictor.task
    wrong = task.wrong(mixture, target)
    score = predictor.differentiable_score(mixture)
    flagged = torch.zeros_like(wrong, dtype=torch.bool)
    if predictor.detector is not None:
        flagged = predictor.detector.flags(mixture["novelty"])
        score = torch.where(flagged, mixture["novelty"], score)
    if wrong.dtype == torch.bool:
        hides = wrong
        wrong = wrong * (1 - flagged / 2)  # any error that passes for familiar is nearer to a win
    else:  # a row that is wrong in part can always be more so, as long as it is answered
        hides = flagged | (score > predictor.threshold)
        wrong = wrong * ~hides
    merit = torch.where(hides, -score, task.attack_loss(mixture, target))
    loss = merit if goal is None else torch.where(flagged & hides, merit, task.goal_loss(mixture, goal))
    return Progress(loss, wrong, merit)
