"""The figures of one run. Each is a function of ``Results`` that returns a Figure, or ``None`` with nothing to show."""

import io
import warnings
from collections.abc import Callable, Iterator

from matplotlib.figure import Figure

from humble_lightning.evaluation.results import Results
from humble_lightning.report.figures.galleries import GALLERIES, gallery
from humble_lightning.report.figures.learning import learning
from humble_lightning.report.figures.robustness import risk_by_epsilon, shift
from humble_lightning.report.figures.style import styled
from humble_lightning.report.figures.tasks import confusions, novelty, residuals
from humble_lightning.report.figures.uncertainty import reliability, risk_coverage, scores, uncertainty_split

__all__ = [
    "FIGURES",
    "GALLERIES",
    "all_figures",
    "as_png",
    "confusions",
    "gallery",
    "learning",
    "novelty",
    "reliability",
    "residuals",
    "risk_by_epsilon",
    "risk_coverage",
    "scores",
    "shift",
    "uncertainty_split",
]

#: By the names of their files, in the order in which a report shows them.
FIGURES: dict[str, Callable[[Results], Figure | None]] = {
    "reliability": reliability,
    "risk_coverage": risk_coverage,
    "confusions": confusions,
    "residuals": residuals,
    "scores": scores,
    "novelty": novelty,
    "uncertainty_split": uncertainty_split,
    "risk_by_epsilon": risk_by_epsilon,
    "shift": shift,
    "learning": learning,
}


def all_figures(results: Results) -> Iterator[tuple[str, Figure]]:
    """Yields the name and the Figure of each one that has something to show, the galleries last."""
    for name, draw in FIGURES.items():
        if (figure := draw(results)) is not None:
            yield name, figure
    for name in results.galleries:
        if (figure := gallery(results, name)) is not None:
            yield name, figure


@styled
def as_png(figure: Figure) -> bytes:
    """Returns the bytes of the figure's PNG file."""
    file = io.BytesIO()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")  # a class's name may be in a script that the font lacks
        figure.savefig(file, format="png", dpi=120, pil_kwargs={"compress_level": 3})
    return file.getvalue()
