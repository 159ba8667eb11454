"""What an attack climbs towards, and the best point that it has seen."""

import copy
from collections.abc import Callable
from typing import NamedTuple, Self

import torch
from torch import Tensor

from humble_lightning.core.gradients import Perturbed, input_gradient
from humble_lightning.core.predictor import Predictor
from humble_lightning.core.task import Mixture
from humble_lightning.core.trees import Inputs


class Progress(NamedTuple):
    """For each row: the loss to climb, how wrong it is, and what ranks two points that are equally wrong."""

    loss: Tensor
    wrong: Tensor
    merit: Tensor
    #: Where the attack knows the gate: whether it is wrong and answered, by more than rounding.
    won: Tensor | None = None


class Objective:
    """Maps inputs to their ``Progress``.

    Args:
        predictor: What is attacked.
        target: The rows' true targets.
    """

    def __init__(self, predictor: Predictor, target: Tensor) -> None:
        self.predictor = predictor
        self.target = target

    def __call__(self, inputs: Inputs) -> Progress:
        raise NotImplementedError

    def gradient(self, space: Perturbed, progress: Progress, values: Tensor) -> Tensor:
        """Of the loss, at the point that gave ``progress``."""
        return input_gradient(space.batch.select(progress.loss), values)

    def done(self, progress: Progress, reach: Callable[[], Tensor]) -> Tensor | None:
        """Which rows need no further step. ``reach`` gives how far each one's loss could still rise."""
        return progress.won

    def take(self, rows: Tensor) -> Self:
        """The same for some of the rows."""
        part = copy.copy(self)
        vars(part).update({name: value[rows] for name, value in vars(self).items() if isinstance(value, Tensor)})
        return part


class Untargeted(Objective):
    """Any wrong answer will do. With ``coarse``, the network runs in bf16."""

    def __init__(self, predictor: Predictor, target: Tensor, coarse: bool = False) -> None:
        super().__init__(predictor, target)
        self.coarse = coarse
        self._checked = False

    def __call__(self, inputs: Inputs) -> Progress:
        if not self.coarse:
            return self.progress(self.predictor.mixture(inputs))
        with torch.autocast(self.predictor.device.type, torch.bfloat16):
            mixture = self.predictor.pooled(inputs)
        return self.progress(mixture)

    def progress(self, mixture: Mixture) -> Progress:
        """The target is checked once, since that makes the host wait for the device."""
        task = self.predictor.task
        if not self._checked:
            self.target = task.targets(self.target, mixture)
            self._checked = True
        loss = task.attack_loss(mixture, self.target)
        return Progress(loss, task.wrong(mixture, self.target), merit=loss)

    def gradient(self, space: Perturbed, progress: Progress, values: Tensor) -> Tensor:
        """Rows whose gradient vanishes in bf16 get theirs in full precision."""
        gradient = super().gradient(space, progress, values)
        if self.coarse and (flat := space.over_rows(gradient.abs(), "amax") == 0).any():
            exact = super().gradient(space, self.progress(self.predictor.mixture(space.inputs(values))), values)
            return torch.where(space.per_row(flat), exact, gradient)
        return gradient


class Best:
    """Each row's most wrong point so far, and among equals that of the most merit."""

    def __init__(self, space: Perturbed) -> None:
        self.values = space.clean
        self.wrong = torch.zeros(space.batch.size or 0, device=space.clean.device)
        self.merit = torch.full_like(self.wrong, -torch.inf, dtype=space.clean.dtype)

    def offer(self, space: Perturbed, rows: Tensor | None, values: Tensor, progress: Progress) -> None:
        """``rows`` says which rows these are, if not all."""
        index = slice(None) if rows is None else rows
        wrong = progress.wrong.to(self.wrong)
        merit = progress.merit.detach().to(self.merit)
        if progress.won is not None:
            wrong = wrong + progress.won
        better = (wrong > self.wrong[index]) | ((wrong == self.wrong[index]) & (merit > self.merit[index]))
        better &= ~merit.isnan()  # such a row is deferred, which is no success
        if space.batch.kept is not None:  # the other nodes of a graph move along for the sake of these
            better = better | ~torch.isin(torch.arange(len(better)), space.batch.kept).to(better)
        values = torch.where(space.per_row(better), values, self.values[index])
        self.values = values if rows is None else self.values.index_copy(0, rows, values)
        self.wrong[index] = wrong.where(better, self.wrong[index])
        self.merit[index] = merit.where(better, self.merit[index])
