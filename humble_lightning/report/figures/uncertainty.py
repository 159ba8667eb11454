"""Figures of how good the stated uncertainty is: calibration, ranking, the scores and their split."""

import math

import numpy as np
import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, PercentFormatter
from torch import Tensor

from humble_lightning.evaluation.results import Results
from humble_lightning.metrics.deferral import risk_coverage_curve
from humble_lightning.metrics.intervals import rate_estimate
from humble_lightning.report import wording
from humble_lightning.report.figures.style import (
    COLOURS,
    DASHES,
    evenly_spaced,
    legend,
    single_panel,
    stacked_panels,
    styled,
)

CURVE_POINTS = 400
SCATTER_POINTS = 2000
SCORE_BINS = 30
# The mean error of so few rows is noise, and would set the scale of the whole curve.
NOISY_ROWS = 9
#: For the scores whose own name would mislead on an axis.
SCORE_NAMES = {"confidence": "one minus confidence"}


@styled
def reliability(results: Results) -> Figure | None:
    """What was observed against what was stated, on the clean rows, with each point's interval and row count.

    Returns ``None`` for a curve without points, whose bare diagonal would read as perfect calibration.
    """
    curve = results.summary.get("reliability")
    if not curve or not any(curve["rows"]):
        return None
    estimates = [rate_estimate(hits, rows) for hits, rows in zip(curve["hits"], curve["rows"], strict=True)]
    observed, low, high = np.array(estimates).T
    low = np.array(curve.get("low", low))
    high = np.array(curve.get("high", high))
    reach = np.abs([observed - low, high - observed])

    figure, axes = single_panel("Reliability: 95% intervals, row counts, and the ideal", *curve["axes"])
    axes.plot([0, 1], [0, 1], color="0.6", linestyle="--")
    axes.errorbar(curve["stated"], observed, reach, fmt="o", markersize=4, elinewidth=0.8, color=COLOURS["clean"])
    for stated, rows in zip(curve["stated"], curve["rows"], strict=True):
        axes.text(stated, -0.13, f"{rows:.0f}", rotation=90, ha="center", va="bottom", fontsize=7, color="0.35")
    axes.set(xlim=(0, 1.03), ylim=(-0.15, 1.03), yticks=np.linspace(0, 1, 6))
    return figure


@styled
def risk_coverage(results: Results) -> Figure | None:
    """The mean error of the surest rows against their share of all rows, with a dot where the gate stands.

    A row without a finite error is never answered, so the curve ends before it. Returns ``None`` without a curve.
    """
    error_name = results.summary["error_name"]
    title = "Error among the answered; dots mark the gate"
    figure, axes = single_panel(title, "Share answered", error_name)
    for name, label in _main_conditions(results).items():
        if name == "adaptive":
            # It stops once it is past this gate, so a curve would make any stricter one look like a defence.
            _mark_gate(axes, results.rows[name], COLOURS[name], label)
        elif "error" in results.rows[name]:
            _draw_risk_curve(axes, results.rows[name], label, COLOURS[name], DASHES[name])
    if not axes.lines:
        return None
    axes.set(xlim=(0, 1.02), ylim=(0, None))
    axes.xaxis.set_major_formatter(PercentFormatter(1))
    if "rate" in error_name.lower().split():
        axes.yaxis.set_major_formatter(PercentFormatter(1))
    legend(axes, 2)
    return figure


