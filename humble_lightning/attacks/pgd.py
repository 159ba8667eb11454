"""Projected gradient descent (Madry et al., 2018) on the whole mixture."""

import copy
import dataclasses
import functools
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, ClassVar, Literal

import torch
from torch import Tensor

from humble_lightning.attacks.objectives import Best, Objective, Untargeted
from humble_lightning.core.architecture import CALL_ERRORS
from humble_lightning.core.batch import Batch
from humble_lightning.core.devices import has_fast_bfloat16
from humble_lightning.core.gradients import Perturbed, by_rows, differentiating, input_gradient
from humble_lightning.core.plain import plain
from humble_lightning.core.predictor import Predictor
from humble_lightning.core.trees import Inputs
from humble_lightning.errors import HumbleError, check_choice, check_count, check_positive

# The step of the finite difference that gradients are checked against, as a share of the inputs' spread.
PROBE_STEP = 2e-3
# With fewer numbers than this in the pass of one row, bf16 saves nothing.
LARGE_FOOTPRINT = 2**15


class PGD:
    """Pushes each input towards a wrong answer, ignoring the gate, and keeps the worst point that it visits.

    Each step is ``x = project(x + step_size * direction)``, along the sign of the loss's gradient under L∞ and along
    the gradient itself under L2.

    In its methods:

    - ``predictor`` is what is attacked, on a ``batch`` of ``inputs`` and their ``target``.
    - ``space`` is the input that changes, ``values`` a point in it, and ``gradient`` the loss's there.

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
        precision: Of the gradients. ``auto`` takes bf16 for a large network on hardware that has it. The point itself
            is kept and judged in full precision.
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
        precision: Literal["auto", "bf16", "full"] = "auto",
    ) -> None:
        self.epsilon = budget("epsilon", epsilon)
        self.steps = check_count("steps", steps)
        self.step_size = 2.5 * self.epsilon / self.steps if step_size is None else budget("step_size", step_size)
        self.norm = check_choice("norm", plain(norm), ("linf", "l2"))
        self.restarts = check_count("restarts", restarts)
        self.random_start = bool(random_start)
        self.bounds = plain(bounds)
        self.mean = per_channel(mean)
        self.std = per_channel(std)
        self.key = key
        self.rows = None if rows is None else check_count("rows", rows)
        self.sweep = [budget("epsilon", value) for value in plain(sweep) or ()]
        self.precision = check_choice("precision", plain(precision), ("auto", "bf16", "full"))
        self._check_settings()

    def __call__(self, predictor: Predictor, inputs: Inputs, target: Tensor) -> Inputs:
        """Returns the attacked inputs on the predictor's device. Of a ``Batch``, it aims at the rows that count."""
        with differentiating():
            batch = batch_for(predictor, inputs, target)
            whole = self.space(batch)
            if not self.epsilon:
                return whole.inputs(whole.clean)
            return whole.inputs(by_rows(predictor, batch, functools.partial(self._attack, predictor)))

    def space(self, batch: Batch) -> Perturbed:
        """The input that this attack changes."""
        return Perturbed(batch, self.bounds, self.mean, self.std, self.key)

    def check(self, batch: Batch) -> None:
        """Refuses a kind of batch that cannot be attacked. Its values may be augmented, and are not looked at."""
        Perturbed(batch, None, self.mean, self.std, self.key)

    def prepare(self, predictor: Predictor) -> None:
        """Called by the monitor before the first batch."""

    def budgets(self) -> Iterator[PGD]:
        """This attack, then a copy for each budget of the sweep."""
        yield self
        relative_step = self.step_size / self.epsilon if self.epsilon else 2.5 / self.steps
        for epsilon in sorted(set(self.sweep) - {self.epsilon}):
            other = copy.copy(self)
            other.epsilon = epsilon
            other.step_size = epsilon * relative_step
            other.sweep = []
            yield other

    def settings(self) -> dict[str, Any]:
        """What two runs must share for their results under this attack to be comparable."""
        names = ("epsilon", "norm", "steps", "step_size", "restarts", "random_start", "bounds", "mean", "std", "key")
        return {name: getattr(self, name) for name in names}

    def masked_rows(self, predictor: Predictor, inputs: Inputs, target: Tensor) -> Tensor:
        """Which rows give the attack no gradient, or one that a finite difference contradicts."""
        with differentiating():
            batch = batch_for(predictor, inputs, target)
            space = self.space(batch)

            objective = Untargeted(predictor, batch.target)

            def loss_at(values: Tensor) -> Tensor:
                return objective(space.inputs(values)).loss

            start = space.clean.clone().requires_grad_()
            gradient = input_gradient(loss_at(start), start)
        flat = space.over_rows(gradient.abs(), "amax") == 0
        if predictor.draws.network.reference.element_size() < 4:  # too coarse for a difference
            return flat
        signs = torch.randint(2, start.shape, generator=torch.Generator().manual_seed(0)) * 2 - 1
        step = PROBE_STEP * space.clean.nan_to_num().std(correction=0) * signs.to(gradient)
        with torch.no_grad():
            measured = (loss_at(space.clean + step) - loss_at(space.clean - step)).nan_to_num() / 2
        predicted = space.over_rows(gradient * step, "sum")
        return flat | ((measured - predicted).abs() > 0.5 * measured.square().mean().sqrt() + 1e-5)

    def step(self, space: Perturbed, values: Tensor, gradient: Tensor) -> Tensor:
        """The next point, within the budget and the bounds."""
        if self.norm == "linf":
            return self._project(space, values.add(gradient.sign(), alpha=self.step_size))
        # Scaled first, since the squares of a faint gradient underflow.
        gradient = gradient / space.per_row(space.over_rows(gradient.abs(), "amax")).clamp(min=1e-38)
        return self._project(space, values + self.step_size * gradient / _lengths(space, gradient))

    def _attack(self, predictor: Predictor, batch: Batch) -> Tensor:
        """The attacked values of the one input that moves."""
        space = self.space(batch)
        exact = Untargeted(predictor, batch.target)
        if self._takes_bfloat16(predictor):
            with suppress(*CALL_ERRORS):  # the network may have an operation that lacks the type
                found = self._climb(space, self._starts(space), Untargeted(predictor, batch.target, coarse=True))
                return self._climb(space, [found], exact, steps=0)
        return self._climb(space, self._starts(space), exact)

    def _takes_bfloat16(self, predictor: Predictor) -> bool:
        if self.precision != "auto":
            return self.precision == "bf16"
        in_float32 = predictor.draws.network.reference.dtype == torch.float32
        return in_float32 and has_fast_bfloat16(predictor.device) and predictor.draws.footprint >= LARGE_FOOTPRINT

    def _climb(self, whole: Perturbed, starts: list[Tensor], aim: Objective, steps: int | None = None) -> Tensor:
        """The best of the clean point and all points visited. A row that ``aim`` is done with takes no more steps."""
        best = Best(whole)
        walks = [(start, self.steps if steps is None else steps) for start in starts]
        if starts[0] is not whole.clean:
            walks.insert(0, (whole.clean, 0))
        for values, length in walks:
            space, objective, rows = whole, aim, None
            for remaining in range(length, -1, -1):
                tracked = values.detach().requires_grad_(remaining > 0)
                progress = objective(space.inputs(tracked))
                best.offer(space, rows, values, progress)
                if not remaining:
                    break
                gradient = objective.gradient(space, progress, tracked)
                reach = functools.partial(self._reach, space, values, gradient)
                done = objective.done(progress, reach) if space.batch.cuttable else None
                values = self.step(space, values, gradient)
                if done is not None and done.any():
                    going = (~done).nonzero()[:, 0]
                    if not len(going):
                        break
                    rows = going if rows is None else rows[going]
                    space = self.space(whole.batch.take(rows))
                    objective = objective.take(going)
                    values = values[going]
        return best.values

    def _reach(self, space: Perturbed, values: Tensor, gradient: Tensor) -> Tensor:
        """By how much each row's loss could still rise within the budget, if it were linear."""
        gained = space.over_rows(gradient * (values - space.clean), "sum")
        if self.norm == "linf":
            return self.epsilon * space.over_rows(gradient.abs(), "sum") - gained
        return self.epsilon * space.over_rows(gradient.square(), "sum").sqrt() - gained

    def _starts(self, space: Perturbed) -> list[Tensor]:
        """All rows share their random offsets, so that a row's result does not depend on its batch."""
        starts = [] if self.random_start else [space.clean]
        generator = torch.Generator().manual_seed(0)
        shape = (1, *space.clean.shape[1:])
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

    def _check_settings(self) -> None:
        for value in self.std if isinstance(self.std, list | tuple) else [self.std]:
            check_positive("std", value)
        if self.epsilon and not self.step_size:
            raise HumbleError("step_size must be above 0.")
        if self.bounds is None:
            return
        low, high = self.bounds
        if not low < high:
            raise HumbleError(f"bounds must be (low, high), not {self.bounds}.")
        largest = max([self.epsilon, *self.sweep])
        if self.norm == "linf" and largest > high - low:
            raise HumbleError(
                f"epsilon {largest:g} exceeds the inputs' range {self.bounds}. Did you mean {largest:g}/255?"
            )


def batch_for(predictor: Predictor, inputs: Inputs, target: Tensor) -> Batch:
    """The batch on the predictor's device, with a target that may join a backward pass."""
    batch = inputs if isinstance(inputs, Batch) else predictor.draws.network.architecture.batch(inputs, target)
    batch = batch.to(predictor.device)
    return dataclasses.replace(batch, target=batch.target.clone())


def budget(name: str, value: float | str) -> float:
    """A number of at least 0, or text such as ``8/255``."""
    if isinstance(value, str):
        above, _, below = value.partition("/")
        try:
            value = float(above) / float(below or 1)
        except ValueError, ZeroDivisionError:
            raise HumbleError(f"{name} must be a number or a fraction such as 8/255, not {value!r}.") from None
    return check_positive(name, value, zero=True)


def per_channel(values: Any) -> Any:
    """One number, or one for each channel, as built-in values."""
    return plain(values.flatten().tolist() if isinstance(values, Tensor) else values)


def _lengths(space: Perturbed, values: Tensor) -> Tensor:
    return space.per_row(space.over_rows(values.square(), "sum").sqrt()).clamp(min=1e-12)
