"""Groups results by threat model: only rows of the same data under the same condition stand together."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from humble_lightning.digests import digest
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
    return sorted(found.values(), key=lambda section: list(wording.THREATS).index(section.threat))


def print_results(runs: Sequence[Results], console: Console) -> None:
    """One table, with a part for each condition. The report has every interval; here only the risk's is shown."""
    parts = sections(runs)
    metrics = list(
        dict.fromkeys(metric for section in parts for metric in section.metrics(True) if section.threat != "ood")
    )
    main = "risk" if "risk" in runs[0].summary["headline"] else "rmse"
    table = Table("", box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for metric in metrics:
        table.add_column(wording.heading(metric).replace(" and ", " and\n"), justify="right")
        if metric == main:
            table.add_column("95% interval", style="dim")
    for section in parts:
        table.add_row(Text(f"{section.title}, {section.rows:,} rows", style="bold"))
        for (name, cells), (results, condition) in zip(section.cells(metrics), section.runs, strict=True):
            if section.threat == "ood":
                name += f" (AUROC {results.estimate(condition, 'auroc').value:.3f})"
            texts = [text for metric, cell in zip(metrics, cells, strict=True) for text in cell[: 1 + (metric == main)]]
            table.add_row(Text(f"  {name}"), *texts)
        table.add_section()
    console.print(table)


def _cell(results: Results, condition: str, metric: str) -> tuple[str, str]:
    if metric not in results.conditions[condition]["metrics"]:
        return "", ""
    estimate = results.estimate(condition, metric)
    return wording.number(metric, estimate.value), wording.interval(metric, estimate)
