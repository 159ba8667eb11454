"""Groups results by threat model: only rows of the same data under the same condition stand together."""

import itertools
import textwrap
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from rich.cells import cell_len, set_cell_size
from rich.console import Console
from rich.text import Text

from humble_lightning.core.digests import digest
from humble_lightning.evaluation.results import Results, as_estimate
from humble_lightning.metrics.intervals import Estimate
from humble_lightning.report import wording

#: For the threats whose metrics are the same in every task. The others show the run's own headline.
THREAT_HEADLINES = {"ood": ("auroc", "fpr95", "deferral"), "worst": ("deferral", "risk", "wrong_answered")}
HEADING_WIDTH = 9

#: A value and its interval, as text.
type Cell = tuple[str, str]
#: The rows of a table, each as its name and its cells.
type Lines = list[tuple[str, list[Cell]]]


@dataclass
class Section:
    """One table: the runs that were evaluated on the same rows under the same condition."""

    title: str
    threat: str
    rows: int
    settings: dict[str, Any]
    #: Each run, with its own name for the condition.
    runs: list[tuple[Results, str]] = field(default_factory=list)

    def groups_clause(self) -> str:
        """Returns in how many groups the rows are, or nothing."""
        results, name = self.runs[0]
        count = results.conditions[name].get("groups")
        return f" in {count:,} groups" if count else ""

    def headline_metrics(self) -> list[str]:
        """Returns the metrics of the main table."""
        first_run, _ = self.runs[0]
        headline = THREAT_HEADLINES.get(self.threat, first_run.summary["headline"])
        measured = self._measured()
        return [metric for metric in headline if metric in measured]

    def other_metrics(self) -> list[str]:
        """Returns every other metric that a run has: those that ``wording`` knows in its order, then the rest."""
        headline = self.headline_metrics()
        others = [metric for metric in self._measured() if metric not in headline]
        return sorted(others, key=lambda metric: _place_in(wording.METRICS, metric))

    def cells(self, metrics: Sequence[str]) -> list[tuple[str, list[Cell]]]:
        """Returns for each run its name, and a cell for each metric. That of a metric which it lacks is empty."""
        return [(results.name, [_cell(results, name, metric) for metric in metrics]) for results, name in self.runs]

    def by_metric(self) -> list[tuple[str, list[Cell]]]:
        """Returns for each of the first run's metrics its name and meaning, and its one cell."""
        results, name = self.runs[0]
        metrics = [*self.headline_metrics(), *self.other_metrics()]
        return [(wording.explained(metric), [_cell(results, name, metric)]) for metric in metrics]

    def absent(self, runs: Sequence[Results]) -> list[str]:
        """Returns the names of those runs that are not in it."""
        return [run.name for run in runs if not any(run is own for own, _ in self.runs)]

    def _measured(self) -> list[str]:
        metrics = (metric for results, name in self.runs for metric in results.conditions[name]["metrics"])
        return list(dict.fromkeys(metrics))


def sections(runs: Sequence[Results]) -> list[Section]:
    """Returns a Section for each condition of the runs, ordered by threat, norm and budget."""
    found: dict[str, Section] = {}
    for results in runs:
        for name, condition in results.conditions.items():
            threat = condition["threat"]
            settings = condition["settings"]
            if threat == "worst" and len(settings["attacks"]) == 1:
                continue  # it would repeat the one attack's table
            key = digest([results.summary["data"], threat, settings, condition["rows"]])
            if key not in found:
                found[key] = Section(wording.title(condition), threat, condition["rows"], settings)
            found[key].runs.append((results, name))
    return sorted(found.values(), key=_section_order)


def by_condition(parts: Sequence[Section]) -> tuple[list[str], Lines]:
    """One run's headline metrics, and a line for each of its conditions."""
    metrics = parts[0].headline_metrics()
    return metrics, [(part.title, part.cells(metrics)[0][1]) for part in parts]


