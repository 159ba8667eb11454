"""Novelty as the free energy of the logits (Liu et al., 2020)."""

from typing import Self

import torch
from torch import Tensor

from humble_lightning.core.features import Reading
from humble_lightning.core.novelty import NoveltyScore


class Energy(NoveltyScore):
    """``-logsumexp(logits)``. A single logit ``z`` stands for ``-z / 2`` and ``z / 2``."""

    kind = "energy"
    needs_logits = True

    def __init__(self) -> None:
        super().__init__()

    @classmethod
    def fit(cls, familiar: Reading, classes: Tensor) -> Self:
        return cls()

    def forward(self, reading: Reading) -> Tensor:
        logits = reading.logits
        if logits.shape[1] == 1:
            logits = torch.cat([-logits, logits], dim=1) / 2
        return -logits.logsumexp(1)
