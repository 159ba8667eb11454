"""The three kinds of state that a metric needs: two counts, a few moments, or a few numbers for each row."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, override

import torch
from torch import Tensor, nn
from torchmetrics import Metric
from torchmetrics.utilities import dim_zero_cat

from humble_lightning.core.devices import has_float64
from humble_lightning.core.tensors import nan_as_largest
from humble_lightning.core.trees import to_device
from humble_lightning.errors import HumbleError
from humble_lightning.metrics.intervals import Estimate, mean_estimate, rate_estimate

#: Kept rows are joined up to this many, since a small tensor for each batch would pin the heap between the large ones.
JOINED_ROWS = 4096


class Estimator(Metric):
    """A Metric with an interval. An undefined value, such as the risk when all is deferred, is NaN."""

    is_differentiable = False
    higher_is_better: bool | None = False
    full_state_update = False

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        # A MetricCollection updates only one of the metrics whose states are equal after the first batch, whatever
        # they count. NaN equals nothing, so ours stay apart.
        self.add_state("apart", torch.tensor(math.nan), "sum")

    def compute(self) -> Tensor:
        """Returns the value as a scalar tensor."""
        return torch.tensor(self._estimate().value, device=self.device)

    def estimate(self) -> Estimate:
        """Returns the value and its 95% interval, over all processes."""
        with self.sync_context(self.dist_sync_fn, should_sync=self.sync_on_compute):
            return self._estimate()

    def _estimate(self) -> Estimate:
        raise NotImplementedError

    @override
    def _apply(self, fn: Callable[[Tensor], Tensor], exclude_state: Sequence[str] = "") -> nn.Module:
        # The sums need double precision. Where a device has none they stay here, and each batch comes to them.
        destination = fn(torch.zeros((), device=self.device)).device
        return super()._apply(fn, exclude_state) if has_float64(destination) else self

    @override
    def _wrap_update(self, update: Callable[..., None]) -> Callable[..., None]:
        @functools.wraps(update)
        def on_own_device(*args: Any, **kwargs: Any) -> None:
            if any(isinstance(each, Tensor) and each.device != self.device for each in (*args, *kwargs.values())):
                args, kwargs = to_device((args, kwargs), self.device)
            update(*args, **kwargs)

        return super()._wrap_update(on_own_device)

    @override
    def _sync_dist(self, *args: Any, **kwargs: Any) -> None:
        # Processes must send one type, and one without rows cannot know the others'. Unsyncing undoes this.
        for name, state in self.metric_state.items():
            if isinstance(state, list):
                setattr(self, name, [joined(state).to(self.device, torch.float64)])
        super()._sync_dist(*args, **kwargs)


class Rate(Estimator):
    """The share of rows for which something holds, with the interval of ``rate_estimate``."""

    #: Hits, then rows.
    counts: Tensor

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.add_state("counts", torch.zeros(2, dtype=torch.int64), "sum")

    def _add(self, hits: Tensor) -> None:
        rows = self.counts.new_tensor(hits.numel())
        self.counts = self.counts + torch.stack([hits.sum(), rows])

    @override
    def _estimate(self) -> Estimate:
        hits, rows = self.counts.tolist()
        return rate_estimate(hits, rows)


class Mean(Estimator):
    """The mean of one value a row, with the interval of ``mean_estimate``.

    NaN rows are left out and counted in ``invalid``.
    """

    #: The lowest and highest value that the interval allows for even if no row shows them.
    plausible: tuple[float, float] = (math.inf, -math.inf)
    #: The number of values, their sum, and the sum of their squares.
    moments: Tensor
    #: Minus the lowest value, and the highest, so that one maximum merges both.
    extremes: Tensor
    invalid: Tensor

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        lowest, highest = self.plausible
        self.add_state("moments", torch.zeros(3, dtype=torch.float64), "sum")
        self.add_state("extremes", torch.tensor([-lowest, highest], dtype=torch.float64), "max")
        self.add_state("invalid", torch.tensor(0), "sum")

    def _add(self, values: Tensor) -> None:
        invalid = values.isnan()
        self.invalid = self.invalid + invalid.sum()
        values = values.detach()[~invalid].double()
        if not len(values):
            return
        rows = values.new_tensor(len(values))
        self.moments = self.moments + torch.stack([rows, values.sum(), values @ values])
        self.extremes = self.extremes.maximum(torch.stack([-values.min(), values.max()]))

    @override
    def _estimate(self) -> Estimate:
        rows, total, squares = self.moments.tolist()
        minus_lowest, highest = self.extremes.tolist()
        return mean_estimate(rows, total, squares, -minus_lowest, highest)


class Ranking(Estimator):
    """A metric of the rows' order, which keeps a score and a flag for each. A NaN score ranks as the least sure."""

    scores: list[Tensor]
    flags: list[Tensor]

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.add_state("scores", [], "cat")
        self.add_state("flags", [], "cat")

    def _add(self, score: Tensor, flag: Tensor) -> None:
        if score.ndim != 1 or score.shape != flag.shape:
            raise HumbleError(f"One score and one flag a row are needed, not {score.shape} and {flag.shape}.")
        score = score.detach().double()
        if self.scores and len(self.scores[-1]) < JOINED_ROWS:
            score = torch.cat([self.scores.pop(), score])
            flag = torch.cat([self.flags.pop(), flag])
        self.scores.append(score)
        self.flags.append(flag)

    @override
    def _estimate(self) -> Estimate:
        scores = joined(self.scores)
        if not len(scores):
            return Estimate()
        flags = joined(self.flags)
        return self._rank(scores.cpu(), flags.cpu())

    def _rank(self, scores: Tensor, flags: Tensor) -> Estimate:
        raise NotImplementedError


def joined(state: list[Tensor] | Tensor) -> Tensor:
    """Returns a ``cat`` state as one tensor, which may be empty. The state is a list until it is synced."""
    if not len(state):
        return torch.empty(0)
    return dim_zero_cat(state)


def booleans(**named: Tensor) -> list[Tensor]:
    """Returns the tensors as booleans.

    Refuses what would broadcast or round silently, such as scores given for decisions. The keywords name them then.
    """
    for name, values in named.items():
        if values.dtype != torch.bool and ((values != 0) & (values != 1)).any():
            raise HumbleError(f"{name} must hold only true and false.")
    if len({values.shape for values in named.values()}) > 1:
        shapes = {name: tuple(values.shape) for name, values in named.items()}
        raise HumbleError(f"The shapes differ: {shapes}.")
    return [values.bool() for values in named.values()]


def tied_groups(scores: Tensor, flags: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Groups rows by equal scores.

    Args:
        scores: Of shape ``(rows,)``.
        flags: Booleans or numbers of shape ``(rows,)``.

    Returns:
        The distinct scores in rising order, the number of rows at each, and the sum of their flags.
    """
    scores, order = nan_as_largest(scores).sort()
    distinct, rows = scores.unique_consecutive(return_counts=True)
    last_rows = rows.cumsum(0) - 1
    flagged_so_far = flags[order].cumsum(0)[last_rows]
    flagged = flagged_so_far.diff(prepend=flagged_so_far.new_zeros(1))
    return distinct, rows, flagged
