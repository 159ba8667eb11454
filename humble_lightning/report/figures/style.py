"""The size, colours and type that all figures share."""

import functools
import math
from collections.abc import Callable
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

#: In inches.
SIZE = (4.8, 3.6)
#: By threat.
COLOURS = {"clean": "#0072b2", "transfer": "#e69f00", "pgd": "#d55e00", "adaptive": "#cc79a7", "ood": "#009e73"}
#: Colour is never the only cue.
DASHES = {"clean": "-", "transfer": "--", "pgd": "-.", "adaptive": ":"}
MARKERS = "osD^vP"
STYLE: Any = {
    "text.parse_math": False,  # class names are text
    "font.size": 9,
    "axes.titlesize": 10,
    "axes.titlelocation": "left",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
    "legend.fontsize": 8,
}


def styled[**P, R](function: Callable[P, R]) -> Callable[P, R]:
    """Returns the function with ``STYLE`` in force while it runs, which leaves the user's own settings alone."""

    @functools.wraps(function)
    def in_style(*args: P.args, **kwargs: P.kwargs) -> R:
        with matplotlib.rc_context(STYLE):
            return function(*args, **kwargs)

    return in_style


def stacked_panels(title: str, count: int, left: float = 0.19, right: float = 0.96) -> tuple[Figure, list[Axes]]:
    """Returns a figure and its ``count`` panels, which share their x axis.

    The margins are fixed, since fitting them would draw each figure twice.
    """
    figure = Figure(figsize=SIZE)
    figure.subplots_adjust(left=left, right=right, top=0.91, bottom=0.14)
    grid = figure.subplots(count, sharex=True, squeeze=False)
    panels = list(grid[:, 0])
    panels[0].set_title(title, y=1.02)
    return figure, panels


def single_panel(title: str, x_label: str, y_label: str) -> tuple[Figure, Axes]:
    """Returns a figure and its one labelled panel."""
    figure, (axes,) = stacked_panels(title, 1, left=0.17)
    axes.set(xlabel=x_label, ylabel=y_label)
    return figure, axes


def legend(axes: Axes, columns: int = 3, **options: Any) -> None:
    """Below the figure's panels, where it hides no data."""
    figure: Any = axes.get_figure()
    lines = math.ceil(len(axes.get_legend_handles_labels()[1]) / columns)
    figure.subplots_adjust(bottom=0.15 + 0.05 * lines)
    place = {"loc": "lower center", "bbox_to_anchor": (0.5, 0), "bbox_transform": figure.transFigure}
    axes.legend(ncols=columns, borderaxespad=0, **place, **options)


def evenly_spaced(count: int, most: int) -> np.ndarray:
    """At most ``most`` indices below ``count``, the first and last among them."""
    return np.linspace(0, count - 1, min(count, most)).round().astype(np.int64)
