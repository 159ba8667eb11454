"""Compares runs pair by pair on the same inputs."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

import torch
from scipy.special import stdtrit
from torch import Tensor

from humble_lightning.errors import HumbleError
from humble_lightning.evaluation.results import Results
from humble_lightning.report.tables import Section

ALPHA = 0.05
Group = list[tuple[Results, str]]


@dataclass
class Difference:
    """``first`` minus ``second``; lower is better. The intervals of a metric's pairs in one section hold together."""

    first: str
    second: str
    metric: str
    value: float
    low: float
    high: float
    #: ``methods`` where both sides have several seeds, so that training's own noise is counted; else ``checkpoints``.
    speaks_of: str

    @property
    def verdict(self) -> str:
        if math.isnan(self.value):
            return "undefined"
        if not (self.high < 0 or self.low > 0):
            return "within noise"
        better = self.first if self.high < 0 else self.second
        return f"{better} is lower" + (", over seeds" if self.speaks_of == "methods" else ", for these checkpoints")

    def as_dict(self) -> dict[str, Any]:
        return asdict(self) | {"verdict": self.verdict}


def check_same_data(runs: Sequence[Results]) -> None:
    for other in runs[1:]:
        if other.summary["data"] != runs[0].summary["data"]:
            raise HumbleError(
                f"{runs[0].name} and {other.name} were evaluated on different rows, so they cannot be paired. Test "
                "both on the same data, split and order."
            )


def differences(section: Section) -> list[Difference]:
    pairs = list(itertools.combinations(_groups(section), 2))
    results, name = section.runs[0]
    columns = results.rows[name]
    metrics = ["mse", "nll"] if "mse" in columns else ["error", "risk", "wrong_answered"]
    metrics = {"ood": ["deferral"], "worst": ["risk", "wrong_answered"]}.get(section.threat, metrics)
    return [_difference(first, second, metric, len(pairs)) for metric in metrics for first, second in pairs]


def paired_interval(
    first: Sequence[tuple[float, Tensor]], second: Sequence[tuple[float, Tensor]], alpha: float, rate: bool
) -> tuple[float, float, float]:
    """From each seed's value and its rows' influence on it. With several seeds a side, it adds Welch's term."""
    sides = [torch.tensor([value for value, _ in side], dtype=torch.float64) for side in (first, second)]
    influence = sum(i for _, i in first) / len(first) - sum(i for _, i in second) / len(second)
    assert isinstance(influence, Tensor)
    rows = len(influence)
    # Two more rows that disagree, which keeps the interval honest when hardly any do.
    terms = [(float(influence.square().sum() + 2 * rate) / rows**2, max(1, rows - 1))]
    if min(map(len, sides)) > 1:
        terms += [(float(side.var()) / len(side), len(side) - 1) for side in sides]
    value, variance = float(sides[0].mean() - sides[1].mean()), sum(term for term, _ in terms)
    if not variance > 0:
        return value, value, value
    freedom = variance**2 / sum(term**2 / degrees for term, degrees in terms)
    reach = float(stdtrit(freedom, 1 - alpha / 2)) * variance**0.5
    return value, value - reach, value + reach


def influence_of(rows: dict[str, Tensor], metric: str) -> tuple[float, Tensor]:
    """A metric, and how far each row pulls it. All of them are ratios of two means over rows."""
    answered = ~rows["deferred"]
    if metric in ("risk", "wrong_answered"):
        above = (rows["wrong"] & answered).double()
    else:
        above = (rows["deferred"] if metric == "deferral" else rows[metric]).double()
    below = (answered if metric == "risk" else ~above.isnan()).double()
    above = above.nan_to_num(posinf=math.inf)
    value = above.sum() / below.sum()
    return float(value), (above - value * below) / below.mean()


def _groups(section: Section) -> list[Group]:
    """Runs of one recipe with different seeds."""
    groups: list[Group] = []
    for results, name in section.runs:
        recipe, seed = results.summary.get("recipe"), results.summary.get("seed")
        for group in groups:
            others = [other.summary for other, _ in group]
            if recipe and all(other.get("recipe") == recipe and other.get("seed") != seed for other in others):
                group.append((results, name))
                break
        else:
            groups.append([(results, name)])
    return groups


def _difference(first: Group, second: Group, metric: str, pairs: int) -> Difference:
    sides = [[influence_of(results.rows[name], metric) for results, name in group] for group in (first, second)]
    value, low, high = paired_interval(sides[0], sides[1], ALPHA / pairs, metric not in ("mse", "nll"))
    names = [group[0][0].name + f" ({len(group)} seeds)" * (len(group) > 1) for group in (first, second)]
    if metric == "deferral":  # of unfamiliar inputs, where more is better
        metric, value, low, high = "passed", -value, -high, -low
    speaks_of = "methods" if min(len(first), len(second)) > 1 else "checkpoints"
    return Difference(names[0], names[1], metric, value, low, high, speaks_of)
