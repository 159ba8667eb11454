"""Novelty as the sum of several scores, since each fails on some data."""

from collections.abc import Sequence
from typing import Any, Self

import torch
from torch import Tensor, nn

from humble_lightning.core.features import Reading
from humble_lightning.core.novelty import NoveltyScore
from humble_lightning.core.trees import take_rows
from humble_lightning.scores.energy import Energy
from humble_lightning.scores.knn import NearestNeighbours
from humble_lightning.scores.mahalanobis import Mahalanobis

PARTS = (NearestNeighbours, Mahalanobis, Energy)
#: One row in so many is left out of the parts' fit, to show how widely each varies.
HELD_OUT = 10


class Combined(NoveltyScore):
    """The sum of ``parts``, each over its standard deviation on familiar rows."""

    kind = "combined"

    def __init__(self, parts: Sequence[NoveltyScore], spreads: Sequence[float]) -> None:
        super().__init__()
        self.parts = nn.ModuleList(parts)
        self.spreads = list(spreads)

    @classmethod
    def fit(cls, familiar: Reading, classes: Tensor) -> Self:
        held_out = torch.arange(len(classes)) % HELD_OUT == 0
        kinds = [kind for kind in PARTS if familiar.logits.shape[1] or not kind.needs_logits]
        rest = take_rows(familiar, ~held_out)
        parts = [kind.fit(rest, classes[~held_out]) for kind in kinds]
        return cls(parts, [float(part(take_rows(familiar, held_out)).std()) or 1.0 for part in parts])

    def forward(self, reading: Reading) -> Tensor:
        scaled = [part(reading) / spread for part, spread in zip(self.parts, self.spreads, strict=True)]
        return torch.stack(scaled).sum(0)

    def arguments(self) -> dict[str, Any]:
        return {"parts": list(self.parts)}
