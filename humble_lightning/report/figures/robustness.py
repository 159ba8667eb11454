"""Figures of how the metrics change as attacks and shifts grow."""

import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from humble_lightning.evaluation.conditions import ATTACKS
from humble_lightning.evaluation.results import Results
from humble_lightning.metrics.intervals import Estimate, rate_estimate
from humble_lightning.report import wording
from humble_lightning.report.figures.style import COLOURS, MARKERS, legend, stacked_panels, styled

# The settings that change along one attack's line. A sweep scales the step with the budget.
SWEPT_SETTINGS = ("epsilon", "step_size")
LINE_STYLES = ("-", "--", ":", "-.")

#: A budget or severity, and the metrics there.
type _Point = tuple[float, dict[str, Estimate]]


@dataclass
class _Line:
    """One attack or shift: its metrics at each strength."""

    label: str
    points: list[_Point]
    style: dict[str, Any] = field(default_factory=dict)

    def estimates(self, metric: str) -> list[Estimate]:
        return [metrics.get(metric, Estimate()) for _, metrics in self.points]


@styled
def risk_by_epsilon(results: Results) -> Figure | None:
    """The share wrong and answered, and the risk, against each attack's budget, with 95% intervals.

    Budgets of two norms share no axis, so it shows the first attack's norm. Returns ``None`` without an attack.
    """
    attacks = _attacks_of_first_norm(results)
    if not attacks:
        return None
    lines = _attack_lines(results, attacks)
    figure = _draw_lines("Against the attacker's budget", lines, ["wrong_answered", "risk"])
    if figure is not None:
        budgets = sorted({epsilon for line in lines for epsilon, _ in line.points})
        _label_budgets(figure.axes[-1], budgets, results.conditions[attacks[0][0]]["settings"])
        legend(figure.axes[0], 2)
    return figure


def _attacks_of_first_norm(results: Results) -> list[list[str]]:
    """For each attack the names of its conditions, which differ in their budget alone."""
    attacked = {name: condition for name, condition in results.conditions.items() if condition["threat"] in ATTACKS}
    norms = [condition["settings"]["norm"] for condition in attacked.values()]
    attacks = defaultdict(list)
    for name, condition in attacked.items():
        if condition["settings"]["norm"] == norms[0]:
            fixed = {key: value for key, value in condition["settings"].items() if key not in SWEPT_SETTINGS}
            attacks[condition["threat"], condition["rows"], repr(fixed)].append(name)
    return list(attacks.values())


def _attack_lines(results: Results, attacks: list[list[str]]) -> list[_Line]:
    lines_of_threat = Counter(results.conditions[names[0]]["threat"] for names in attacks)
    line_styles = {threat: itertools.cycle(LINE_STYLES) for threat in lines_of_threat}
    lines = []
    for names in attacks:
        first = results.conditions[names[0]]
        threat = first["threat"]
        label = wording.threat_name(threat)
        if lines_of_threat[threat] > 1:
            label = f"{label}, {wording.effort(first['settings'])} ({names[0]})"
        points = [(0.0, _before_attack(results, first["rows"]))]
        points += [(results.conditions[name]["settings"]["epsilon"], _estimates(results, name)) for name in names]
        style = {"color": COLOURS.get(threat), "linestyle": next(line_styles[threat])}
        lines.append(_Line(label, _by_strength(points), style))
    return lines


def _before_attack(results: Results, count: int) -> dict[str, Estimate]:
    """The clean metrics of the first ``count`` rows. Against those of all rows, an attack could seem to help."""
    if count == results.conditions["clean"]["rows"]:
        return _estimates(results, "clean")
    rows = results.rows["clean"]
    answered = ~rows["deferred"][:count]
    errors = float(rows["wrong"][:count][answered].sum())
    return {"wrong_answered": rate_estimate(errors, count), "risk": rate_estimate(errors, int(answered.sum()))}


def _label_budgets(axes: Axes, budgets: list[float], settings: dict[str, Any]) -> None:
    label = f"Epsilon, {wording.NORMS[settings['norm']]}"
    scale = 1
    if wording.counts_in_255ths(settings):
        label += ", in 255ths"
        scale = 255
    axes.set_xticks(budgets, [f"{epsilon * scale:.3g}" for epsilon in budgets])
    axes.set_xlabel(label)


@styled
def shift(results: Results) -> Figure | None:
    """The first two headline metrics and the deferral against each shift's severity, with 95% intervals.

    Severity 0 is the clean data. Returns ``None`` without a shift.
    """
    clean = _estimates(results, "clean")
    points: dict[str, list[_Point]] = defaultdict(lambda: [(0, clean)])
    for name, condition in results.under("shift").items():
        settings = condition["settings"]
        points[settings["shift"]].append((settings["severity"], _estimates(results, name)))
    lines = [_Line(name, _by_strength(own_points)) for name, own_points in points.items()]
    metrics = list(dict.fromkeys([*results.summary["headline"][:2], "deferral"]))
    figure = _draw_lines("Under growing shift", lines, metrics, right=0.77)
    if figure is not None:
        figure.axes[0].legend(loc="upper left", bbox_to_anchor=(1, 1))
        figure.axes[-1].set(xlabel="Severity", xticks=range(6))
    return figure


def _draw_lines(title: str, lines: list[_Line], metrics: Sequence[str], right: float = 0.96) -> Figure | None:
    """A panel for each metric that is defined at some point, or ``None`` where none is."""
    shown = [metric for metric in metrics if _is_defined(metric, lines)]
    if not shown:
        return None
    figure, panels = stacked_panels(title, len(shown), right=right)
    for axes, metric in zip(panels, shown, strict=True):
        for line, marker in zip(lines, itertools.cycle(MARKERS), strict=False):
            strengths = [strength for strength, _ in line.points]
            value, low, high = np.array(line.estimates(metric)).T
            style: dict[str, Any] = {"marker": marker, "markersize": 4, "clip_on": False} | line.style
            (drawn,) = axes.plot(strengths, value, label=line.label, **style)
            axes.fill_between(strengths, low, high, color=drawn.get_color(), alpha=0.15, linewidth=0)
        axes.set_ylabel(wording.metric_name(metric).replace(" and ", " and\n"))
        if metric in wording.RATES:
            axes.yaxis.set_major_formatter(PercentFormatter(1))
        if metric in ("risk", "wrong_answered"):
            axes.set_ylim(bottom=0)
    return figure


def _is_defined(metric: str, lines: list[_Line]) -> bool:
    return any(math.isfinite(estimate.value) for line in lines for estimate in line.estimates(metric))


def _estimates(results: Results, condition: str) -> dict[str, Estimate]:
    return {metric: results.estimate(condition, metric) for metric in results.conditions[condition]["metrics"]}


def _by_strength(points: list[_Point]) -> list[_Point]:
    return sorted(points, key=lambda point: point[0])
