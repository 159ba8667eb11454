"""The rows that lie near the most doubt, where no label is near yet (uncertainty herding; Bae et al., 2025)."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from humble_lightning.core.features import read_alongside
from humble_lightning.core.predictor import Predictor
from humble_lightning.core.trees import Inputs, Rows
from humble_lightning.errors import HumbleError
from humble_lightning.evaluation.familiarity import feature_layer
from humble_lightning.selection.ranking import doubt
from humble_lightning.selection.strategy import Strategy, greedily

#: So many rows stand for the pool.
SAMPLE = 4000
MOST_ROWS = 10_000


class Coverage(Strategy):
    """Maximises the sum over the pool of each row's doubt times its likeness to the nearest row that has a label.

    Likeness is a Gaussian kernel between features of unit length. A priority sample (Duffield et al., 2007) stands for
    the pool.
    """

    name = "coverage"

    def __init__(self, predictor: Predictor, count: int) -> None:
        super().__init__(predictor, count)
        if count > MOST_ROWS:
            raise HumbleError(f"coverage selects at most {MOST_ROWS:,} rows at a time. Select more by margin.")
        self._layers: list[str | None] = []

    def describe(self, inputs: Inputs, lots: Callable[[int], Tensor]) -> Rows:
        predictor = self.predictor
        self._layers = self._layers or [feature_layer(predictor, inputs)[0]]
        mixture, reading = read_alongside(predictor.draws, self._layers[0], inputs, lambda: predictor.mixture(inputs))
        doubts = doubt(predictor, mixture).cpu().clamp(min=1e-30)
        return {"merit": doubts / lots(len(doubts)), "doubt": doubts, "features": reading.features}

    def shortlist_size(self, rows: Rows) -> int:
        return max(SAMPLE, 2 * self.count)

    def choose(self, shortlist: Rows, labelled: Rows, count: int) -> Tensor:
        features = F.normalize(shortlist["features"], eps=1e-30)
        pool = features[:SAMPLE]
        weights = shortlist["doubt"][:SAMPLE].maximum(shortlist["merit"][:SAMPLE].min()).to(pool)
        known = F.normalize(labelled["features"].nan_to_num(), eps=1e-30)
        distances = _squared_distances(features, pool)
        # The kernel is as wide as the patch of the pool that falls to each label.
        patch = min(len(pool), max(2, len(pool) // (len(known) + count)))
        width = distances[:: len(features) // 200 + 1].kthvalue(patch).values.median().clamp(min=1e-6)
        likeness = distances.div_(-width).exp_()
        covered = torch.zeros_like(weights)
        for part in known.split(SAMPLE) if len(known) else ():
            covered = covered.maximum((_squared_distances(part, pool).amin(0) / -width).exp())

        def gains(rows: Tensor) -> Tensor:
            return (likeness[rows] - covered).relu_() @ weights

        def take(row: int) -> None:
            covered.copy_(covered.maximum(likeness[row]))

        return greedily(torch.cat([gains(part) for part in torch.arange(len(features)).split(256)]), gains, take, count)


def _squared_distances(first: Tensor, second: Tensor) -> Tensor:
    return (first @ second.T).mul_(-2).add_(2).relu_()
