"""An attack on the mixture and its gate together."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from humble_lightning.attacks.pgd import PGD
from humble_lightning.core.inputs import Inputs, take_rows
from humble_lightning.core.predictor import Predictor
from humble_lightning.core.task import Mixture


class AdaptivePGD(PGD):
    """Looks for inputs that are wrong and answered. It takes ``PGD``'s arguments and has no weight to tune.

    Rows that are not yet won pass through three stages, and the real gate judges each result:

    1. ``PGD`` itself, so it is never weaker than ``PGD`` with the same arguments.
    2. A climb towards each of the likeliest wrong answers, since a confident error tends to be answered.
    3. A climb that lowers the gate's score while the row is wrong, and restores the error when it is not.
    """

    condition = "adaptive"

    def _attack(self, predictor: Predictor, inputs: Inputs, target: Tensor) -> Tensor:
        task, space = predictor.task, self.space(inputs)
        with torch.no_grad():
            clean = predictor.observe(inputs)
        target, best = task.targets(target, clean), space.clean.clone()
        wrong, score = task.wrong(clean, target), predictor.decide(clean).score

        def attempt(stage: Callable[[Tensor, Inputs], Tensor], rows: Tensor) -> None:
            if not (rows := rows & ~(wrong & (score <= predictor.threshold))).any():
                return
            part = take_rows(inputs, rows)
            found = stage(rows, part)
            with torch.no_grad():
                mixture = predictor.observe(self.space(part).inputs(found))
            now_wrong, now_score = task.wrong(mixture, target[rows]), predictor.decide(mixture).score
            better = now_wrong & ~now_score.isnan() & (~wrong[rows] | (now_score < score[rows]))
            improved = rows.nonzero()[better, 0]
            best[improved], wrong[improved], score[improved] = found[better], True, now_score[better]

        def untargeted(rows: Tensor, part: Inputs) -> Tensor:
            return PGD._attack(self, predictor, part, target[rows])

        def evasive(goal: Tensor | None, rows: Tensor, part: Inputs) -> Tensor:
            objective = functools.partial(_evade, predictor, target[rows], None if goal is None else goal[rows])
            own = self.space(part)
            return self._climb(predictor, own, [best[rows]] if goal is None else self._starts(own), objective)

        valid = ~score.isnan()
        attempt(untargeted, valid)
        for goal in task.attack_goals(clean, target):
            attempt(functools.partial(evasive, goal), valid)
        attempt(functools.partial(evasive, None), valid & wrong)
        return best


def _evade(
    predictor: Predictor, target: Tensor, goal: Tensor | None, mixture: Mixture
) -> tuple[Tensor, Tensor, Tensor]:
    task = predictor.task
    wrong, score = task.wrong(mixture, target), predictor.differentiable_score(mixture)
    merit = torch.where(wrong, -score, task.attack_loss(mixture, target))
    return merit if goal is None else task.goal_loss(mixture, goal), wrong, merit
