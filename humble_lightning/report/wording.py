"""How metrics, conditions and runs are named and printed.

A metric or threat that is not listed here is still shown: under its own name, and as a plain number.
"""

import math
from typing import Any, Protocol

from humble_lightning.metrics.intervals import Estimate

#: Names for readers, in the order of the tables' columns.
METRICS = {
    "accuracy": "Accuracy",
    "dice": "Dice",
    "iou": "IoU",
    "macro_f1": "Macro F1",
    "ece": "ECE",
    "deferral": "Deferred",
    "unfamiliar": "Unfamiliar",
    "risk": "Risk",
    "wrong_answered": "Wrong and answered",
    "missed": "Missed by the set",
    "cost": "Cost",
    "draws": "Draws used",
    "misses": "Misses",
    "group_risk": "Risk, groups alike",
    "nll": "NLL",
    "brier": "Brier",
    "aurc": "AURC",
    "error_auroc": "AUROC for errors",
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
    "agreement": "Agreement",
    "total_variation": "Total variation",
    "overconfidence": "Overconfidence",
    "r_hat": "R-hat",
    "error": "Error",
    "passed": "Not deferred",
    "mse": "Squared error",
}
#: The metrics that are shown as percentages.
RATES = {
    "overconfidence",
    "agreement",
    "unfamiliar",
    "accuracy",
    "ece",
    "deferral",
    "risk",
    "wrong_answered",
    "missed",
    "misses",
    "group_risk",
    "aurc",
    "ece_equal_mass",
    "ece_classwise",
    "ece_unscaled",
    "set_coverage",
    "interval_coverage",
    "fpr95",
    "error",
    "passed",
}
#: Names for readers, in the order of the tables.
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
TERMS = {
    "accuracy": "the share that would be right if all were answered.",
    "deferral": "the share handed to a person.",
    "risk": "the share of the answered cases that is wrong.",
    "wrong_answered": "the share of all cases that gets a wrong answer. Compare this under attack.",
    "ece": "how far the stated confidence is from the share that is right, on average.",
    "ece_equal_mass": "ECE over bins that hold equally many cases.",
    "ece_classwise": "ECE of each class's probability.",
    "overconfidence": "mean confidence minus accuracy. Below 0 it is too modest.",
    "nll": "how surprised it is by the truth. Lower is better.",
    "brier": "the squared error of its probabilities.",
    "aurc": "the mean risk over all deferral rates.",
    "auroc": "how often it ranks a positive case above a negative one. 0.5 is chance.",
    "error_auroc": "how often a wrong label has less confidence than a right one.",
    "fpr95": "the share of unfamiliar inputs that pass when 95% of familiar ones do.",
    "unfamiliar": "the share flagged as unlike the training data.",
    "misses": "the share of its cases that gets a wrong answer.",
    "missed": "the share of what is to be found that is not flagged.",
    "group_risk": "the risk if every group weighs the same.",
    "set_coverage": "how often its set of labels, or its range, holds the truth.",
    "set_size": "how many labels a set holds.",
    "dice": "the overlap of prediction and truth, from 0 to 1. Also called F1.",
    "iou": "their intersection over their union.",
    "macro_f1": "the overlap of prediction and truth, as a mean over classes.",
    "rmse": "the typical error, in the target's units.",
    "answered_rmse": "the same, among the answered cases.",
    "interval_coverage": "how often the predicted range holds the truth.",
    "interval_width": "how wide that range is.",
    "acceptance": "the share of moves that were kept, best near 0.8.",
    "divergences": "moves that broke down, best 0.",
    "r_hat": "near 1 if the chains agree, and bad above 1.1.",
    "effective_samples": "how many independent samples the draws are worth.",
}
INTERVALS = (
    "Brackets and small figures are 95% intervals: how far a figure could move with other cases of the same kind."
)
CAPTIONS = {
    "reliability": "Points on the diagonal mean that its confidence can be taken at its word. Below, it is too sure.",
    "risk_coverage": "The fewer cases it answers, the smaller the error should be.",
    "scores": "The gate hands over the cases with the highest scores.",
    "uncertainty_split": "More training data reduces the doubt that goes upwards, and not that which goes right.",
    "risk_by_epsilon": "Epsilon is how far the attacker may change each input.",
    "shift": "Deferral should rise as the images get worse.",
    "confusions": "Numbers off the diagonal are wrong answers, except in the last column.",
    "residuals": "A slope or a funnel shows where it is biased or less exact.",
    "novelty": "The further apart the curves, the better it notices other data.",
    "learning": "Choosing well pays where its line is above that of random choice, or for an error below it.",
}
EMPTY_GALLERIES = {"deferred": "No image was deferred.", "confidently_wrong": "No answered image was wrong."}
NORMS = {"linf": "L∞", "l2": "L2"}
NOT_CHECKED = "What was measured was not checked against the project's own step."


class Interval(Protocol):
    """Anything with two ends, such as an ``Estimate``."""

    @property
    def low(self) -> float: ...

    @property
    def high(self) -> float: ...


def readable(key: str) -> str:
    """Returns a key as words: ``mean_overlap`` becomes ``Mean overlap``."""
    words = key.replace("_", " ")
    return words[:1].upper() + words[1:]


