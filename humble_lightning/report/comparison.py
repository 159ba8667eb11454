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
from humble_lightning.report import wording
from humble_lightning.report.tables import Section

ALPHA = 0.05

#: The runs of one recipe with different seeds, each with its own name for the condition.
type Group = list[tuple[Results, str]]
#: A metric's value, and each row's influence on it, of shape ``(rows,)``.
type Linearised = tuple[float, Tensor]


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
        """Which side is lower, if the interval excludes 0, and how far that finding reaches."""
        if math.isnan(self.value):
            return "undefined"
        if self.high < 0:
            lower = self.first
        elif self.low > 0:
            lower = self.second
        else:
            return "within noise"
        if self.speaks_of == "methods":
            return f"{lower} is lower, over seeds"
        return f"{lower} is lower, for these checkpoints"

    def reversed(self) -> Difference:
        """Returns ``second`` minus ``first``."""
        return Difference(self.second, self.first, self.metric, -self.value, -self.high, -self.low, self.speaks_of)

    def as_dict(self) -> dict[str, Any]:
        """Returns the fields and the verdict as plain values."""
        return asdict(self) | {"verdict": self.verdict}


def check_same_data(runs: Sequence[Results]) -> None:
    """Raises a ``HumbleError`` unless all runs were evaluated on the same rows in the same order."""
    for other in runs[1:]:
        if other.summary["data"] != runs[0].summary["data"]:
            raise HumbleError(
                f"{runs[0].name} and {other.name} were evaluated on different rows, so they cannot be paired. Test "
                "both on the same data, split and order."
            )


def differences(section: Section, metrics: Sequence[str] | None = None) -> list[Difference]:
    """Returns a Difference for each metric and pair of recipes, with Bonferroni's correction over pairs."""
    groups = _named_groups(section)
    found = []
    for metric in metrics or _compared_metrics(section):
        sides = {name: _linearised(group, metric) for name, group in groups.items()}
        pairs = list(itertools.combinations(sides, 2))
        for first, second in pairs:
            interval = paired_interval(sides[first], sides[second], ALPHA / len(pairs), metric in wording.RATES)
            speaks_of = "methods" if min(len(sides[first]), len(sides[second])) > 1 else "checkpoints"
            found.append(Difference(first, second, metric, *interval, speaks_of))
    return found


def deciding_metric(section: Section) -> str:
    """The one by which a run is called best. An attacker moves the deferral too, so there it is not the risk."""
    compared = _compared_metrics(section)
    wanted = "risk" if section.threat in ("clean", "shift") else "wrong_answered"
    return wanted if wanted in compared else compared[0]


def mean_values(section: Section, metric: str) -> dict[str, float]:
    """Each recipe's mean over its seeds, by the name that its differences bear."""
    return {
        name: float(_over_seeds(_linearised(group, metric))[0].mean()) for name, group in _named_groups(section).items()
    }


def paired_interval(
    first: Sequence[Linearised], second: Sequence[Linearised], alpha: float, rate: bool
) -> tuple[float, float, float]:
    """The difference of two sides' means over seeds, with a t interval.

    The variance from the choice of rows is ``sum(d ** 2) / rows ** 2``, where ``d`` is the difference of the sides'
    mean influences. With several seeds on both sides, each adds ``var(values) / seeds``, and the degrees of freedom
    are Welch and Satterthwaite's.

    Args:
        first: For each seed, what ``influence_of`` returns.
        second: The same for the other side, on the same rows.
        alpha: The chance that the interval misses.
        rate: Whether the metric is a rate.

    Returns:
        The difference, and the interval's lower and upper end.
    """
    first_values, first_influence = _over_seeds(first)
    second_values, second_influence = _over_seeds(second)
    value = float(first_values.mean() - second_values.mean())

    rows = len(first_influence)
    squares = float((first_influence - second_influence).square().sum())
    if rate:
        squares += 2  # two more rows that disagree, which keeps the interval honest when hardly any do
    # Each source of noise, as its variance and its degrees of freedom.
    sources = [(squares / rows**2, max(1, rows - 1))]
    if len(first) > 1 and len(second) > 1:
        sources += [(float(values.var()) / len(values), len(values) - 1) for values in (first_values, second_values)]

    variance = sum(part for part, _ in sources)
    if not variance > 0:
        return value, value, value
    freedom = variance**2 / sum(part**2 / degrees for part, degrees in sources)
    half_width = float(stdtrit(freedom, 1 - alpha / 2)) * math.sqrt(variance)
    return value, value - half_width, value + half_width


def influence_of(rows: dict[str, Tensor], metric: str) -> Linearised:
    """Linearises a metric by the delta method.

    Each metric is a ratio ``sum(a) / sum(b)`` over rows, on which a row has the influence
    ``(a - value * b) / mean(b)``.

    Args:
        rows: A condition's columns, each of shape ``(rows,)``.
        metric: ``risk``, ``wrong_answered``, ``deferral``, ``passed``, or a column, averaged without its NaN rows.

    Returns:
        The value, and the influences of shape ``(rows,)``; where rows have groups, of each group.
    """
    answered = ~rows["deferred"]
    if metric in ("risk", "wrong_answered"):
        numerator = rows["wrong"].double() * answered
    elif metric == "deferral":
        numerator = rows["deferred"].double()
    elif metric == "passed":
        numerator = answered.double()
    else:
        numerator = rows[metric].double()
    counted = answered if metric == "risk" else ~numerator.isnan()
    denominator = counted.double()
    numerator = numerator.nan_to_num(posinf=math.inf)
    value = numerator.sum() / denominator.sum()
    influence = (numerator - value * denominator) / denominator.mean()
    if "group" in rows:
        distinct, numbers = rows["group"].unique(return_inverse=True)
        influence = numbers.bincount(influence) * len(distinct) / len(numbers)
    return float(value), influence


def _over_seeds(side: Sequence[Linearised]) -> tuple[Tensor, Tensor]:
    """Each seed's value, and each row's mean influence."""
    values = torch.tensor([value for value, _ in side], dtype=torch.float64)
    influences = torch.stack([influence for _, influence in side])
    return values, influences.mean(0)


def _compared_metrics(section: Section) -> list[str]:
    """By what the rows hold. Without a squared error, a row's ``error`` is a loss between 0 and 1."""
    if section.threat == "ood":
        return ["passed"]  # the complement of deferral, so that lower is better
    if section.threat == "worst":
        return ["risk", "wrong_answered"]
    results, name = section.runs[0]
    if "mse" in results.rows[name]:
        return ["mse", "nll"]
    return ["error", "risk", "wrong_answered"]


def _groups(section: Section) -> list[Group]:
    groups: list[Group] = []
    for results, name in section.runs:
        for group in groups:
            if all(_differ_in_seed_alone(results, other) for other, _ in group):
                group.append((results, name))
                break
        else:
            groups.append([(results, name)])
    return groups


def _differ_in_seed_alone(first: Results, second: Results) -> bool:
    recipe = first.summary.get("recipe")
    if not recipe or recipe != second.summary.get("recipe"):
        return False
    return first.summary.get("seed") != second.summary.get("seed")


def _linearised(group: Group, metric: str) -> list[Linearised]:
    return [influence_of(results.rows[name], metric) for results, name in group]


def _named_groups(section: Section) -> dict[str, Group]:
    named: dict[str, Group] = {}
    for group in _groups(section):
        name = group[0][0].name + (f" ({len(group)} seeds)" if len(group) > 1 else "")
        named[f"{name} (run {len(named) + 1})" if name in named else name] = group
    return named
