"""Notices that a Predictor's answers are no longer like those on its calibration rows. It needs no labels.

Calibration notes some events, such as "the score is above its upper quartile" or "the label is 3", each with a chance
that it does not exceed while nothing has changed. Half of the false alarms allowed go to those bounds being wrong,
since the calibration rows are a sample too. The alarm bets on each event, beginning anew at every row, and goes off
when its wealth passes what Ville's inequality allows for the other half.
"""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from humble_lightning.calibration.bounds import unit_weights
from humble_lightning.core.digests import digest
from humble_lightning.core.tags import Tags, lots
from humble_lightning.core.trees import Rows, take_rows
from humble_lightning.errors import HumbleError, check_fraction
from humble_lightning.files import check_version

STATE_VERSION = 1
LEVELS = (0.02, 0.1, 0.25, 0.5, 0.75, 0.9, 0.98)
REFERENCE_ROWS = 20_000
#: A field's columns are watched if it has at most this many, and so many of its commonest categories.
MOST_COLUMNS = 16
#: Values this near a threshold, relatively, count as tied with it: they may round otherwise on another device.
TIED = 1e-4
#: The bets are on an event's odds being so many times those of its bound.
ODDS = (1.4, 2.0, 4.0, 16.0)
ROWS_AT_ONCE = 512


