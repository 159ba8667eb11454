"""How a figure improves with the number of labels."""

import itertools

from matplotlib.figure import Figure

from humble_lightning.evaluation.results import Results
from humble_lightning.report import wording
from humble_lightning.report.figures.style import legend, single_panel, styled


@styled
def learning(results: Results) -> Figure | None:
    """A line for each way of choosing, where the run is the last round of ``humble learn``."""
    if "learning" not in results.summary:
        return None
    curves = results.summary["learning"]["curves"]
    metric = results.summary["learning"]["metric"]
    figure, axes = single_panel("Learning curves", "Labelled training rows", wording.metric_name(metric))
    for (name, rounds), marker in zip(curves.items(), itertools.cycle("osD^v"), strict=False):
        labels, values, lows, highs = ([each[key] for each in rounds] for key in ("labels", "value", "low", "high"))
        axes.plot(labels, values, marker=marker, markersize=4, linestyle="--" if name == "random" else "-", label=name)
        if None not in (*lows, *highs):
            axes.fill_between(labels, lows, highs, alpha=0.2, linewidth=0)
    legend(axes)
    return figure
