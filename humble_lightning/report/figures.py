"""The figures of one run, as PNG files beside its results."""

import math
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
import torch
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, PercentFormatter

from humble_lightning.evaluation.conditions import ATTACKS
from humble_lightning.evaluation.results import Results
from humble_lightning.metrics.deferral import risk_coverage_curve
from humble_lightning.metrics.intervals import rate_estimate
from humble_lightning.report import wording

COLOURS = {"clean": "#0072b2", "transfer": "#e69f00", "pgd": "#d55e00", "adaptive": "#cc79a7", "ood": "#009e73"}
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
GALLERIES = {
    "deferred": "Deferred, most doubtful first",
    "confidently_wrong": "Wrong and answered, most confident first",
}
MOST_POINTS = 2000
ORDER = ("reliability", "risk_coverage", "scores", "uncertainty_split", "risk_by_epsilon", "shift", *GALLERIES)


def draw_figures(results: Results) -> dict[str, Path]:
    assert results.folder is not None
    paths = {}
    with matplotlib.rc_context(STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")
        for name, figure in _figures(results):
            paths[name] = results.folder / "figures" / f"{name}.png"
            paths[name].parent.mkdir(exist_ok=True)
            figure.savefig(paths[name], dpi=120, pil_kwargs={"compress_level": 3})
    return paths


def _figures(results: Results) -> Iterator[tuple[str, Figure]]:
    makers: dict[str, Callable[[Results], Figure | None]] = {
        "reliability": _reliability,
        "risk_coverage": _risk_coverage,
        "scores": _scores,
        "uncertainty_split": _split,
        "risk_by_epsilon": _by_epsilon,
        "shift": _by_severity,
    }
    for name, make in makers.items():
        if (figure := make(results)) is not None:
            yield name, figure
    for name, images in results.galleries.items():
        yield name, _gallery(GALLERIES[name], images)


def _axes(title: str, x: str, y: str) -> tuple[Figure, Any]:
    figure, (axes,) = _panels(title, 1, left=0.14)
    axes.set(xlabel=x, ylabel=y)
    return figure, axes


def _panels(title: str, count: int, left: float = 0.18, right: float = 0.96) -> tuple[Figure, Any]:
    """With fixed margins: fitting them would draw each figure twice."""
    figure = Figure(figsize=(4.8, 3.6))
    margins = {"left": left, "right": right, "top": 0.91, "bottom": 0.14}
    panels = figure.subplots(count, sharex=True, squeeze=False, gridspec_kw=margins)[:, 0]
    panels[0].set_title(title, y=1.02)
    return figure, panels


def _main_conditions(results: Results) -> dict[str, str]:
    """The first of each threat, with its label."""
    shown = {name: results.conditions[name] for name in COLOURS if name in results.conditions}
    return {name: ", ".join(wording.title(condition).split(", ")[:2]) for name, condition in shown.items()}


def _reliability(results: Results) -> Figure:
    curve = results.summary["reliability"]
    figure, axes = _axes("Reliability: 95% intervals, row counts, and the ideal", *curve["axes"])
    axes.plot([0, 1], [0, 1], color="0.6", linestyle="--")
    observed = np.array([rate_estimate(*pair) for pair in zip(curve["hits"], curve["rows"], strict=True)]).reshape(
        -1, 3
    )
    spans = np.abs(observed[:, 1:] - observed[:, :1]).T
    axes.errorbar(curve["stated"], observed[:, 0], spans, fmt="o", markersize=4, elinewidth=0.8, color=COLOURS["clean"])
    for stated, rows in zip(curve["stated"], curve["rows"], strict=True):
        axes.text(stated, -0.13, f"{rows:.0f}", rotation=90, ha="center", va="bottom", fontsize=7, color="0.35")
    axes.set(xlim=(0, 1.03), ylim=(-0.15, 1.03), yticks=np.linspace(0, 1, 6))
    return figure


def _risk_coverage(results: Results) -> Figure:
    error = results.summary["error_name"]
    figure, axes = _axes("Risk against coverage; dots mark the gate", "Share answered", f"{error} among answered")
    for name, label in _main_conditions(results).items():
        if "error" in (rows := results.rows[name]):
            curve = risk_coverage_curve(rows["score"], rows["error"].nan_to_num())
            at = torch.linspace(min(9, len(curve) - 1), len(curve) - 1, 400).long()  # the first few rows are noise
            axes.plot((at + 1) / len(curve), curve[at], color=COLOURS[name], label=label)
            if (answered := ~rows["deferred"]).any():
                axes.plot(answered.double().mean(), rows["error"][answered].mean(), "o", color=COLOURS[name])
    axes.set(xlim=(0, 1.02), ylim=(0, None))
    axes.xaxis.set_major_formatter(PercentFormatter(1))
    if "rate" in error:
        axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.legend()
    return figure


def _scores(results: Results) -> Figure | None:
    labels, threshold = _main_conditions(results), float(results.summary["threshold"])
    scores = {name: (values := results.rows[name]["score"].double().numpy())[np.isfinite(values)] for name in labels}
    if not len(scores["clean"]):
        return None
    figure, panels = _panels("Scores; right of the dashed threshold is deferred", len(scores), left=0.06)
    every = np.concatenate(list(scores.values()))
    low, high = every.min(), every.max()
    if low >= 0 and high > 100 * np.quantile(scores["clean"], 0.1) and high > 0:
        edges = np.geomspace(max(np.quantile(scores["clean"], 0.01), high * 1e-9), high, 31)
        panels[0].set_xscale("log")
        panels[0].xaxis.set_major_locator(LogLocator(numticks=6))
        panels[0].xaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
        panels[0].minorticks_off()
    else:
        edges = np.linspace(low, high if high > low else low + 1, 31)
    for axes, (name, values) in zip(panels, scores.items(), strict=True):
        counts = np.histogram(values.clip(edges[0], edges[-1]), edges)[0]
        axes.stairs(counts, edges, color=COLOURS[name], fill=True)
        axes.set(yticks=[], ylim=(0, 1.5 * max(1, counts.max())))
        deferred = results.estimate(name, "deferral").value
        axes.text(
            0.01, 0.98, f"{labels[name]}: {deferred:.0%} deferred", transform=axes.transAxes, va="top", fontsize=8
        )
        if math.isfinite(threshold):
            axes.axvline(threshold, ymax=0.68, color="black", linestyle="--", linewidth=1)
    panels[-1].set_xlabel(f"Score ({results.summary['score']}); larger is less sure")
    return figure


def _split(results: Results) -> Figure | None:
    rows = results.rows["clean"]
    if rows["epistemic"].isnan().all():
        return None
    figure, axes = _axes("Where the doubt comes from", "Aleatoric: noise in the data", "Epistemic: lack of data")
    groups = [("Right", rows, ~rows["wrong"], COLOURS["clean"]), ("Wrong", rows, rows["wrong"], COLOURS["pgd"])]
    if (unfamiliar := results.rows.get("ood")) is not None:
        groups.insert(0, ("Unfamiliar", unfamiliar, torch.ones_like(unfamiliar["deferred"]), COLOURS["ood"]))
    for label, part, chosen, colour in groups:
        points = (part[column][:MOST_POINTS][chosen[:MOST_POINTS]] for column in ("aleatoric", "epistemic"))
        axes.plot(*points, ".", markersize=3, alpha=0.5, color=colour, label=label)
    axes.legend(markerscale=3)
    return figure


def _by_epsilon(results: Results) -> Figure | None:
    attacked = {name: each for name, each in results.conditions.items() if each["threat"] in ATTACKS}
    if not attacked:
        return None
    first = next(iter(attacked.values()))["settings"]
    lines: dict[str, list[tuple[float, str]]] = {}
    for name, condition in attacked.items():
        if condition["settings"]["norm"] == first["norm"]:  # budgets of two norms share no axis
            lines.setdefault(condition["threat"], [(0.0, "clean")]).append((condition["settings"]["epsilon"], name))
    figure, panels = _panels("Against the attacker's budget", 2)
    for axes, metric in zip(panels, ("wrong_answered", "risk"), strict=True):
        for threat, points in lines.items():
            _line(axes, results, sorted(points), metric, color=COLOURS[threat], label=wording.THREATS[threat])
        axes.set(ylim=(0, None), ylabel=wording.METRICS[metric].replace(" and ", " and\n"))
    ticks = sorted({epsilon for points in lines.values() for epsilon, _ in points})
    texts = [wording.budget(first | {"epsilon": tick}).split() for tick in ticks]
    panels[1].set_xticks(ticks, [size.removesuffix("/255") for _, size in texts])
    panels[1].set_xlabel(f"Epsilon, {texts[0][0]}" + ", in 255ths" * ("/" in texts[0][1]))
    panels[0].legend()
    return figure


def _by_severity(results: Results) -> Figure | None:
    lines: dict[str, list[tuple[float, str]]] = {}
    for name, condition in results.under("shift").items():
        lines.setdefault(condition["settings"]["shift"], [(0, "clean")]).append(
            (condition["settings"]["severity"], name)
        )
    if not lines:
        return None
    figure, panels = _panels("Under growing shift", 3, right=0.77)
    metrics = [*results.summary["headline"][:2], "deferral"]
    for axes, metric in zip(panels, metrics, strict=True):
        for shift, points in lines.items():
            _line(axes, results, points, metric, label=shift)
        axes.set_ylabel(wording.METRICS[metric])
    panels[0].legend(loc="upper left", bbox_to_anchor=(1, 1))
    panels[-1].set(xlabel="Severity", xticks=range(6))
    return figure


def _line(axes: Any, results: Results, points: list[tuple[float, str]], metric: str, **style: Any) -> None:
    values, at = np.array([results.estimate(name, metric) for _, name in points]), [x for x, _ in points]
    (line,) = axes.plot(at, values[:, 0], "o-", markersize=3, **style)
    axes.fill_between(at, values[:, 1], values[:, 2], color=line.get_color(), alpha=0.15, linewidth=0)
    if metric not in wording.PLAIN_NUMBERS:
        axes.yaxis.set_major_formatter(PercentFormatter(1))


def _gallery(title: str, images: list[tuple[str, torch.Tensor]]) -> Figure:
    figure = Figure(figsize=(4.8, 3.6))
    axes = figure.add_axes((0.02, 0.0, 0.96, 0.91))
    axes.set_title(title, y=1.01)
    for number, (caption, image) in enumerate(images):
        left, top = number % 4, number // 4 * 1.2
        pixels = image.expand(3, -1, -1).permute(1, 2, 0).clamp(0, 1)
        wide, high = (share / max(pixels.shape[:2]) for share in (0.3 * pixels.shape[1], 0.38 * pixels.shape[0]))
        extent = (left + 0.5 - wide, left + 0.5 + wide, top + 0.4 + high, top + 0.4 - high)
        axes.imshow(pixels, extent=extent, aspect="auto", interpolation="nearest")
        text = "\n".join(line if len(line) <= 19 else f"{line[:12]}…{line[-6:]}" for line in caption.splitlines())
        axes.text(left + 0.5, top + 0.82, text, ha="center", va="top", fontsize=7)
    axes.set(xlim=(0, 4), ylim=(3.6, 0))
    axes.set_axis_off()
    return figure