def reference_rows(count: int, groups: Tensor | None) -> Tensor:
    """The calibration rows to describe: an independent sample, so one of each group."""
    if groups is None:
        return torch.arange(0, count, count // REFERENCE_ROWS + 1)
    order = lots(torch.arange(count), "reference").argsort()
    _, numbers = groups[order].unique(return_inverse=True)
    places = torch.zeros(int(numbers.max()) + 1, dtype=torch.int64)
    return order[places.scatter_reduce(0, numbers, torch.arange(count), "amax")][:REFERENCE_ROWS]


def describe(fields: Rows, groups: Tensor | None) -> dict[str, Any]:
    """The reference that a Predictor keeps, as plain values: a few quantiles and counts of these answers' fields."""
    count = len(fields["score"])
    ranks = sorted({min(count, max(1, round(level * (count + 1)))) for level in LEVELS})
    reference: dict[str, Any] = {"rows": count, "ranks": ranks, "quantiles": {}, "categories": {}}
    reference["largest_group"] = 1 if groups is None else int(groups.unique(return_counts=True)[1].max())
    for name, values in fields.items():
        if not values.is_floating_point():
            categories, counts = values.unique(return_counts=True)
            commonest = counts.argsort(descending=True, stable=True)[:MOST_COLUMNS]
            reference["categories"][name] = [categories[commonest].tolist(), counts[commonest].tolist()]
        elif values[0].numel() <= MOST_COLUMNS and not values.isnan().all():
            reference["quantiles"][name] = _columns(values).sort(0).values[torch.tensor(ranks) - 1].tolist()
    return reference


class DriftAlarm:
    """Goes off when a stream of answers is unlike those on the calibration rows. It keeps a fixed few numbers.

    While the inputs are independent and like the calibration rows, the chance that it ever goes off is at most
    ``false_alarms``, however long the stream and however often it is read.

    Args:
        predictor: A calibrated Predictor.
        false_alarms: That chance.

    Attributes:
        rows: How many rows, or groups, it has seen.
    """

    def __init__(self, predictor: Any, false_alarms: float = 0.01) -> None:
        self.false_alarms = check_fraction("false_alarms", false_alarms)
        if (reference := predictor.info.get("reference")) is None:
            raise HumbleError(
                "This predictor has no record of its calibration rows, as in files of version 0.1.0. It needs "
                "calibrating first: calibrate(predictor, loader), or `humble calibrate`."
            )
        self._reference = reference
        self._names, self._bounds = _events(reference, self.false_alarms / 2)
        odds = torch.tensor(ODDS, dtype=torch.float64)
        self._stakes = (odds - 1) / (1 + (odds - 1) * self._bounds[:, None])
        self.reset()

    def reset(self) -> None:
        """Starts again, with a new allowance of false alarms."""
        self.rows = 0
        self._counts = torch.zeros_like(self._bounds)
        self._log_wealth = torch.full_like(self._stakes, -math.inf)
        self._highest = 0.0

    @property
    def p_value(self) -> float:
        """At least ``false_alarms`` while it is quiet. It never rises."""
        return min(1.0, 2 * math.exp(-self._highest))

    @property
    def raised(self) -> bool:
        """Whether it has gone off. It stays so until ``reset``."""
        return self.p_value <= self.false_alarms

    @property
    def cause(self) -> str:
        """The event that speaks most for a change now."""
        return self._names[int(self._log_wealth.amax(1).argmax())]

    def update(self, answer: Any, groups: Any = None) -> None:
        """Takes what the Predictor gave for a batch.

        Args:
            answer: Its prediction.
            groups: Each row's group, all of whose rows come in this call. Without them, a Predictor that was calibrated
                with groups counts each row as a part of one as large as its largest, and so is slower to notice.
        """
        fields = {name: getattr(answer, name).detach().cpu() for name in self._watched}
        count = len(fields["score"])
        if groups is None:
            for start in range(0, count, ROWS_AT_ONCE):
                happened = self._happened(take_rows(fields, slice(start, start + ROWS_AT_ONCE)))
                self._bet(happened, weight=1 / self._reference["largest_group"])
        elif count:
            numbers, weights, samples = unit_weights(Tags.of(groups, None, count).rows["group"])
            shares = self._bounds.new_zeros(samples, len(self._bounds))
            self._bet(shares.index_add(0, numbers, self._happened(fields) * weights[:, None]), weight=1)

    def count(self, answer: Any) -> None:
        """Takes an ``answer`` in place of ``update``, for a set of inputs in an order of its own, such as by class."""
        fields = {name: getattr(answer, name).detach().cpu() for name in self._watched}
        self._counts += self._happened(fields).sum(0)
        self.rows += len(fields["score"])

    def overall_cause(self) -> str | None:
        """An event that is too common among all rows so far, in whatever order they came. Read it once, at the end."""
        if not self.rows:
            return None
        shares = (self._counts / self.rows).maximum(self._bounds)
        rest = 1 - shares
        divergence = torch.xlogy(shares, shares / self._bounds) + torch.xlogy(rest, rest / (1 - self._bounds))
        samples = self.rows / self._reference["largest_group"]
        evidence, event = (samples * divergence.nan_to_num(0)).max(0)  # Chernoff's bound
        return self._names[int(event)] if evidence > math.log(2 * len(self._bounds) / self.false_alarms) else None

    def state_dict(self) -> dict[str, Any]:
        """Plain values, from which another process goes on as this one would."""
        sums = {"counts": self._counts.tolist(), "log_wealth": self._log_wealth.tolist(), "highest": self._highest}
        return sums | {"version": STATE_VERSION, "rows": self.rows, "settings": self._settings}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Takes the ``state`` that ``state_dict`` gave."""
        check_version("The alarm's state", state.get("version"), STATE_VERSION)
        if state["settings"] != self._settings:
            raise HumbleError("The alarm's state is of another calibration, or of another rate of false alarms.")
        self.rows = state["rows"]
        self._counts = self._bounds.new_tensor(state["counts"])
        self._log_wealth = self._bounds.new_tensor(state["log_wealth"])
        self._highest = state["highest"]

    @property
    def _watched(self) -> list[str]:
        return [*self._reference["quantiles"], *self._reference["categories"]]

    @property
    def _settings(self) -> str:
        return digest([self._reference, self.false_alarms])

    def _happened(self, fields: Rows) -> Tensor:
        """Of shape ``(rows, events)``, in the order of ``_events``."""
        events = []
        for name, quantiles in self._reference["quantiles"].items():
            thresholds = torch.tensor(quantiles, dtype=torch.float64)
            slack = TIED * thresholds.abs() + 1e-30
            values = _columns(fields[name])[:, None]
            events += [(values > thresholds + slack).flatten(1), (values < thresholds - slack).flatten(1)]
        for name, (categories, _) in self._reference["categories"].items():
            is_each = fields[name][:, None] == torch.tensor(categories)
            events += [is_each, ~is_each, ~is_each.any(1, keepdim=True)]
        return torch.cat(events, dim=1)

    def _bet(self, happened: Tensor, weight: float) -> None:
        gains = weight * (self._stakes * (happened.double() - self._bounds)[:, :, None]).log1p()
        total = gains.cumsum(0)
        # The shares of the wealth that begin at each row sum to 1, and fall so slowly that a late change is found too.
        times = self.rows + torch.arange(len(happened), dtype=torch.float64)
        shares = 1 / (times + 2).log2() - 1 / (times + 3).log2()
        entering = shares.log()[:, None, None] - (total - gains)
        wealth = total + torch.cat([self._log_wealth[None], entering]).logcumsumexp(0)[1:]
        mean = wealth.flatten(1).logsumexp(1) - math.log(self._stakes.numel())
        self._highest = max(self._highest, float(mean.max()))
        self._log_wealth = wealth[-1]
        self._counts += happened.sum(0)
        self.rows += len(happened)


def _columns(values: Tensor) -> Tensor:
    """What is not finite counts as extreme."""
    largest = torch.finfo(torch.float32).max
    return values.reshape(len(values), -1).double().nan_to_num(largest, largest, -largest)


def _events(reference: dict[str, Any], error: float) -> tuple[list[str], Tensor]:
    """Each event in words, and a bound on its chance. With a chance of at most ``error``, any bound is too low."""
    from scipy.special import betaincinv

    rows = reference["rows"]
    seen: list[tuple[str, int]] = []
    for name, quantiles in reference["quantiles"].items():
        width = len(quantiles[0])
        columns = [name] if width == 1 else [f"{name}[{column}]" for column in range(width)]
        seen += [(f"{column} is higher", rows - rank) for rank in reference["ranks"] for column in columns]
        seen += [(f"{column} is lower", rank - 1) for rank in reference["ranks"] for column in columns]
    for name, (categories, counts) in reference["categories"].items():
        pairs = list(zip(categories, counts, strict=True))
        seen += [(f"{name} is more often {category}", count) for category, count in pairs]
        seen += [(f"{name} is less often {category}", rows - count) for category, count in pairs]
        seen.append((f"{name} takes values that were rare or absent", rows - sum(counts)))
    names, counts = zip(*seen, strict=True)
    level = 1 - error / len(seen)
    bounds = [float(betaincinv(count + 1, rows - count, level)) if count < rows else 1.0 for count in counts]
    return list(names), torch.tensor(bounds, dtype=torch.float64)
