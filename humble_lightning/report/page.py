"""One self-contained HTML report, and the same numbers as JSON."""

import base64
from collections.abc import Sequence
from pathlib import Path

import jinja2

from humble_lightning.evaluation.results import Results, write_json
from humble_lightning.files import atomic
from humble_lightning.report import wording
from humble_lightning.report.comparison import differences
from humble_lightning.report.figures import ORDER
from humble_lightning.report.tables import sections

FORMAT = "humble-lightning report"
VERSION = 1


def write_report(runs: Sequence[Results], path: Path, title: str) -> None:
    """Writes ``path``, and the JSON beside it."""
    compared = [
        {
            "condition": section.title,
            "rows": section.rows,
            "differences": [each.as_dict() for each in differences(section)],
        }
        for section in sections(runs)
    ]
    content = {"format": FORMAT, "version": VERSION, "title": title, "runs": [results.summary for results in runs]}
    write_json(path.with_suffix(".json"), content | {"comparisons": compared})
    write_page(runs, path, title)


def write_page(runs: Sequence[Results], path: Path, title: str) -> None:
    environment = jinja2.Environment(loader=jinja2.PackageLoader(__package__, "."), autoescape=True, trim_blocks=True)
    page = environment.get_template("page.html").render(
        title=title, runs=runs, sections=sections(runs), wording=wording, differences=differences, figures=_figures
    )
    with atomic(path) as scratch:
        scratch.write_text(page, encoding="utf-8", errors="backslashreplace")


def _figures(results: Results) -> dict[str, str]:
    paths = {name: results.folder / "figures" / f"{name}.png" for name in ORDER} if results.folder else {}
    return {name: base64.b64encode(path.read_bytes()).decode() for name, path in paths.items() if path.exists()}
