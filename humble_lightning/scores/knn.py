"""Novelty as the distance to the nearest training rows, between features of unit length (Sun et al., 2022)."""

from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor

from humble_lightning.core.features import Reading
from humble_lightning.core.novelty import NoveltyScore

MOST_NEIGHBOURS = 5
ROWS_AT_ONCE = 256


class NearestNeighbours(NoveltyScore):
    """The mean of ``1 - cosine`` over the nearest rows of a bank.

    Args:
        bank: The features of training rows, of shape ``(rows, width)`` and unit length.
    """

    kind = "knn"
    bank: Tensor

    def __init__(self, bank: Tensor) -> None:
        super().__init__()
        self.register_buffer("bank", bank)

    @classmethod
    def fit(cls, familiar: Reading, classes: Tensor) -> Self:
        return cls(F.normalize(familiar.features, eps=1e-30))

    def forward(self, reading: Reading) -> Tensor:
        features = F.normalize(reading.features.to(self.bank), eps=1e-30)
        neighbours = min(MOST_NEIGHBOURS, len(self.bank))
        parts = [features] if torch.compiler.is_exporting() else features.split(ROWS_AT_ONCE)
        return 1 - torch.cat([(part @ self.bank.T).topk(neighbours, sorted=False).values.mean(1) for part in parts])
