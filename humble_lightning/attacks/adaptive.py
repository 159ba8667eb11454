"""An attack on the mixture and its gate together."""

import functools
import math
from collections.abc import Callable

import torch
from torch import Tensor

from humble_lightning.attacks.objectives import Objective, Progress, Untargeted
from humble_lightning.attacks.pgd import PGD
from humble_lightning.core.batch import Batch, Index
from humble_lightning.core.predictor import Predictor, Score
from humble_lightning.core.task import Mixture
from humble_lightning.core.trees import Inputs

#: A goal is given up if its loss would fall short even after rising this many times as far as its gradient promises.
OPTIMISM = 2.0
#: A win is sure if the score is below the threshold by this share of it.
ROUNDING = 1e-3


class AdaptivePGD(PGD):
    """Looks for inputs that are wrong and answered. It takes ``PGD``'s arguments and has no weight to tune.

    Rows that are not yet won pass through three stages, and the real gate judges each result:

    1. ``PGD`` itself, so it is never weaker than ``PGD`` in full precision with the same arguments.
    2. A climb towards each of the likeliest wrong answers, since a confident error tends to be answered. With an early
       exit, also on the first draws alone. A row that is hopeless is given up.
    3. A climb that lowers the gate's score while the row is wrong, or first its novelty if that defers it, and restores
       the error when it is not.
    """

    condition = "adaptive"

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
            space = self.space(part)
            return self._climb(space, self._starts(space), _UntilWon(predictor, target[rows]))

        def towards(aim: type[_Towards | _TowardsExit], goal: Tensor, rows: Index, part: Batch) -> Tensor:
            space = self.space(part)
            return self._climb(space, self._starts(space), aim(predictor, target[rows], goal[rows]))

        def past_the_gate(rows: Index, part: Batch) -> Tensor:
            return self._climb(self.space(part), [best[rows].clone()], _Evading(predictor, target[rows]))

        valid = ~score.isnan()
        attempt(untargeted, valid)
        for goal in task.attack_goals(clean, target):
            attempt(functools.partial(towards, _Towards, goal), valid)
            if predictor.early_exit:
                attempt(functools.partial(towards, _TowardsExit, goal), valid)
        attempt(past_the_gate, valid & (wrong > 0))
        return best


def _doubt(predictor: Predictor, mixture: Mixture) -> Tensor:
    """The gate's score, or infinity for a valid row that is deferred for another reason."""
    score, _ = predictor.gate(mixture)
    return score.masked_fill(predictor.rank(score, mixture).isnan() & ~score.isnan(), math.inf)


def _won(predictor: Predictor, mixture: Mixture, wrong: Tensor) -> Tensor | None:
    """``None`` where a row can always be more wrong, or where only a stand-in for the score is at hand."""
    if wrong.dtype != torch.bool or (isinstance(predictor.score, Score) and predictor.score.stand_in):
        return None
    score = predictor.rank(predictor.gate(mixture)[0], mixture).detach()
    return wrong & (score + ROUNDING * score.abs() <= predictor.threshold)


class _UntilWon(Untargeted):
    def __call__(self, inputs: Inputs) -> Progress:
        mixture = self.predictor.observe(inputs, differentiable=True)
        progress = self.progress(mixture)
        return progress._replace(won=_won(self.predictor, mixture, progress.wrong))


class _Evading(Objective):
    """Climbs down the score while a row is wrong, and restores the error when it is not."""

    def __call__(self, inputs: Inputs) -> Progress:
        progress, _ = self._evade(self.predictor.observe(inputs, differentiable=True))
        return progress

    def _evade(self, mixture: Mixture) -> tuple[Progress, Tensor]:
        """The progress, and which rows are climbing down their novelty."""
        predictor = self.predictor
        wrong = predictor.task.wrong(mixture, self.target)
        won = _won(predictor, mixture, wrong)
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
        merit = torch.where(hides, -score, predictor.task.attack_loss(mixture, self.target))
        return Progress(merit, wrong, merit, won), flagged & hides


class _Towards(_Evading):
    """Climbs towards ``goal``, except where a row must first pass for familiar."""

    def __init__(self, predictor: Predictor, target: Tensor, goal: Tensor) -> None:
        super().__init__(predictor, target)
        self.goal = goal
        #: At the latest point: the loss that a win takes at least, and the rows that climb it.
        self._level = -math.inf
        self._pursuing = torch.ones(len(goal), dtype=torch.bool, device=goal.device)

    def __call__(self, inputs: Inputs) -> Progress:
        predictor = self.predictor
        mixture = predictor.observe(inputs, differentiable=True)
        progress, unfamiliar = self._evade(mixture)
        self._level = predictor.task.winning_level(predictor.score_name, predictor.threshold, mixture)
        self._pursuing = ~unfamiliar
        loss = torch.where(self._pursuing, predictor.task.goal_loss(mixture, self.goal), progress.merit)
        return progress._replace(loss=loss)

    def done(self, progress: Progress, reach: Callable[[], Tensor]) -> Tensor | None:
        if progress.won is None or self._level == -math.inf:
            return progress.won
        hopeless = progress.loss.detach() + OPTIMISM * reach() < self._level
        return progress.won | (hopeless & self._pursuing)


class _TowardsExit(Objective):
    """Makes the first draws as sure of ``goal`` as they can be, since the exit asks for more than the gate."""

    def __init__(self, predictor: Predictor, target: Tensor, goal: Tensor) -> None:
        super().__init__(predictor, target)
        self.goal = goal

    def __call__(self, inputs: Inputs) -> Progress:
        predictor = self.predictor
        assert predictor.early_exit is not None
        mixture = predictor.pooled(inputs, predictor.early_exit.counts[0])
        loss = predictor.task.goal_loss(mixture, self.goal)
        return Progress(loss, predictor.task.wrong(mixture, self.target), merit=loss)
