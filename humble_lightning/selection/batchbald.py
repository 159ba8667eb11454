"""BatchBALD (Kirsch et al., 2019): the rows whose labels together say the most about which draw is right."""

from collections.abc import Callable

import torch
from torch import Tensor

from humble_lightning.core.predictor import Predictor
from humble_lightning.core.trees import Inputs, Rows
from humble_lightning.errors import HumbleError
from humble_lightning.selection.ranking import BALD
from humble_lightning.selection.strategy import greedily
from humble_lightning.tasks.probabilities import draw_log_probs

#: The joint entropy is exact for up to this many combinations of labels. Beyond, they are an even sample.
COMBINATIONS = 1024
#: The most probabilities that the shortlist holds.
SHORTLIST_NUMBERS = 2**24


class BatchBALD(BALD):
    """A row adds at most its BALD score, so the shortlist holds those with the highest."""

    name = "batchbald"

    def __init__(self, predictor: Predictor, count: int) -> None:
        super().__init__(predictor, count)
        if predictor.task.likelihood != "categorical":
            raise HumbleError(
                f"batchbald needs one label a row, not {predictor.task.kind}. Select by bald or coverage."
            )

    def describe(self, inputs: Inputs, lots: Callable[[int], Tensor]) -> Rows:
        logs = draw_log_probs(self.predictor.draws(inputs), self.predictor.task.output)
        probs = logs.exp()
        aleatoric = -(probs * logs).sum(2).mean(0)
        merit = _entropy(probs.mean(0)) - aleatoric
        return {"merit": merit, "aleatoric": aleatoric, "probs": probs.permute(1, 2, 0)}

    def shortlist_size(self, rows: Rows) -> int:
        return max(self.count, SHORTLIST_NUMBERS // rows["probs"][0].numel())

    def choose(self, shortlist: Rows, labelled: Rows, count: int) -> Tensor:
        probs = shortlist["probs"]  # (rows, classes, draws)
        draws = probs.shape[2]
        # For each combination of the chosen rows' labels: its chance, and that of each draw given it.
        chances = probs.new_ones(1)
        posterior = probs.new_full((draws, 1), 1 / draws)

        def gains(rows: Tensor) -> Tensor:
            return _entropy(probs[rows] @ posterior) @ chances - shortlist["aleatoric"][rows]

        def take(row: int) -> None:
            nonlocal chances, posterior
            joint = ((probs[row] @ posterior) * chances).flatten()
            kept, chances = _thinned(joint)
            posterior = probs[row, kept // posterior.shape[1]].T * posterior[:, kept % posterior.shape[1]]
            posterior = posterior / posterior.sum(0)

        return greedily(shortlist["merit"], gains, take, count)


def _entropy(probs: Tensor) -> Tensor:
    """Over the second axis."""
    return -(probs.clamp(min=1e-30).log_().mul_(probs)).sum(1)


def _thinned(chances: Tensor) -> tuple[Tensor, Tensor]:
    """The places and chances of all that are possible, or of a systematic sample of them."""
    possible = (chances > 1e-20).nonzero()[:, 0]
    if len(possible) <= COMBINATIONS:
        return possible, chances[possible]
    running = chances[possible].double().cumsum(0)
    points = (torch.arange(COMBINATIONS) + 0.5) / COMBINATIONS * running[-1]
    places, counts = torch.searchsorted(running, points.double()).unique(return_counts=True)
    return possible[places], (counts / COMBINATIONS).to(chances)
