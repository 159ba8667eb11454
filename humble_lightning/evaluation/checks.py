"""Plain-language warnings about results that look better than they are."""

from collections.abc import Iterator
from typing import Any

from torch import Tensor

from humble_lightning.core.task import Task
from humble_lightning.evaluation.breakdown import much_worse
from humble_lightning.evaluation.results import Results
from humble_lightning.metrics.detection import auroc

# Below this share of the total uncertainty, disagreement changes no decision.
LEAST_EPISTEMIC_SHARE = 1e-3
# With fewer errors, or fewer right answers, the interval is too wide to say anything of the score.
LEAST_ERRORS = 20


def run_checks(results: Results, task: Task, metrics: dict[str, Any], masked_rows: list[bool]) -> list[dict[str, str]]:
    """Each finding's ``check`` and ``message``. ``masked_rows`` says of each probed row whether it hid its gradient."""
    rows = results.rows["clean"]
    found = [*_model(results, task.beats_chance(rows, metrics)), *task.checks(rows, metrics)]
    clean = results.conditions["clean"]
    if task.parts(rows) is not None:  # of pixels, the rare classes are always the harder
        found += [("classes", message) for message in much_worse(clean["classes"], task.part_name)]
    found += [("slices", message) for message in much_worse(clean.get("slices", []), "slice")]
    found += _attacks(results, masked_rows)
    return [{"check": name, "message": message} for name, message in found]


def _model(results: Results, beats_chance: bool) -> Iterator[tuple[str, str]]:
    rows = results.rows["clean"]
    if not beats_chance:
        yield "chance", "The model is not shown to be better than chance: one constant answer would do about as well."
    epistemic = rows["epistemic"].nanmean()
    if results.summary["draws"] > 1 and epistemic <= LEAST_EPISTEMIC_SHARE * (epistemic + rows["aleatoric"].nanmean()):
        yield "draws", "The draws hardly differ, so the method adds nothing to one network and sees no lack of data."
    bad = ~(rows["error"] <= rows["error"].nanmean())
    if min(bad.sum(), (~bad).sum()) >= LEAST_ERRORS and (separation := auroc(rows["score"], bad)).low <= 0.5:
        message = f"The score is not shown to separate errors from right answers (AUROC {separation.value:.2f})"
        yield "score", f"{message}, so deferring by it may be no better than deferring at random."
    if _unlike_calibration(results):
        name = results.summary["error_name"].lower()
        figures = f"{rows['error'].nanmean():.3g} here and {results.summary['calibration']['error']['mean']:.3g} there"
        message = f"These rows are unlike the calibration rows: the {name} is {figures}"
        yield "calibration", f"{message}. The gate, the intervals and any guarantee do not carry over."
    for name, condition in results.conditions.items():
        if count := condition["invalid"]:
            message = f"{count} of {condition['rows']} {name} rows gave outputs that are not finite."
            yield "invalid", f"{message} They count as deferred and wrong, and are left out of the means and the ECE."


def _unlike_calibration(results: Results) -> bool:
    """Whether one mean error is twice the other, by far more than noise."""
    fitted = results.summary["calibration"] or {}
    errors = results.rows["clean"]["error"].double()
    errors = errors[errors.isfinite()]
    if "error" not in fitted or min(len(errors), fitted["rows"]) < LEAST_ERRORS:
        return False
    lower, higher = sorted((float(errors.mean()), fitted["error"]["mean"]))
    spread = max(float(errors.std()), fitted["error"]["std"])
    return higher > 2 * lower and higher - lower > 4 * spread * (1 / len(errors) + 1 / fitted["rows"]) ** 0.5


def _attacks(results: Results, masked_rows: list[bool]) -> Iterator[tuple[str, str]]:
    masked = "Gradients are masked: {}. The direct attacks' figures flatter the model."
    if sum(masked_rows) > len(masked_rows) / 4:
        yield "masked", masked.format(f"{sum(masked_rows)} of {len(masked_rows)} rows tried have none, or a false one")
    for name, transfer in results.under("transfer").items():
        clean = results.estimate("clean", "deferral")
        attacked = results.estimate(name, "deferral")
        if attacked.high < clean.low:
            message = f"Deferral falls from {clean.value:.1%} to {attacked.value:.1%} under the {name} attack"
            yield "deferral", f"{message}: the model grows more sure of itself when it is attacked."
        for direct, condition in (results.under("pgd") | results.under("adaptive")).items():
            same_budget = all(condition["settings"][key] == transfer["settings"][key] for key in ("epsilon", "norm"))
            if same_budget and _errs_more(results.rows[name]["wrong"], results.rows[direct]["wrong"]):
                yield "masked", masked.format(f"{name} causes more errors than {direct}, which sees the weights")


def _errs_more(first: Tensor, second: Tensor) -> bool:
    """McNemar's test, on the rows that both have."""
    count = min(len(first), len(second))
    differences = first[:count].double() - second[:count].double()
    return bool(differences.sum() > 2 * differences.square().sum().sqrt())