def breakdowns(results: Results) -> Iterator[tuple[str, list[str], Lines]]:
    """For the classes and for the slices: a heading, the metrics, and a line for each."""
    clean = results.conditions["clean"]
    for key, heading in (("classes", results.summary.get("part_name", "class").capitalize()), ("slices", "Slice")):
        if parts := clean.get(key):
            metrics = list(parts[0]["metrics"])
            lines = []
            for part in parts:
                cells = [_as_cell(name, as_estimate(part["metrics"][name])) for name in metrics]
                lines.append((part["name"], [(f"{part['rows']:,}", ""), *cells]))
            yield heading, ["count", *metrics], lines


def diagnostics(results: Results) -> tuple[list[str], Lines]:
    """The figures on a sampler's health, and a line for each sampler."""
    found: dict[str, dict[str, Cell]] = {}
    for key, value in results.summary["diagnostics"].items():
        sampler, _, metric = key.rpartition("/")
        found.setdefault(sampler, {})[metric] = ("undefined" if value is None else f"{float(value):.3g}", "")
    metrics = list(dict.fromkeys(metric for own in found.values() for metric in own))
    return metrics, [(name, [own.get(metric, ("", "")) for metric in metrics]) for name, own in found.items()]


def _section_order(section: Section) -> tuple[int, bool, float]:
    is_l2 = section.settings.get("norm") == "l2"
    return _place_in(wording.THREATS, section.threat), is_l2, section.settings.get("epsilon", 0)


def _place_in(known: dict[str, str], key: str) -> int:
    """An unknown key comes last."""
    return [*known, key].index(key)


def _cell(results: Results, condition: str, metric: str) -> Cell:
    if metric not in results.conditions[condition]["metrics"]:
        return "", ""
    return _as_cell(metric, results.estimate(condition, metric))


def _as_cell(metric: str, estimate: Estimate) -> Cell:
    return wording.number(metric, estimate.value), wording.interval(metric, estimate)


def print_results(runs: Sequence[Results], console: Console) -> None:
    """Prints the headline metrics as one table, with a part for each condition.

    The report has every interval. To fit a terminal this shows one: the risk's, or else the first metric's.
    """
    parts = sections(runs)
    metrics = list(dict.fromkeys(metric for results in runs for metric in results.summary["headline"]))
    headings = _with_one_interval(metrics, [(wording.heading(metric), "95% interval") for metric in metrics])
    header = _header_lines(headings)
    bodies = [_body_lines(part, metrics) for part in parts]
    columns = zip(*header, *itertools.chain(*bodies), strict=True)
    widths = [max(map(cell_len, column)) for column in columns]

    console.print()
    for line in header:
        console.print(Text(_aligned(line, widths), "bold"), soft_wrap=True)
    for part, body in zip(parts, bodies, strict=True):
        console.print(Text(f"{part.title}, {part.rows:,} rows{part.groups_clause()}", "bold cyan"), soft_wrap=True)
        for line, (results, name) in zip(body, part.runs, strict=True):
            text = _aligned(line, widths)
            if part.threat == "ood":
                text += f"AUROC {results.estimate(name, 'auroc').value:.3f}"
            console.print(Text(text), soft_wrap=True)
    console.print()


def _with_one_interval(metrics: Sequence[str], cells: Sequence[Cell]) -> list[str]:
    main = "risk" if "risk" in metrics else metrics[0]
    texts = []
    for metric, (value, interval) in zip(metrics, cells, strict=True):
        texts.append(value)
        if metric == main:
            texts.append(interval)
    return texts


def _header_lines(headings: Sequence[str]) -> list[Sequence[str]]:
    """The headings wrapped and set on a common last line, after an empty column for the runs' names."""
    wrapped = [textwrap.wrap(heading, HEADING_WIDTH) for heading in ("", *headings)]
    height = max(map(len, wrapped))
    columns = [[""] * (height - len(lines)) + lines for lines in wrapped]
    return list(zip(*columns, strict=True))


def _body_lines(section: Section, metrics: Sequence[str]) -> list[Sequence[str]]:
    return [[f"  {name}", *_with_one_interval(metrics, cells)] for name, cells in section.cells(metrics)]


def _aligned(line: Sequence[str], widths: Sequence[int]) -> str:
    name = set_cell_size(line[0], widths[0])
    numbers = [text.rjust(width) for text, width in zip(line[1:], widths[1:], strict=True)]
    return "  ".join([name, *numbers])
