"""The contract of a way to choose rows, and the greedy search that some of them share."""

from collections.abc import Callable
from typing import ClassVar

import torch
from torch import Tensor

from humble_lightning.core.predictor import Predictor
from humble_lightning.core.trees import Inputs, Rows

#: How many candidates' gains are brought up to date at a time.
BLOCK = 32


class Strategy:
    """Gives each row of a stream a merit, and then chooses among those with the most. It refuses what it cannot serve.

    Args:
        predictor: What has learnt from the labels so far.
        count: How many rows are wanted.
    """

    by_name: ClassVar[dict[str, type[Strategy]]] = {}
    name: ClassVar[str]

    def __init_subclass__(cls) -> None:
        Strategy.by_name[cls.name] = cls

    def __init__(self, predictor: Predictor, count: int) -> None:
        self.predictor = predictor
        self.count = count

    def describe(self, inputs: Inputs, lots: Callable[[int], Tensor]) -> Rows:
        """Each row's ``merit``, and whatever ``choose`` needs. ``lots(rows)`` gives uniform random numbers."""
        raise NotImplementedError

    def shortlist_size(self, rows: Rows) -> int:
        """How many rows like these to keep."""
        return self.count

    def choose(self, shortlist: Rows, labelled: Rows, count: int) -> Tensor:
        """The positions of ``count`` rows in the shortlist, which is in the order of merit."""
        return torch.arange(count)


def greedily(bounds: Tensor, gains: Callable[[Tensor], Tensor], take: Callable[[int], None], count: int) -> Tensor:
    """Takes the candidate of the largest gain, ``count`` times.

    Gains only fall as more are taken, so an old one bounds the present one, and most are never computed again (Minoux,
    1978).

    Args:
        bounds: Each candidate's gain before any is taken.
        gains: The present gains of the candidates at some positions.
        take: Is told of each choice.
        count: At most the number of candidates.
    """
    bounds = bounds.clone()
    current = torch.ones(len(bounds), dtype=torch.bool)
    chosen: list[int] = []
    while len(chosen) < count:
        best = int(bounds.argmax())
        if current[best]:
            chosen.append(best)
            take(best)
            bounds[best] = -torch.inf
            current = bounds == -torch.inf
        else:
            stale = bounds.masked_fill(current, -torch.inf).topk(min(BLOCK, int((~current).sum()))).indices
            bounds[stale] = gains(stale).to(bounds)
            current[stale] = True
    return torch.tensor(chosen, dtype=torch.int64)
