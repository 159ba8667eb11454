"""``humble compare``."""

import argparse
from collections.abc import Sequence
from pathlib import Path

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from humble_lightning.errors import HumbleError
from humble_lightning.evaluation.results import Results
from humble_lightning.files import writable
from humble_lightning.report import wording
from humble_lightning.report.comparison import check_same_data, differences
from humble_lightning.report.tables import print_results, sections


def main(command: str, arguments: Sequence[str]) -> None:
    parser = argparse.ArgumentParser("humble compare", description="Compare tested runs pair by pair on the same rows.")
    parser.add_argument("runs", nargs="+", metavar="RUN", help="A results.json, or a folder with one below it.")
    parser.add_argument("--output", type=Path, help="Also write this HTML report, and JSON beside it.")
    options = parser.parse_args(arguments)
    runs = [Results.load(path) for path in options.runs]
    if len({results.folder.resolve() for results in runs if results.folder}) < max(2, len(runs)):
        raise HumbleError("Name two runs or more, each once.")
    names = [results.name for results in runs]
    for results, path in zip(runs, options.runs, strict=True):
        if names.count(results.name) > 1:
            results.summary["name"] = str(path)
    check_same_data(runs)
    console = Console(markup=False, highlight=False)
    print_results(runs, console)
    for section in sections(runs):
        if pairs := differences(section):
            table = Table(
                "", "First minus second", "", "95% interval", "", title=Text(section.title), box=box.SIMPLE_HEAD
            )
            for pair in pairs:
                texts = (
                    wording.heading(pair.metric),
                    f"{pair.first} − {pair.second}",
                    wording.number(pair.metric, pair.value),
                )
                table.add_row(*map(Text, (*texts, wording.interval(pair.metric, pair), pair.verdict)))
            console.print(table)
    console.print("A verdict on checkpoints says nothing of methods. For that, compare two seeds or more of each.")
    for results in runs:
        for warning in results.warnings:
            console.print(f"{results.name}: {warning}")
    if options.output:
        from humble_lightning.report.page import write_report

        path = writable(options.output.with_suffix(".html"), ".json")
        write_report(runs, path, "Comparison")
        console.print(f"Report: {path}", soft_wrap=True)
