"""Which of several runs is best under each threat, and which cannot be told from it."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from humble_lightning.evaluation.results import Results
from humble_lightning.report import wording
from humble_lightning.report.answer import Line
from humble_lightning.report.comparison import Difference, deciding_metric, differences, mean_values
from humble_lightning.report.tables import Section

MOST_NAMED = 6
BEST = {
    "risk": "has the lowest risk",
    "wrong_answered": "gives a wrong answer to the fewest cases",
    "mse": "has the lowest squared error",
    "passed": "answers the fewest unfamiliar inputs",
}
CAVEAT = "Each was trained once, so this speaks of these checkpoints. Another seed can differ by more."


class Verdict(NamedTuple):
    """``behind`` holds each other run minus the best."""

    best: str
    metric: str
    value: float
    behind: list[Difference]

    @property
    def tied(self) -> list[str]:
        """The names of those that cannot be told from the best."""
        return [each.first for each in self.behind if not each.low > 0 and not math.isnan(each.value)]


def verdict(section: Section) -> Verdict | None:
    """``None`` without two runs to compare. The intervals hold for all pairs, and so for whichever run is best."""
    metric = deciding_metric(section)
    values = {name: value for name, value in mean_values(section, metric).items() if not math.isnan(value)}
    if len(values) < 2:
        return None
    best = min(values, key=values.__getitem__)
    pairs = [pair for pair in differences(section, [metric]) if best in (pair.first, pair.second)]
    behind = sorted((pair if pair.second == best else pair.reversed() for pair in pairs), key=lambda pair: pair.value)
    return Verdict(best, pairs[0].metric, values[best], behind)


def study_answer(sections: Sequence[Section]) -> list[Line]:
    """A line for each threat but shifts, and a caveat."""
    threats = dict.fromkeys(section.threat for section in sections if section.threat != "shift")
    chosen = [max((each for each in sections if each.threat == threat), key=_weight) for threat in threats]
    lines = []
    once = False
    for section in chosen:
        if (found := verdict(section)) is None:
            continue
        once |= any(each.speaks_of == "checkpoints" for each in found.behind)
        figure = f"{BEST[found.metric]}: {_best_figure(section, found)}"
        text = f"Of {len(found.behind) + 1}, '{found.best}' {figure}."
        text += f" {_listed(found.tied)} cannot be told from it." if found.tied else " It beats all others."
        if found.metric == "risk":
            text += _unequal_deferral(section)
        lines.append(Line(section.title, text))
    return [*lines, Line("How sure", CAVEAT)] if once else lines


def description(results: Results) -> str:
    """What a run is, for a reader who does not know its name."""
    summary = results.summary
    methods = " + ".join(summary.get("methods") or ())
    if not methods:
        methods = "One plain network" if summary["draws"] == 1 else "The model"
    draws = f", {summary['draws']} draws" if summary["draws"] > 1 else ""
    gate = "no gate" if float(summary["threshold"]) == math.inf else f"gated on {summary['score'].replace('_', ' ')}"
    return f"{methods}{draws}, {gate}"


def costs(results: Results) -> tuple[str, str]:
    """The time of its fit, and that for a thousand answers, on the machines that ran them."""
    measured = results.summary.get("seconds", {})
    thousand = measured.get("row") and 1000 * measured["row"]
    return _duration(measured.get("fit")), _duration(thousand)


def _weight(section: Section) -> tuple[int, int]:
    """How many runs faced it, and then how many at the budget that the user set, which bears the threat's name."""
    return len(section.runs), sum(name == section.threat for _, name in section.runs)


def _best_figure(section: Section, found: Verdict) -> str:
    """With its interval, unless it is a mean over seeds."""
    own = [(results, name) for results, name in section.runs if results.name == found.best]
    if len(own) == 1 and found.metric in own[0][0].conditions[own[0][1]]["metrics"]:
        results, name = own[0]
        return wording.stated(found.metric, results.estimate(name, found.metric))
    return wording.with_unit(found.metric, found.value)


def _unequal_deferral(section: Section) -> str:
    deferrals = [results.estimate(name, "deferral").value for results, name in section.runs]
    if max(deferrals) - min(deferrals) < 0.05:
        return ""
    return f" They hand over from {min(deferrals):.0%} to {max(deferrals):.0%}, and more deferral lowers the risk."


def _listed(names: list[str]) -> str:
    more = f" and {len(names) - MOST_NAMED} more" if len(names) > MOST_NAMED else ""
    return ", ".join(f"'{name}'" for name in names[:MOST_NAMED]) + more


def _duration(seconds: float | None) -> str:
    if not seconds:
        return "not measured"
    if seconds < 1:
        return f"{1000 * seconds:.3g} ms"
    return f"{seconds:.3g} s" if seconds < 120 else f"{seconds / 60:,.0f} min"
