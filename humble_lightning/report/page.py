"""One self-contained HTML report, and the same numbers as JSON."""

import base64
from collections.abc import Sequence
from pathlib import Path

import jinja2

from humble_lightning.evaluation.results import Results, write_json
from humble_lightning.files import atomic
from humble_lightning.report import wording
from humble_lightning.report.comparison import differences
from humble_lightning.report.figures import GALLERIES, all_figures, as_png
from humble_lightning.report.tables import breakdowns, sections

FORMAT = "humble-lightning report"
VERSION = 1
FIGURES_FOLDER = "figures"

#: The bytes of PNG files, by the figures' names.
type Images = dict[str, bytes]


def write_report(runs: Results | Sequence[Results], path: str | Path, title: str = "Report") -> None:
    """Writes the page of one run, or that compares several, to ``path``, and its numbers to a JSON file beside it."""
    runs = [runs] if isinstance(runs, Results) else runs
    path = Path(path)
    comparisons = [
        {
            "condition": section.title,
            "rows": section.rows,
            "differences": [difference.as_dict() for difference in differences(section)],
        }
        for section in sections(runs)
    ]
    content = {
        "format": FORMAT,
        "version": VERSION,
        "title": title,
        "runs": [results.summary for results in runs],
        "comparisons": comparisons,
    }
    write_json(path.with_suffix(".json"), content)
    _write_page(runs, [_redrawn(results) for results in runs], path, title)


def write_run_report(results: Results) -> dict[str, Path]:
    """Writes a saved run's figures and ``report.html`` into its folder, and returns the figures' paths by name."""
    assert results.folder is not None
    images = _drawn(results)
    paths = {name: _figure_path(results.folder, name) for name in images}
    for name, path in paths.items():
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(images[name])
    _write_page([results], [images], results.folder / "report.html", results.name)
    return paths


def _write_page(runs: Sequence[Results], images: Sequence[Images], path: Path, title: str) -> None:
    environment = jinja2.Environment(loader=jinja2.PackageLoader(__package__, "."), autoescape=True, trim_blocks=True)
    environment.filters["base64"] = lambda content: base64.b64encode(content).decode()
    meanings = dict.fromkeys(results.summary.get("wrong_means") for results in runs)
    page = environment.get_template("page.html").render(
        title=title,
        runs=runs,
        images=images,
        sections=sections(runs),
        wrong_means=[sentence for sentence in meanings if sentence],
        warnings=[(results.name, warning) for results in runs for warning in _warnings(results)],
        wording=wording,
        differences=differences,
        breakdowns=breakdowns,
    )
    with atomic(path) as scratch:
        scratch.write_text(page, encoding="utf-8", errors="backslashreplace")


def _warnings(results: Results) -> list[str]:
    if wording.is_unchecked(results.summary):
        return [wording.NOT_CHECKED, *results.warnings]
    return results.warnings


def _drawn(results: Results) -> Images:
    return {name: as_png(figure) for name, figure in all_figures(results)}


def _redrawn(results: Results) -> Images:
    """Drawn anew, since the files of release 0.1.0 may hold an empty reliability diagram.

    Only the galleries are read from their files: saved results do not hold their images.
    """
    images = _drawn(results)
    if results.folder is not None:
        for name in GALLERIES:
            path = _figure_path(results.folder, name)
            if name not in images and path.exists():
                images[name] = path.read_bytes()
    return images


def _figure_path(folder: Path, name: str) -> Path:
    return folder / FIGURES_FOLDER / f"{name}.png"
