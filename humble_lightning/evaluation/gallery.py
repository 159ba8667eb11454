"""Thumbnails of the most doubtful images and of the most confident errors."""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from humble_lightning.core.batch import Batch
from humble_lightning.core.predictor import Predictor
from humble_lightning.core.task import Mixture, Task
from humble_lightning.core.trees import Rows, tensors_in

SIZE = 12
SIDE = 96


class _Entry(NamedTuple):
    rank: float
    position: int
    thumbnail: Tensor
    titles: list[str]


class Gallery:
    """Keeps the ``SIZE`` most telling images of each kind, of all that it is offered."""

    def __init__(self) -> None:
        self.entries: dict[str, list[_Entry]] = {"deferred": [], "confidently_wrong": []}

    def offer(self, predictor: Predictor, batch: Batch, mixture: Mixture, positions: Tensor) -> None:
        """Takes those of a batch's rows that rank among the first, if its first input holds images."""
        images = tensors_in(batch.inputs)[0] if batch.cuttable else torch.empty(0)
        if images.ndim < 4:
            return
        task = predictor.task
        score, deferred = predictor.gate(mixture)
        score = score.nan_to_num(nan=math.inf)
        wrong = task.wrong(mixture, batch.target)
        # The surest of the wrong rows; where each is wrong in part, those that are most so.
        worst_first = score if wrong.dtype == torch.bool else -wrong
        offers = {"deferred": (-score, deferred), "confidently_wrong": (worst_first, (wrong > 0) & ~deferred)}
        for name, (rank, wanted) in offers.items():
            kept = self.entries[name]
            bar = kept[-1].rank if len(kept) == SIZE else math.inf
            rows = (wanted & (rank < bar)).nonzero()[:, 0]
            for row in rows[rank[rows].argsort(stable=True)[:SIZE]].tolist():
                own = {key: values[row] for key, values in mixture.items()}
                if pictures := task.pictures(images[row], own, batch.target[row]):
                    kept.append(_Entry(float(rank[row]), int(positions[row]), _strip(pictures), list(pictures)))
            _trim(kept)

    def merge(self, other: Gallery) -> None:
        """Adds another process's."""
        for name, kept in self.entries.items():
            kept += other.entries[name]
            _trim(kept)

    def captioned(self, task: Task, rows: Rows) -> dict[str, list[tuple[str, Tensor]]]:
        """For each kind that has any, the captions and thumbnails."""

        def caption(entry: _Entry) -> str:
            text = task.caption(rows, int(torch.searchsorted(rows["position"], entry.position)))
            return text if len(entry.titles) == 1 else f"{', '.join(entry.titles)}\n{', '.join(text.splitlines())}"

        return {name: [(caption(each), each.thumbnail) for each in kept] for name, kept in self.entries.items() if kept}


def _trim(entries: list[_Entry]) -> None:
    entries[:] = sorted(entries, key=lambda entry: (entry.rank, entry.position))[:SIZE]


def _strip(pictures: dict[str, Tensor]) -> Tensor:
    """Side by side, at the size of the first, with a white line between them."""
    first, *others = map(_thumbnail, pictures.values())
    resized = [F.interpolate(other[None], first.shape[1:])[0] for other in others]
    lined = [F.pad(other.expand(3, -1, -1), (max(1, first.shape[2] // 32), 0), value=1) for other in resized]
    return torch.cat([first.expand(3, -1, -1), *lined], dim=2) if others else first


def _thumbnail(image: Tensor) -> Tensor:
    image = image.detach().float().nan_to_num()
    if (side := max(image.shape[1:])) > SIDE:
        image = F.adaptive_avg_pool2d(image, [max(1, length * SIDE // side) for length in image.shape[1:]])  # type: ignore[arg-type]
    # The loader may have normalised it.
    low = min(0.0, float(image.min()))
    high = max(1.0, float(image.max()))
    return ((image - low) / (high - low)).cpu()
