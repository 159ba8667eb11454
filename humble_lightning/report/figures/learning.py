"""How a figure improves with the number of labels."""

import itertools
from typing import Any

from matplotlib.figure import Figure

from humble_lightning.report import wording
from humble_lightning.report.figures.style import single_panel, styled


@styled
def learning_curves(curves: dict[str, list[dict[str, Any]]], metric: str) -> Figure:
    """A line for each way of choosing, from its rounds' ``labels``, ``value``, ``low`` and ``high``."""
    figure, axes = single_panel("Learning curves", "Labelled training rows", wording.heading(metric))
    for (name, rounds), marker in zip(curves.items(), itertools.cycle("osD^v"), strict=False):
        labels, values, lows, highs = ([each[key] for each in rounds] for key in ("labels", "value", "low", "high"))
        axes.plot(labels, values, marker=marker, markersize=4, linestyle="--" if name == "random" else "-", label=name)
        if None not in (*lows, *highs):
            axes.fill_between(labels, lows, highs, alpha=0.2, linewidth=0)
    axes.legend()
    return figure
