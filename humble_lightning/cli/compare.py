"""``humble compare``: tested runs, pair by pair on the same rows."""

import argparse
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from humble_lightning.errors import HumbleError
from humble_lightning.evaluation.results import Results
from humble_lightning.files import claimed, local
from humble_lightning.report import wording
from humble_lightning.report.comparison import check_same_data, differences
from humble_lightning.report.tables import print_results, sections


def main(command: str, arguments: Sequence[str]) -> None:
    """Prints the runs' figures and their differences, and writes a report if asked."""
    parser = argparse.ArgumentParser("humble compare", description="Compare tested runs pair by pair on the same rows.")
    parser.add_argument("runs", nargs="+", metavar="RUN", help="A results.json, or a folder with one below it.")
    parser.add_argument("--output", type=Path, help="Also write this HTML report, and JSON beside it.")
    options = parser.parse_args(arguments)
    runs = _load_runs(options.runs)
    check_same_data(runs)

    console = Console(markup=False, highlight=False)
    print_results(runs, console)
    _print_differences(runs, console)
    console.print("A verdict on checkpoints says nothing of methods. For that, compare two seeds or more of each.")
    _print_warnings(runs, console)
    if options.output:
        from humble_lightning.report.page import write_report  # matplotlib is slow to load

        with claimed(local(options.output).with_suffix(".html"), ".json") as path:
            write_report(runs, path, "Comparison")
        console.print(f"Report: {path}", soft_wrap=True)


def _print_warnings(runs: Sequence[Results], console: Console) -> None:
    """Prints what each run's checks found, after the run's name."""
    for results in runs:
        for warning in results.warnings:
            console.print(f"{results.name}: {warning}")


def _load_runs(paths: Sequence[str]) -> list[Results]:
    """Runs that share a name are named by their paths."""
    runs = [Results.load(path) for path in paths]
    folders = {results.folder.resolve() for results in runs if results.folder}
    if len(folders) < max(2, len(runs)):
        raise HumbleError("Name two runs or more, each once.")
    name_counts = Counter(results.name for results in runs)
    for results, path in zip(runs, paths, strict=True):
        if name_counts[results.name] > 1:
            results.summary["name"] = path
    return runs


def _print_differences(runs: Sequence[Results], console: Console) -> None:
    for section in sections(runs):
        pairs = differences(section)
        if not pairs:
            continue
        table = Table("", "First minus second", "", "95% interval", "", title=Text(section.title), box=box.SIMPLE_HEAD)
        for pair in pairs:
            cells = (
                wording.heading(pair.metric),
                f"{pair.first} − {pair.second}",
                wording.number(pair.metric, pair.value),
                wording.interval(pair.metric, pair),
                pair.verdict,
            )
            table.add_row(*map(Text, cells))
        console.print(table)
