"""Stochastic-gradient Hamiltonian Monte Carlo (Chen et al., 2014) in cycles (Zhang et al., 2020).

With ``N`` rows, the gradient ``g`` of their mean loss, the prior's precision ``p`` and ``h = sqrt(lr / N)``, a step is

    velocity = momentum * velocity - h * (N * g + p * weight) + sqrt(2 * (1 - momentum) * temperature) * noise
    weight = weight + h * velocity

So ``lr`` means what it does in SGD (Wenzel et al., 2020), and without momentum this is SGLD (Welling and Teh, 2011).
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class Cycles:
    """In each cycle the step size falls along a cosine. Noise and samples begin after its ``exploration``."""

    cycles: int
    samples: int
    exploration: float

    def step_factor(self, progress: float) -> float:
        """On the step size, where ``progress`` runs from 0 to 1 over all cycles."""
        return (1 + math.cos(math.pi * self._phase(progress))) / 2

    def is_noisy(self, progress: float) -> bool:
        """Whether the cycle's exploration is over."""
        return self._phase(progress) >= self.exploration

    def samples_due(self, progress: float) -> int:
        """How many samples should have been taken by then. Those of a cycle are evenly spaced, up to its end."""
        cycle = min(int(progress * self.cycles + 1e-9), self.cycles)
        before, after = (number * self.samples // self.cycles for number in (cycle, min(cycle + 1, self.cycles)))
        sampled = max(0.0, self._phase(progress) - self.exploration) / (1 - self.exploration)
        return before + int((after - before) * sampled + 1e-9)

    def _phase(self, progress: float) -> float:
        return (progress * self.cycles + 1e-9) % 1


@torch.no_grad()
def langevin_step(
    weights: list[Tensor],
    velocities: list[Tensor],
    lr: float,
    momentum: float,
    temperature: float,
    rows: int,
    prior_precision: float,
) -> None:
    """Moves the weights, which have gradients, and their velocities in place."""
    step = math.sqrt(lr / rows)
    torch._foreach_mul_(velocities, momentum)
    torch._foreach_add_(velocities, [weight.grad for weight in weights], alpha=-step * rows)  # type: ignore[misc]
    torch._foreach_add_(velocities, weights, alpha=-step * prior_precision)
    if temperature:
        noise = [torch.randn_like(each) for each in velocities]
        torch._foreach_add_(velocities, noise, alpha=math.sqrt(2 * (1 - momentum) * temperature))
    torch._foreach_add_(weights, velocities, alpha=step)
