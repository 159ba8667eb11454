"""Groups results by threat model: only rows of the same data under the same condition stand together."""

import itertools
import textwrap
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from rich.cells import cell_len, set_cell_size
from rich.console import Console
from rich.text import Text

from humble_lightning.core.digests import digest
from humble_lightning.evaluation.results import Results
from humble_lightning.report import wording


@dataclass
class Section:
    title: str
    threat: str
    rows: int
    settings: dict[str, Any]
    #: Each run, with its own name for the condition.
    runs: list[tuple[Results, str]] = field(default_factory=list)

    def metrics(self, headline: bool) -> list[str]:
        found = {metric for results, name in self.runs for metric in results.conditions[name]["metrics"]}
        main = ("auroc", "fpr95", "deferral") if self.threat == "ood" else self.runs[0][0].summary["headline"]
        main = (
            [metric for metric in main if metric in found]
            if self.threat != "worst"
            else ["deferral", "risk", "wrong_answered"]
        )
        return main if headline else [metric for metric in wording.METRICS if metric in found and metric not in main]

    def cells(self, metrics: Sequence[str]) -> list[tuple[str, list[tuple[str, str]]]]:
        """For each run its name, and each metric's value and interval as text."""
        return [(results.name, [_cell(results, name, metric) for metric in metrics]) for results, name in self.runs]


def sections(runs: Sequence[Results]) -> list[Section]:
    found: dict[str, Section] = {}
    for results in runs:
        for name, condition in results.conditions.items():
            if condition["threat"] == "worst" and len(condition["settings"]["attacks"]) == 1:
                continue  # it would repeat the one attack's table
            key = digest([results.summary["data"], condition["threat"], condition["settings"], condition["rows"]])
            section = Section(wording.title(condition), condition["threat"], condition["rows"], condition["settings"])
            found.setdefault(key, section).runs.append((results, name))
    return sorted(found.values(), key=_place)


def _place(section: Section) -> tuple[int, bool, float]:
    settings = section.settings
    return list(wording.THREATS).index(section.threat), settings.get("norm") == "l2", settings.get("epsilon", 0)


def print_results(runs: Sequence[Results], console: Console) -> None:
    """One table, with a part for each condition. The report has every interval; here only the risk's is shown."""
    parts = sections(runs)
    metrics = list(dict.fromkeys(metric for results in runs for metric in results.summary["headline"]))
    main = "risk" if "risk" in metrics else "rmse"
    headings = _with_interval(metrics, main, [(wording.heading(metric), "95% interval") for metric in metrics])
    bodies = [
        [[f"  {name}", *_with_interval(metrics, main, cells)] for name, cells in part.cells(metrics)] for part in parts
    ]
    wrapped = [[], *(textwrap.wrap(heading, 9) for heading in headings)]
    height = max(map(len, wrapped))
    header = list(zip(*([""] * (height - len(lines)) + lines for lines in wrapped), strict=True))
    widths = [max(map(cell_len, column)) for column in zip(*header, *itertools.chain(*bodies), strict=True)]

    def show(row: Sequence[str], note: str = "", style: str = "") -> None:
        numbers = (text.rjust(width) for text, width in zip(row[1:], widths[1:], strict=True))
        console.print(Text("  ".join([set_cell_size(row[0], widths[0]), *numbers]) + note, style), soft_wrap=True)

    console.print()
    for line in header:
        show(line, style="bold")
    for part, body in zip(parts, bodies, strict=True):
        console.print(Text(f"{part.title}, {part.rows:,} rows", "bold cyan"), soft_wrap=True)
        for row, (results, name) in zip(body, part.runs, strict=True):
            show(row, f"AUROC {results.estimate(name, 'auroc').value:.3f}" if part.threat == "ood" else "")
    console.print()


def _with_interval(metrics: Sequence[str], main: str, cells: Sequence[tuple[str, str]]) -> list[str]:
    return [text for metric, cell in zip(metrics, cells, strict=True) for text in cell[: 1 + (metric == main)]]


def _cell(results: Results, condition: str, metric: str) -> tuple[str, str]:
    if metric not in results.conditions[condition]["metrics"]:
        return "", ""
    estimate = results.estimate(condition, metric)
    return wording.number(metric, estimate.value), wording.interval(metric, estimate)
