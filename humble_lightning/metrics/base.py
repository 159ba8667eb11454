"""The three kinds of state that a metric needs: two counts, a few moments, or a few numbers for each row."""

import math
from typing import Any

import torch
from torch import Tensor
from torchmetrics import Metric
from torchmetrics.utilities import dim_zero_cat

from humble_lightning.errors import HumbleError
from humble_lightning.metrics.intervals import Estimate, mean_estimate, rate_estimate


class Estimator(Metric):
    """A Metric with an interval. An undefined value, such as the risk when all is deferred, is NaN."""

    is_differentiable = False
    higher_is_better: bool | None = False
    full_state_update = False

    def compute(self) -> Tensor:
        return torch.tensor(self._estimate().value, device=self.device)

    def estimate(self) -> Estimate:
        """The value and its 95% interval, over all processes."""
        with self.sync_context(self.dist_sync_fn, should_sync=self.sync_on_compute):
            return self._estimate()

    def _estimate(self) -> Estimate:
        raise NotImplementedError


class Rate(Estimator):
    counts: Tensor

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.add_state("counts", torch.zeros(2, dtype=torch.int64), "sum")

    def _add(self, hits: Tensor) -> None:
        self.counts = self.counts + torch.stack([hits.sum(), self.counts.new_tensor(hits.numel())])

    def _estimate(self) -> Estimate:
        return rate_estimate(*self.counts.tolist())


class Mean(Estimator):
    """Leaves out NaN rows and counts them in ``invalid``."""

    #: Values that the interval allows for even if no row shows them.
    plausible: tuple[float, float] = (math.inf, -math.inf)
    moments: Tensor
    extremes: Tensor
    invalid: Tensor

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.add_state("moments", torch.zeros(3, dtype=torch.float64), "sum")
        self.add_state("extremes", torch.tensor([-self.plausible[0], self.plausible[1]], dtype=torch.float64), "max")
        self.add_state("invalid", torch.tensor(0), "sum")

    def _add(self, values: Tensor) -> None:
        self.invalid = self.invalid + values.isnan().sum()
        if len(values := values.detach()[~values.isnan()].double()):
            self.moments = self.moments + torch.stack([values.new_tensor(len(values)), values.sum(), values @ values])
            self.extremes = self.extremes.maximum(torch.stack([-values.min(), values.max()]))

    def _estimate(self) -> Estimate:
        (rows, total, squares), (lowest, highest) = self.moments.tolist(), self.extremes.tolist()
        return mean_estimate(rows, total, squares, -lowest, highest)


class Ranking(Estimator):
    """Keeps a score and a flag for each row. A NaN score ranks as the least sure."""

    scores: list[Tensor]
    flags: list[Tensor]

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.add_state("scores", [], "cat")
        self.add_state("flags", [], "cat")

    def _add(self, score: Tensor, flag: Tensor) -> None:
        if score.ndim != 1 or score.shape != flag.shape:
            raise HumbleError(f"One score and one flag a row are needed, not {score.shape} and {flag.shape}.")
        self.scores.append(score.detach().double())
        self.flags.append(flag)

    def _estimate(self) -> Estimate:
        if not len(self.scores) or not len(scores := dim_zero_cat(self.scores)):
            return Estimate()
        return self._rank(scores.cpu(), dim_zero_cat(self.flags).cpu().bool())

    def _rank(self, scores: Tensor, flags: Tensor) -> Estimate:
        raise NotImplementedError


def booleans(**named: Tensor) -> list[Tensor]:
    """Refuses what would broadcast or round silently, such as scores given for decisions."""
    for name, values in named.items():
        if values.dtype != torch.bool and ((values != 0) & (values != 1)).any():
            raise HumbleError(f"{name} must hold only true and false.")
    if len({values.shape for values in named.values()}) > 1:
        raise HumbleError(f"The shapes differ: { {name: tuple(values.shape) for name, values in named.items()} }.")
    return [values.bool() for values in named.values()]


def tied_groups(scores: Tensor, flags: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The distinct scores in rising order, with the number of rows and of flagged rows at each."""
    scores, order = scores.nan_to_num(nan=math.inf, posinf=math.inf, neginf=-math.inf).sort()
    values, rows = scores.unique_consecutive(return_counts=True)
    flagged = flags[order].cumsum(0)[rows.cumsum(0) - 1]
    return values, rows, flagged.diff(prepend=flagged.new_zeros(1))
