"""Thumbnails of the most doubtful images and of the most confident errors."""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from humble_lightning.core.batch import Batch
from humble_lightning.core.task import Prediction, Task
from humble_lightning.core.trees import Rows, tensors_in

SIZE = 12
SIDE = 96


class _Entry(NamedTuple):
    rank: float
    position: int
    thumbnail: Tensor


class Gallery:
    """Keeps the ``SIZE`` most telling images of each kind, of all that it is offered."""

    def __init__(self) -> None:
        self.entries: dict[str, list[_Entry]] = {"deferred": [], "confidently_wrong": []}

    @staticmethod
    def images_of(batch: Batch) -> Tensor | None:
        """The batch's first input, if it is a grey or colour image for each row."""
        first = tensors_in(batch.inputs)[0] if batch.cuttable else torch.empty(0)
        return first if first.ndim == 4 and first.shape[1] in (1, 3) else None

    def offer(self, images: Tensor, positions: Tensor, prediction: Prediction, wrong: Tensor) -> None:
        """Takes those of a batch's images that rank among the first."""
        score = prediction.score.nan_to_num(nan=math.inf)
        deferred = prediction.deferred
        for name, rank, wanted in (("deferred", -score, deferred), ("confidently_wrong", score, wrong & ~deferred)):
            kept = self.entries[name]
            bar = kept[-1].rank if len(kept) == SIZE else math.inf
            rows = (wanted & (rank < bar)).nonzero()[:, 0]
            for row in rows[rank[rows].argsort(stable=True)[:SIZE]].tolist():
                kept.append(_Entry(float(rank[row]), int(positions[row]), _thumbnail(images[row])))
            _trim(kept)

    def merge(self, other: Gallery) -> None:
        """Adds another process's."""
        for name, kept in self.entries.items():
            kept += other.entries[name]
            _trim(kept)

    def captioned(self, task: Task, rows: Rows) -> dict[str, list[tuple[str, Tensor]]]:
        """For each kind that has any, the captions and thumbnails."""

        def caption(entry: _Entry) -> str:
            return task.caption(rows, int(torch.searchsorted(rows["position"], entry.position)))

        return {name: [(caption(each), each.thumbnail) for each in kept] for name, kept in self.entries.items() if kept}


def _trim(entries: list[_Entry]) -> None:
    entries[:] = sorted(entries, key=lambda entry: (entry.rank, entry.position))[:SIZE]


def _thumbnail(image: Tensor) -> Tensor:
    image = image.detach().float().nan_to_num()
    if (side := max(image.shape[1:])) > SIDE:
        image = F.adaptive_avg_pool2d(image, [max(1, length * SIDE // side) for length in image.shape[1:]])  # type: ignore[arg-type]
    # The loader may have normalised it.
    low = min(0.0, float(image.min()))
    high = max(1.0, float(image.max()))
    return ((image - low) / (high - low)).cpu()