def _draw_risk_curve(axes: Axes, rows: dict[str, Tensor], label: str, colour: str, dashes: str) -> None:
    finite = rows["error"].isfinite()
    if finite.sum() < 2:
        return
    risk = risk_coverage_curve(rows["score"][finite], rows["error"][finite]).numpy()
    first = min(NOISY_ROWS, len(risk) // 3)
    shown = first + evenly_spaced(len(risk) - first, CURVE_POINTS)
    coverage = (shown + 1) / len(finite)
    axes.plot(coverage, risk[shown], color=colour, linestyle=dashes, label=label)
    _mark_gate(axes, rows, colour)


def _mark_gate(axes: Axes, rows: dict[str, Tensor], colour: str, label: str | None = None) -> None:
    answered = ~rows["deferred"]
    if answered.any():
        coverage = float(answered.double().mean())
        risk = float(rows["error"][answered].mean())
        axes.plot(coverage, risk, "o", color=colour, clip_on=False, label=label)


@styled
def scores(results: Results) -> Figure | None:
    """A histogram of the score under each main condition, with the gate's threshold.

    Scores beyond the axis count in its end bins. Returns ``None`` where no clean row has a finite score.
    """
    labels = _main_conditions(results)
    samples = {name: results.rows[name]["score"].double().numpy() for name in labels}
    finite = {name: sample[np.isfinite(sample)] for name, sample in samples.items()}
    if not len(finite["clean"]):
        return None
    samples = {name: sample[~np.isnan(sample)] for name, sample in samples.items() if len(finite[name])}
    threshold = float(results.summary["threshold"])
    edges, logarithmic = _score_bins(finite["clean"], np.concatenate(list(finite.values())), threshold)

    title = f"Scores; right of the dashed line at {threshold:.3g} is deferred" if math.isfinite(threshold) else "Scores"
    figure, panels = stacked_panels(title, len(samples), left=0.06)
    if logarithmic:
        _use_log_scale(panels[0])
    for axes, (name, sample) in zip(panels, samples.items(), strict=True):
        # A bin holds its right edge, as the gate answers a score that equals its threshold.
        counts = np.bincount(np.searchsorted(edges[1:-1], sample), minlength=len(edges) - 1)
        axes.stairs(counts, edges, color=COLOURS[name], fill=True)
        axes.set(yticks=[], ylim=(0, 1.5 * counts.max()))
        caption = f"{labels[name]}: {results.estimate(name, 'deferral').value:.0%} deferred"
        axes.text(0.01, 0.98, caption, transform=axes.transAxes, va="top", fontsize=8)
        if math.isfinite(threshold):
            axes.axvline(threshold, ymax=0.68, color="black", linestyle="--", linewidth=1)
    score = results.summary["score"]
    panels[-1].set_xlabel(f"Score ({SCORE_NAMES.get(score, score)}); larger is less sure")
    return figure


def _score_bins(clean: np.ndarray, pooled: np.ndarray, threshold: float) -> tuple[np.ndarray, bool]:
    """The bins' edges, and whether they are logarithmic. No bin lies on both sides of the threshold."""
    low = pooled.min()
    high = pooled.max()
    anchor = threshold if math.isfinite(threshold) else high
    spans_decades = low >= 0 and high > 100 * np.quantile(clean, 0.1)
    if spans_decades and anchor > 0:
        low = max(np.quantile(clean, 0.01), high * 1e-9)
        low = min(low, anchor)  # or answered rows would be counted right of the threshold
        return anchor * np.exp(_edges_through_zero(math.log(low / anchor), math.log(high / anchor))), True
    return anchor + _edges_through_zero(low - anchor, high - anchor), False


def _edges_through_zero(low: float, high: float) -> np.ndarray:
    """Multiples of one width, from below ``low`` up to ``high`` at least."""
    width = ((high - low) or 1.0) / SCORE_BINS
    first = math.ceil(low / width) - 1
    last = math.ceil(high / width)
    return width * np.arange(first, last + 1)


def _use_log_scale(axes: Axes) -> None:
    axes.set_xscale("log")
    axes.xaxis.set_major_locator(LogLocator(numticks=6))
    axes.xaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))  # the default needs mathtext
    axes.minorticks_off()


@styled
def uncertainty_split(results: Results) -> Figure | None:
    """Epistemic against aleatoric uncertainty, for right, wrong and unfamiliar rows.

    Returns ``None`` where the epistemic part is undefined, as it is with one draw.
    """
    clean = _scatter_sample(results.rows["clean"])
    if not len(clean["epistemic"]):
        return None
    figure, axes = single_panel("Where the doubt comes from", "Aleatoric: noise in the data", "Epistemic: lack of data")

    def scatter(rows: dict[str, Tensor], chosen: Tensor | slice, label: str, colour: str, marker: str) -> None:
        aleatoric = rows["aleatoric"][chosen].numpy()
        epistemic = rows["epistemic"][chosen].numpy()
        if len(aleatoric):
            axes.plot(aleatoric, epistemic, marker, markersize=3, alpha=0.5, color=colour, label=label)

    if "ood" in results.rows:
        scatter(_scatter_sample(results.rows["ood"]), slice(None), "Unfamiliar", COLOURS["ood"], "^")
    wrong = clean["wrong"]
    labels = ("Right", "Wrong")
    if wrong.is_floating_point():
        wrong = wrong > wrong.mean()
        labels = ("Fewer errors than average", "More")
    scatter(clean, ~wrong, labels[0], COLOURS["clean"], ".")
    scatter(clean, wrong, labels[1], COLOURS["pgd"], "x")
    legend(axes, markerscale=2)
    return figure


def _scatter_sample(rows: dict[str, Tensor]) -> dict[str, Tensor]:
    """Rows that can be drawn, from the whole data set: its first rows may all be of one class."""
    drawable = (rows["aleatoric"] + rows["epistemic"]).isfinite().nonzero()[:, 0]
    chosen = drawable[torch.from_numpy(evenly_spaced(len(drawable), SCATTER_POINTS))]
    return {column: rows[column][chosen] for column in ("aleatoric", "epistemic", "wrong") if column in rows}


def _main_conditions(results: Results) -> dict[str, str]:
    """The label of each threat's first condition, which bears the threat's own name."""
    return {name: wording.short_title(results.conditions[name]) for name in COLOURS if name in results.conditions}
