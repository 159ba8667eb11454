"""One self-contained HTML report, and the same numbers as JSON."""

import base64
import hashlib
import io
from collections.abc import Sequence
from pathlib import Path

import jinja2
from PIL import Image

from humble_lightning.evaluation.results import Results, write_json
from humble_lightning.files import atomic
from humble_lightning.report import wording
from humble_lightning.report.answer import answer, findings
from humble_lightning.report.comparison import differences
from humble_lightning.report.figures import GALLERIES, all_figures, as_png
from humble_lightning.report.tables import breakdowns, by_condition, diagnostics, sections
from humble_lightning.report.tradeoff import tradeoff
from humble_lightning.report.verdicts import costs, description, study_answer, verdict

FORMAT = "humble-lightning report"
VERSION = 1
FIGURES_FOLDER = "figures"

#: The bytes of PNG files, by the figures' names.
type Images = dict[str, bytes]


def write_report(runs: Results | Sequence[Results], path: str | Path, title: str = "Report") -> None:
    """Writes a report, and its numbers to a JSON file beside it.

    Args:
        runs: The results of one run, or of several to compare.
        path: The HTML file.
        title: The page's heading.
    """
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
    environment.filters["metric_name"] = wording.metric_name
    style, script = (Path(__file__).with_suffix(ending).read_text(encoding="utf-8") for ending in (".css", ".js"))
    meanings = dict.fromkeys(results.summary.get("wrong_means") for results in runs)
    functions = (
        answer,
        findings,
        study_answer,
        verdict,
        description,
        costs,
        tradeoff,
        breakdowns,
        by_condition,
        diagnostics,
    )
    page = environment.get_template("page.html").render(
        {function.__name__: function for function in functions},
        title=title,
        runs=runs,
        images=[{name: _compact(name, image) for name, image in each.items()} for each in images],
        sections=sections(runs),
        wrong_means=[sentence for sentence in meanings if sentence],
        wording=wording,
        galleries=list(GALLERIES),
        style=style,
        script=script,
        script_digest=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )
    with atomic(path) as scratch:
        scratch.write_text(page, encoding="utf-8", errors="backslashreplace", newline="")


def _compact(name: str, png: bytes) -> bytes:
    """As WebP, at about a quarter of the size. A chart has few colours, and photos bear some loss."""
    image = Image.open(io.BytesIO(png)).convert("RGB")
    file = io.BytesIO()
    if name in GALLERIES:
        image.save(file, "WEBP", quality=70)
    else:
        image.quantize(48, Image.Quantize.MAXCOVERAGE).save(file, "WEBP", lossless=True)
    return file.getvalue()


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
