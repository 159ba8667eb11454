"""The evidence that a mean of bounded losses is below a level.

A gambler who bets a fixed part of their wealth on each independent ``gap = level - loss`` cannot expect to gain unless
the mean loss is below the level, so one over their wealth is a p-value (Waudby-Smith and Ramdas, 2024). Unlike
Hoeffding's bound it gains from losses that vary little, as shares of pixels and means over groups do.
"""

import math

import torch
from torch import Tensor

#: The wealth is shared between bets that suit the largest possible variance, and a quarter of it, and so on.
MULTIPLES = (1, 2, 4, 8)
ALL_IN = 0.99


def bets(level: float, samples: int, confidence: float) -> Tensor:
    """The stakes, for so many samples whose gaps are at least ``level - 1``."""
    cautious = math.sqrt(-2 * math.log1p(-confidence) / (max(1, samples) * level * (1 - level)))
    stakes = cautious * torch.tensor(MULTIPLES, dtype=torch.float64)
    return stakes.clamp(max=ALL_IN / (1 - level))


def log_gains(gaps: Tensor, stakes: Tensor) -> Tensor:
    """By how much these samples raise the logarithm of each stake's wealth."""
    return (stakes[:, None] * gaps).log1p().sum(1)


def p_value(log_wealth: Tensor) -> float:
    """From the sum of all ``log_gains``."""
    return float((math.log(len(log_wealth)) - log_wealth.logsumexp(0)).clamp(max=0).exp())


def unit_weights(units: Tensor, weights: Tensor | None = None) -> tuple[Tensor, Tensor, int]:
    """Numbers the units from 0, and scales each one's weights to a sum of 1. Returns both, and the number of units."""
    distinct, numbers = units.unique(return_inverse=True)
    weights = torch.ones(len(units), dtype=torch.float64) if weights is None else weights.double()
    return numbers, weights / numbers.bincount(weights)[numbers] if len(units) else weights, len(distinct)
