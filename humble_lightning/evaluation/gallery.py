"""Thumbnails of the most doubtful images and of the most confident errors."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from humble_lightning.core.inputs import Inputs, first_tensor
from humble_lightning.core.task import Prediction
from humble_lightning.evaluation.scorecards import Rows, Scorecard

SIZE = 12
SIDE = 96


class Gallery:
    def __init__(self) -> None:
        self.shelves: dict[str, list[tuple[float, int, Tensor]]] = {"deferred": [], "confidently_wrong": []}

    @staticmethod
    def suits(inputs: Inputs) -> bool:
        return (images := first_tensor(inputs)).ndim == 4 and images.shape[1] in (1, 3)

    def offer(self, inputs: Inputs, positions: Tensor, prediction: Prediction, wrong: Tensor) -> None:
        score, deferred = prediction.score.nan_to_num(nan=math.inf), prediction.deferred
        for name, rank, wanted in (("deferred", -score, deferred), ("confidently_wrong", score, wrong & ~deferred)):
            shelf = self.shelves[name]
            rows = (wanted & (rank < (shelf[-1][0] if len(shelf) == SIZE else math.inf))).nonzero()[:, 0]
            for row in rows[rank[rows].argsort(stable=True)[:SIZE]].tolist():
                shelf.append((float(rank[row]), int(positions[row]), _thumbnail(first_tensor(inputs)[row])))
            _trim(shelf)

    def merge(self, other: "Gallery") -> None:
        for name, shelf in self.shelves.items():
            shelf += other.shelves[name]
            _trim(shelf)

    def captioned(self, card: Scorecard, rows: Rows, names: list[str] | None) -> dict[str, list[tuple[str, Tensor]]]:
        def caption(position: int) -> str:
            return card.caption(rows, int(torch.searchsorted(rows["position"], position)), names)

        return {name: [(caption(at), image) for _, at, image in shelf] for name, shelf in self.shelves.items() if shelf}


def _trim(shelf: list[tuple[float, int, Tensor]]) -> None:
    shelf[:] = sorted(shelf, key=lambda entry: entry[:2])[:SIZE]


def _thumbnail(image: Tensor) -> Tensor:
    image = image.detach().float().nan_to_num()
    if (side := max(image.shape[1:])) > SIDE:
        image = F.adaptive_avg_pool2d(
            image, (max(1, image.shape[1] * SIDE // side), max(1, image.shape[2] * SIDE // side))
        )
    low, high = min(0.0, float(image.min())), max(1.0, float(image.max()))  # the loader may have normalised it
    return ((image - low) / (high - low)).cpu()
