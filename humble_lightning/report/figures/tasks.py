"""Figures that only some runs have: of classes, of a regression's residuals, and of novelty."""

import numpy as np
import torch
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from humble_lightning.evaluation.results import Results
from humble_lightning.report.figures.style import COLOURS, SIZE, evenly_spaced, legend, single_panel, styled

MOST_CLASSES = 12
LONGEST_NAME = 12
POINTS = 2000


@styled
def confusions(results: Results) -> Figure | None:
    """How many cases of each true class get each answer, or none. Of many classes, those with the most errors."""
    rows = results.rows["clean"]
    parts = results.conditions["clean"].get("classes")
    if "label" not in rows or not parts:
        return None
    present = rows["target"].unique()
    errors = rows["target"][rows["wrong"] & ~rows["deferred"]].bincount(minlength=int(present[-1]) + 1)[present]
    places = errors.argsort(descending=True, stable=True)[:MOST_CLASSES].sort().values
    names = [parts[place]["name"][:LONGEST_NAME] for place in places.tolist()]
    is_true, is_said = (rows[name][:, None] == present[places] for name in ("target", "label"))
    answers = torch.cat([is_said, ~is_said.any(1, keepdim=True)], dim=1) & ~rows["deferred"][:, None]
    counts = (is_true.double().T @ torch.cat([answers, rows["deferred"][:, None]], dim=1).double()).numpy()
    columns = [*names, "another", "deferred"]
    if not counts[:, -2].any():
        counts = np.delete(counts, -2, axis=1)
        del columns[-2]
    figure = Figure(figsize=SIZE, layout="constrained")
    axes = figure.add_subplot(title="Confusions, in cases", xlabel="Answer", ylabel="True class")
    shares = counts / counts.sum(1, keepdims=True)
    axes.imshow(shares, cmap="Blues", vmin=0, vmax=1, aspect="auto")
    axes.set_xticks(range(len(columns)), columns, rotation=45, ha="right", rotation_mode="anchor")
    axes.set_yticks(range(len(names)), names)
    for (row, column), count in np.ndenumerate(counts):
        if count:
            colour = "white" if shares[row, column] > 0.55 else "black"
            axes.text(column, row, f"{count:.0f}", ha="center", va="center", fontsize=8, color=colour)
    return figure


@styled
def residuals(results: Results) -> Figure | None:
    """The first target minus its prediction, against the prediction."""
    rows = results.rows["clean"]
    if "mean" not in rows or "covered" not in rows:
        return None
    shown = torch.from_numpy(evenly_spaced(len(rows["mean"]), POINTS))
    predicted = rows["mean"][shown, 0]
    errors = rows["target"][shown, 0] - predicted
    figure, axes = single_panel("Residuals", "Predicted value", "Truth minus prediction")
    axes.axhline(0, color="0.6", linestyle="--")
    inside = rows["covered"][shown]
    for chosen, marker, label, colour in ((inside, ".", "Inside its range", "clean"), (~inside, "x", "Outside", "pgd")):
        if chosen.any():
            axes.plot(predicted[chosen], errors[chosen], marker, markersize=4, label=label, color=COLOURS[colour])
    legend(axes)
    return figure


@styled
def novelty(results: Results) -> Figure | None:
    """For clean and unfamiliar inputs, the share whose novelty lies above each value, with the threshold."""
    samples = {name: results.rows[name].get("novelty") for name in ("clean", "ood") if name in results.rows}
    if samples["clean"] is None:
        return None
    figure, axes = single_panel("Novelty; right of the dotted line is flagged", "Novelty", "Share above")
    for (name, values), label, style in zip(samples.items(), ("Clean", "Unfamiliar"), ("-", "--"), strict=False):
        assert values is not None
        places = evenly_spaced(len(values), POINTS)
        above = 1 - (places + 1) / len(values)
        axes.plot(values.sort().values[places], above, style, drawstyle="steps-post", label=label, color=COLOURS[name])
    if np.isfinite(threshold := float(results.summary["novelty"]["threshold"])):
        axes.axvline(threshold, color="black", linestyle=":", linewidth=1)
    axes.xaxis.set_major_locator(MaxNLocator(6))
    legend(axes)
    return figure
