"""Hamiltonian Monte Carlo (Neal, 2011), with the step size found by dual averaging (Hoffman and Gelman, 2014)."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

#: Gives minus the log density at a flat position, and its gradient.
type Potential = Callable[[Tensor], tuple[float, Tensor]]

TARGET_ACCEPTANCE = 0.8
#: A trajectory whose energy rises by this much has left the region where its steps are stable.
DIVERGENCE = 1000.0
#: The masses are estimated between these shares of the warm-up.
MASS_WINDOW = (0.25, 0.7)


class Chain(NamedTuple):
    """What followed the warm-up. A rejected proposal repeats the position before it."""

    #: ``(samples, weights)``.
    positions: Tensor
    accepted: int
    divergences: int
    step_size: float


class _State(NamedTuple):
    position: Tensor
    energy: float
    gradient: Tensor


def run_chain(
    potential: Potential,
    start: Tensor,
    samples: int,
    warmup: int,
    steps: int,
    generator: torch.Generator,
    step_size: float | None = None,
) -> Chain:
    """Samples from ``exp(-potential)``.

    Args:
        potential: See ``Potential``.
        start: Of shape ``(weights,)``, on the CPU.
        samples: The number of trajectories that are kept.
        warmup: The number before them, which adapt the step size and a mass for each weight.
        steps: The most leapfrog steps of a trajectory. Each takes from half of them to all, so that none is periodic.
        generator: The source of randomness.
        step_size: A fixed one, with unit masses, in place of any adaptation.
    """
    state = _State(start, *potential(start))
    scales = torch.ones_like(start)
    adapting = step_size is None
    size = _StepSize(step_size or _first_step_size(potential, state, scales, generator))
    window_start, window_end = (round(share * warmup) for share in MASS_WINDOW)
    visited = []
    accepted = divergences = 0
    for iteration in range(warmup + samples):
        length = int(torch.randint((steps + 1) // 2, steps + 1, (), generator=generator))
        step = size.trial if iteration < warmup else size.average
        proposal, error = _trajectory(potential, state, scales * step, length, generator)
        chance = math.exp(-max(0.0, error))
        is_accepted = float(torch.rand((), generator=generator)) < chance
        state = proposal if is_accepted else state
        visited.append(state.position)
        if iteration >= warmup:
            accepted += is_accepted
            divergences += error > DIVERGENCE
        elif adapting:
            size.learn(chance)
            if iteration == window_end and window_end - window_start >= 10:
                scales = _scales(torch.stack(visited[window_start:]))
                size = _StepSize(_first_step_size(potential, state, scales, generator))
    return Chain(torch.stack(visited[warmup:]), accepted, divergences, size.average)


def _trajectory(
    potential: Potential, state: _State, steps: Tensor, length: int, generator: torch.Generator
) -> tuple[_State, float]:
    """Where it ends, and by how much the total energy rose. ``steps`` has each weight's own step size."""
    momentum = torch.randn(steps.shape, generator=generator, dtype=steps.dtype)
    before = state.energy + float(momentum @ momentum) / 2
    momentum = momentum.addcmul(steps, state.gradient, value=-0.5)
    for remaining in reversed(range(length)):
        position = state.position.addcmul(steps, momentum)
        state = _State(position, *potential(position))
        if not state.energy < before + DIVERGENCE:
            return state, math.inf
        momentum = momentum.addcmul(steps, state.gradient, value=-1 if remaining else -0.5)
    error = state.energy + float(momentum @ momentum) / 2 - before
    return state, math.inf if math.isnan(error) else error


def _first_step_size(potential: Potential, state: _State, scales: Tensor, generator: torch.Generator) -> float:
    """The largest power of two at which a single step is more likely accepted than not."""
    size = 4.0
    while size > 1e-12 and _trajectory(potential, state, scales * size, 1, generator)[1] > math.log(2):
        size /= 2
    return size


def _scales(positions: Tensor) -> Tensor:
    """Each weight's deviation, drawn towards the typical one, since a short window says little of each."""
    variances = positions.var(0)
    count = len(positions)
    return ((count * variances + 5 * variances.median()) / (count + 5)).sqrt().clamp(min=1e-12)


class _StepSize:
    """Dual averaging, with the constants of its paper."""

    def __init__(self, first: float) -> None:
        self.trial = self.average = first
        self._centre = math.log(10 * first)
        self._shortfall = 0.0
        self._count = 0

    def learn(self, acceptance: float) -> None:
        self._count += 1
        self._shortfall += (TARGET_ACCEPTANCE - acceptance - self._shortfall) / (self._count + 10)
        self.trial = math.exp(self._centre - math.sqrt(self._count) / 0.05 * self._shortfall)
        weight = self._count**-0.75
        self.average = self.trial**weight * self.average ** (1 - weight)


def split_r_hat(draws: Tensor) -> Tensor:
    """From ``(chains, samples, quantities)``: near 1 if the halves of all chains agree (Gelman et al., 2013)."""
    half = draws.shape[1] // 2
    within, total = _variances(torch.cat([draws[:, :half], draws[:, -half:]]))
    return (total / within).sqrt()


def effective_sample_size(draws: Tensor) -> Tensor:
    """From ``(chains, samples, quantities)``: how many independent samples they are worth (Geyer, 1992)."""
    chains, samples, _ = draws.shape
    within, total = _variances(draws)
    spectrum = torch.fft.rfft(draws - draws.mean(1, keepdim=True), 2 * samples, dim=1)
    covariances = torch.fft.irfft(spectrum.abs().square(), dim=1)[:, :samples].mean(0) / samples
    correlations = 1 - (within - covariances) / total
    correlations[0] = 1
    pairs = correlations[: samples // 2 * 2].unflatten(0, (-1, 2)).sum(1)
    # Beyond the first pair that is negative or that rises, they are noise.
    time = 2 * pairs.clamp(min=0).cummin(0).values.sum(0) - 1
    return chains * samples / time.clamp(min=1 / math.log10(max(10, chains * samples)))


def _variances(draws: Tensor) -> tuple[Tensor, Tensor]:
    chains, samples, _ = draws.shape
    within = draws.var(1).mean(0)
    between = draws.mean(1).var(0) if chains > 1 else 0
    return within, within * (samples - 1) / samples + between