def metric_name(metric: str) -> str:
    """Returns what readers see in place of a metric's key."""
    return METRICS.get(metric) or readable(metric)


def threat_name(threat: str) -> str:
    """Returns what readers see in place of a threat's key."""
    return THREATS.get(threat) or readable(threat)


def heading(metric: str) -> str:
    """Returns the heading of a metric's column, which carries the percent sign of a rate."""
    if metric in RATES:
        return f"{metric_name(metric)} %"
    return metric_name(metric)


def number(metric: str, value: float) -> str:
    """Returns a value as it stands under the metric's ``heading``."""
    if math.isnan(value):
        return "undefined"
    if metric in RATES:
        decimals = 2 if 0 < abs(value) < 0.1 else 1
        return f"{100 * value:.{decimals}f}"
    if 0.01 <= abs(value) < 100:
        return f"{value:.3f}"
    return f"{value:.4g}"


def interval(metric: str, estimate: Interval) -> str:
    """Returns both ends as text, or nothing where there is no interval."""
    if math.isnan(estimate.low):
        return ""
    return f"{number(metric, estimate.low)} to {number(metric, estimate.high)}"


def with_unit(metric: str, value: float) -> str:
    """Returns a value as it stands in a sentence."""
    return number(metric, value) + "%" * (metric in RATES and not math.isnan(value))


def stated(metric: str, estimate: Estimate) -> str:
    """Returns a value as it stands in a sentence, with its interval in brackets."""
    ends = interval(metric, estimate)
    return with_unit(metric, estimate.value) + (f" ({ends})" if ends else "")


def explained(metric: str) -> str:
    """Returns a metric's heading, with its meaning where that is known."""
    return f"{heading(metric)}: {TERMS[metric]}" if metric in TERMS else heading(metric)


def threshold(summary: dict[str, Any]) -> str:
    """Returns the gate's threshold."""
    value = float(summary["threshold"])
    return {math.inf: "none, so that it answers all", -math.inf: "below every score"}.get(value, f"{value:.4g}")


def counts_in_255ths(settings: dict[str, Any]) -> bool:
    """Returns whether an attack's budget is on pixels in [0, 1], where papers give it in 255ths."""
    bounds = settings.get("bounds", (0, 1)) or ()
    return settings["norm"] == "linf" and list(bounds) == [0, 1]


def budget(settings: dict[str, Any]) -> str:
    """Returns an attack's norm and epsilon, such as ``L∞ 8/255``."""
    norm = NORMS[settings["norm"]]
    if counts_in_255ths(settings):
        return f"{norm} {settings['epsilon'] * 255:.3g}/255"
    return f"{norm} {settings['epsilon']:.3g}"


def effort(settings: dict[str, Any]) -> str:
    """Returns how hard an attack tries, such as ``20 steps, 3 starts``."""
    steps = f"{settings['steps']} steps"
    if settings["restarts"] > 1:
        return f"{steps}, {settings['restarts']} starts"
    return steps


def short_title(condition: dict[str, Any]) -> str:
    """Returns a condition's threat and budget, for a legend."""
    name = threat_name(condition["threat"])
    if "epsilon" in condition["settings"]:
        return f"{name}, {budget(condition['settings'])}"
    return name


def title(condition: dict[str, Any]) -> str:
    """Returns the title of a condition's table."""
    threat = condition["threat"]
    settings = condition["settings"]
    if threat == "shift":
        return f"Shift: {settings['shift']}, severity {settings['severity']}"
    if threat == "worst":
        attacks = dict.fromkeys(attack["threat"] for attack in settings["attacks"])
        largest = settings["attacks"][0] | {"epsilon": settings["epsilon"]}
        return f"Worst case, {budget(largest)} ({', '.join(attacks)})"
    if "epsilon" in settings:
        return f"{short_title(condition)}, {effort(settings)}"
    return short_title(condition)


def is_unchecked(summary: dict[str, Any]) -> bool:
    """Returns whether a run says that it was not checked against the project's step. Older results do not say."""
    adapter = summary.get("adapter")
    return adapter is not None and not adapter["checked"]


def adapter_sentence(summary: dict[str, Any]) -> str:
    """Returns what a run measured and whether that was checked, or nothing where its results do not say."""
    adapter = summary.get("adapter")
    if adapter is None:
        return ""
    description = adapter["description"].removesuffix(".")
    if adapter["checked"]:
        return f"{description}. This was checked against the project's own step."
    return f"{description}. This was not checked against the project's own step."


def gate_sentence(summary: dict[str, Any]) -> str:
    """Returns a run's draws, score and gate."""
    calibration = summary["calibration"] or {}
    draws = "1 draw" if summary["draws"] == 1 else f"{summary['draws']} draws"
    parts = [f"{draws}, score {summary['score']}, threshold {threshold(summary)}"]
    if calibration:
        parts.append(f"gate defers {calibration['deferral_achieved']:.1%} of {calibration['rows']:,} calibration rows")
    if calibration.get("groups"):
        parts[-1] += f" in {calibration['groups']:,} groups, which weigh the same in any promise"
    if summary["temperature"] is not None:
        parts.append(f"temperature {summary['temperature']:.2f}")
    return "; ".join(parts) + "."
