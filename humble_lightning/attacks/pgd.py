"""Projected gradient descent (Madry et al., 2018) on the whole mixture."""

import copy
import functools
from collections.abc import Callable, Iterator
from typing import Any, ClassVar, Literal

import torch
from torch import Tensor

from humble_lightning.core.gradients import Perturbed, by_rows, differentiating
from humble_lightning.core.inputs import Inputs, take_rows, to_device
from humble_lightning.core.predictor import Predictor
from humble_lightning.core.task import Mixture
from humble_lightning.errors import HumbleError, check_choice, check_count, check_positive

#: For each row: the loss to climb, whether it is wrong, and what ranks two points that are equally wrong.
Objective = Callable[[Mixture], tuple[Tensor, Tensor, Tensor]]


class PGD:
    """Pushes each input towards a wrong answer, ignoring the gate, and keeps the worst point that it visits.

    Args:
        epsilon: The budget, in the units of ``bounds``: pixels in [0, 1] by default. Text such as ``"8/255"`` works.
        steps: Gradient steps for each start.
        step_size: ``2.5 * epsilon / steps`` by default.
        norm: How the budget is measured.
        restarts: The number of starts. All but the first are random.
        random_start: Whether the first start is random too.
        bounds: The range of valid inputs, or ``None``. Inputs outside it are refused.
        mean: With ``std``, what the loader has normalised by, for each channel.
        std: See ``mean``.
        key: The input to perturb, where several are floating-point.
        rows: Under the monitor, attack only this many of the first rows.
        sweep: Further budgets for the monitor to try, with the step size in proportion.
    """

    condition: ClassVar[str] = "pgd"

    def __init__(
        self,
        epsilon: float | str,
        steps: int = 20,
        step_size: float | str | None = None,
        norm: Literal["linf", "l2"] = "linf",
        restarts: int = 1,
        random_start: bool = False,
        bounds: tuple[float, float] | None = (0.0, 1.0),
        mean: list[float] | float = 0.0,
        std: list[float] | float = 1.0,
        key: str | None = None,
        rows: int | None = None,
        sweep: list[float | str] | None = None,
    ) -> None:
        self.epsilon, self.steps = budget("epsilon", epsilon), check_count("steps", steps)
        self.step_size = 2.5 * self.epsilon / steps if step_size is None else budget("step_size", step_size)
        self.norm, self.restarts = check_choice("norm", norm, ("linf", "l2")), check_count("restarts", restarts)
        self.random_start, self.bounds, self.mean, self.std, self.key = random_start, bounds, mean, std, key
        self.rows = rows if rows is None else check_count("rows", rows)
        self.sweep = [budget("epsilon", value) for value in sweep or ()]
        for value in std if isinstance(std, list | tuple) else [std]:
            check_positive("std", value)
        if bounds is not None and not bounds[0] < bounds[1]:
            raise HumbleError(f"bounds must be (low, high), not {bounds}.")
        if bounds and norm == "linf" and (largest := max([self.epsilon, *self.sweep])) > bounds[1] - bounds[0]:
            raise HumbleError(f"epsilon {largest:g} exceeds the inputs' range {bounds}. Did you mean {largest:g}/255?")
        if self.epsilon and not self.step_size:
            raise HumbleError("step_size must be above 0.")

    def __call__(self, predictor: Predictor, inputs: Inputs, target: Tensor) -> Inputs:
        with differentiating():
            inputs, target = to_device(inputs, predictor.device), target.to(predictor.device).clone()
            whole = self.space(inputs)
            if not self.epsilon:
                return whole.inputs(whole.clean)
            values = by_rows(predictor, inputs, lambda r: self._attack(predictor, take_rows(inputs, r), target[r]))
            return whole.inputs(values)

    def space(self, inputs: Inputs) -> Perturbed:
        return Perturbed(inputs, self.bounds, self.mean, self.std, self.key)

    def prepare(self, predictor: Predictor) -> None:
        """Called by the monitor before the first batch."""

    def budgets(self) -> Iterator["PGD"]:
        """This attack, then a copy for each budget of the sweep."""
        yield self
        for epsilon in sorted(set(self.sweep) - {self.epsilon}):
            other = copy.copy(self)
            other.step_size = epsilon * (self.step_size / self.epsilon if self.epsilon else 2.5 / self.steps)
            other.epsilon, other.sweep = epsilon, []
            yield other

    def settings(self) -> dict[str, Any]:
        """What two runs must share for their results under this attack to be comparable."""
        names = ("epsilon", "norm", "steps", "step_size", "restarts", "random_start", "bounds", "mean", "std", "key")
        return {name: getattr(self, name) for name in names}

    def flat_rows(self, predictor: Predictor, inputs: Inputs, target: Tensor) -> Tensor:
        """Which rows give the attack no gradient to follow."""
        with differentiating():
            space = self.space(to_device(inputs, predictor.device))
            values = space.clean.clone().requires_grad_()
            loss = self._untargeted(predictor, target.clone(), predictor.mixture(space.inputs(values)))[0]
            return (_gradient(loss, values).flatten(1) == 0).all(1)

    def step(self, space: Perturbed, values: Tensor, gradient: Tensor) -> Tensor:
        if self.norm == "linf":
            return self._project(space, values.add(gradient.sign(), alpha=self.step_size))
        # Scaled first, since the squares of a faint gradient underflow.
        gradient = gradient / space.per_row(gradient.flatten(1).abs().amax(1)).clamp(min=1e-38)
        return self._project(space, values + self.step_size * gradient / _lengths(space, gradient))

    def _attack(self, predictor: Predictor, inputs: Inputs, target: Tensor) -> Tensor:
        space = self.space(inputs)
        return self._climb(
            predictor, space, self._starts(space), functools.partial(self._untargeted, predictor, target)
        )

    def _untargeted(self, predictor: Predictor, target: Tensor, mixture: Mixture) -> tuple[Tensor, Tensor, Tensor]:
        target = predictor.task.targets(target, mixture)
        loss = predictor.task.attack_loss(mixture, target)
        return loss, predictor.task.wrong(mixture, target), loss

    def _climb(self, predictor: Predictor, space: Perturbed, starts: list[Tensor], objective: Objective) -> Tensor:
        """The best of the clean point and all points visited."""
        best = space.clean
        best_wrong = torch.zeros(len(best), dtype=torch.bool, device=best.device)
        best_merit = torch.full((len(best),), -torch.inf, device=best.device)
        walks = [(start, self.steps) for start in starts]
        for values, steps in walks if starts[0] is space.clean else [(space.clean, 0), *walks]:
            for remaining in range(steps, -1, -1):
                tracked = values.detach().requires_grad_(remaining > 0)
                loss, wrong, merit = objective(predictor.mixture(space.inputs(tracked)))
                merit = merit.detach()
                better = (wrong > best_wrong) | ((wrong == best_wrong) & (merit > best_merit))
                better &= ~merit.isnan()  # such a row is deferred, which is no success
                best = torch.where(space.per_row(better), values, best)
                best_wrong, best_merit = wrong.where(better, best_wrong), merit.where(better, best_merit)
                if remaining:
                    values = self.step(space, values, _gradient(loss, tracked))
        return best

    def _starts(self, space: Perturbed) -> list[Tensor]:
        """All rows share their random offsets, so that a row's result does not depend on its batch."""
        starts = [] if self.random_start else [space.clean]
        generator, shape = torch.Generator().manual_seed(0), (1, *space.clean.shape[1:])
        while len(starts) < self.restarts:
            if self.norm == "linf":
                offset = 2 * torch.rand(shape, generator=generator) - 1
            else:
                offset = torch.randn(shape, generator=generator)
                offset *= torch.rand((), generator=generator) ** (1 / offset.numel()) / offset.norm()
            starts.append(self._project(space, space.clean + self.epsilon * offset.to(space.clean)))
        return starts

    def _project(self, space: Perturbed, values: Tensor) -> Tensor:
        offset = values - space.clean
        if self.norm == "linf":
            offset.clamp_(-self.epsilon, self.epsilon)
        else:
            offset *= (self.epsilon / _lengths(space, offset)).clamp(max=1)
        return space.clip(offset.add_(space.clean))


def budget(name: str, value: float | str) -> float:
    if isinstance(value, str):
        above, _, below = value.partition("/")
        try:
            value = float(above) / float(below or 1)
        except (ValueError, ZeroDivisionError):
            raise HumbleError(f"{name} must be a number or a fraction such as 8/255, not {value!r}.") from None
    return check_positive(name, value, zero=True)


def _gradient(loss: Tensor, values: Tensor) -> Tensor:
    if not loss.requires_grad:
        return torch.zeros_like(values)
    return torch.autograd.grad(loss.sum(), values, materialize_grads=True)[0].nan_to_num()


def _lengths(space: Perturbed, values: Tensor) -> Tensor:
    return space.per_row(values.flatten(1).norm(dim=1)).clamp(min=1e-12)
