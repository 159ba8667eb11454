"""How metrics and conditions are named and printed."""

import math
from typing import Any

METRICS = {
    "accuracy": "Accuracy",
    "ece": "ECE",
    "deferral": "Deferred",
    "risk": "Risk",
    "wrong_answered": "Wrong and answered",
    "nll": "NLL",
    "brier": "Brier",
    "aurc": "AURC",
    "ece_equal_mass": "ECE, equal mass",
    "ece_classwise": "ECE, class-wise",
    "ece_unscaled": "ECE, no temperature",
    "nll_unscaled": "NLL, no temperature",
    "set_coverage": "Set coverage",
    "set_size": "Set size",
    "rmse": "RMSE",
    "answered_rmse": "RMSE, answered",
    "interval_coverage": "Interval coverage",
    "interval_width": "Interval width",
    "auroc": "AUROC",
    "fpr95": "FPR at 95%",
    "error": "Error",
    "passed": "Not deferred",
    "mse": "Squared error",
}
PLAIN_NUMBERS = ("nll", "nll_unscaled", "brier", "set_size", "rmse", "answered_rmse", "interval_width", "auroc", "mse")
THREATS = {
    "clean": "Clean",
    "worst": "Worst case",
    "transfer": "Transferred PGD",
    "pgd": "Direct PGD",
    "adaptive": "Adaptive PGD",
    "ood": "Unfamiliar inputs",
    "shift": "Shift",
}
EXPLANATIONS = {
    "clean": "The evaluation rows as they are.",
    "worst": "Each row's worst outcome when clean or under any attack that was run within this budget.",
    "transfer": "Made on a separately trained model, by an attacker who cannot see these weights.",
    "pgd": "The attacker sees every draw, and ignores the gate.",
    "adaptive": "The attacker sees the gate too, and seeks wrong answers that pass it. Rows it cannot fool stay clean.",
    "ood": "Inputs from other data, which should be deferred. FPR is the share that pass when 95% of clean ones do.",
    "shift": "Corrupted images. Severity runs from 1 to 5.",
}


def heading(metric: str) -> str:
    return METRICS[metric] + ("" if metric in PLAIN_NUMBERS else " %")


def number(metric: str, value: float) -> str:
    if math.isnan(value):
        return "undefined"
    if metric in PLAIN_NUMBERS:
        return f"{value:.3f}" if 0.01 <= abs(value) < 100 else f"{value:.4g}"
    return f"{100 * value:.2f}" if 0 < abs(value) < 0.1 else f"{100 * value:.1f}"


def interval(metric: str, estimate: Any) -> str:
    """Of anything with a ``low`` and a ``high``."""
    return "" if math.isnan(estimate.low) else f"{number(metric, estimate.low)} to {number(metric, estimate.high)}"


def budget(settings: dict[str, Any]) -> str:
    epsilon = settings["epsilon"]
    in_bytes = settings["norm"] == "linf" and list(settings.get("bounds", (0, 1)) or ()) == [0, 1]
    return f"{'L∞' if settings['norm'] == 'linf' else 'L2'} " + (
        f"{epsilon * 255:.3g}/255" if in_bytes else f"{epsilon:.3g}"
    )


def title(condition: dict[str, Any]) -> str:
    threat, settings = condition["threat"], condition["settings"]
    if threat == "shift":
        return f"Shift: {settings['shift']}, severity {settings['severity']}"
    if threat == "worst":
        names = dict.fromkeys(attack["threat"] for attack in settings["attacks"])
        return f"Worst case, {budget(settings['attacks'][0] | {'epsilon': settings['epsilon']})} ({', '.join(names)})"
    if "epsilon" in settings:
        restarts = f", {settings['restarts']} starts" * (settings["restarts"] > 1)
        return f"{THREATS[threat]}, {budget(settings)}, {settings['steps']} steps{restarts}"
    return THREATS[threat]


def gate_sentence(summary: dict[str, Any]) -> str:
    fitted = summary["calibration"] or {}
    parts = [f"{summary['draws']} draw{'s' * (summary['draws'] > 1)}, score {summary['score']}"]
    if fitted:
        parts.append(f"gate defers {fitted['deferral_achieved']:.1%} of {fitted['rows']:,} calibration rows")
    if summary["temperature"] is not None:
        parts.append(f"temperature {summary['temperature']:.2f}")
    if fitted.get("max_risk") and fitted["guaranteed"]:
        promise = f"risk at most {fitted['max_risk']:.2%} with {fitted['confidence']:.0%} confidence"
        parts.append(f"{promise}, for data like the calibration rows and not under attack")
    return "; ".join(parts) + "."
