"""Fits a Predictor's temperature, conformal thresholds and gate on calibration rows."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from humble_lightning.calibration.gate import deferral_threshold, risk_grid, risk_threshold, rows_needed
from humble_lightning.core.draws import nearly_equal
from humble_lightning.core.inputs import Inputs, join_rows, row_count, take_rows, to_device
from humble_lightning.core.network import Architecture
from humble_lightning.core.predictor import Predictor
from humble_lightning.core.task import Mixture, Task
from humble_lightning.errors import HumbleError, check_fraction

DEFAULT_DEFERRAL = 0.25
TUNING_SHARE = 0.25


@dataclass(frozen=True)
class Gate:
    """What the gate aims at: a share of inputs deferred, or a bound on the error among the answered."""

    deferral: float | None = None
    max_risk: float | None = None
    confidence: float = 0.95

    def __post_init__(self) -> None:
        if self.deferral is not None and self.max_risk is not None:
            raise HumbleError("Set either deferral or max_risk, not both: each decides the threshold alone.")
        if self.deferral is not None:
            check_fraction("deferral", self.deferral, ends=True)
        if self.max_risk is not None:
            check_fraction("max_risk", self.max_risk)
        check_fraction("confidence", self.confidence)

    @property
    def share(self) -> float:
        """To defer, where no risk is set."""
        return DEFAULT_DEFERRAL if self.deferral is None else self.deferral


def tuning_rows(count: int) -> Tensor:
    """Marks the calibration rows that may be learnt from when the others back a guarantee.

    A row's mark depends on its position alone, so methods that read only the first rows agree with ``fit_mixture``.
    """
    return torch.rand(count, generator=torch.Generator().manual_seed(0), dtype=torch.float64) < TUNING_SHARE


def promises(task: Task, gate: Gate) -> bool:
    return task.conformal is not None or gate.max_risk is not None


def calibrate(predictor: Predictor, batches: Iterable[tuple[Inputs, Any]], gate: Gate | None = None) -> Predictor:
    """Calibrates in place on ``(inputs, target)`` batches that neither trained nor will evaluate the model."""
    parts: list[Mixture] = []
    for inputs, target in batches:
        if not parts:
            inspect_predictor(predictor, to_device(inputs, predictor.device))
        parts.append(observe_rows(predictor, inputs, target))
    fit_mixture(predictor, parts, gate or Gate())
    return predictor


@torch.no_grad()
def observe_rows(predictor: Predictor, inputs: Inputs, target: Any) -> Mixture:
    predictor.inputs.observe(inputs)
    mixture = predictor.observe(inputs)
    return to_device(mixture | {"target": predictor.task.targets(target, mixture)}, "cpu")


@torch.no_grad()
def fit_mixture(predictor: Predictor, parts: list[Mixture], gate: Gate, method_tuned: bool = False) -> None:
    """Fits on what ``observe_rows`` returned, and records the outcome in ``predictor.info["calibration"]``."""
    if not parts:
        raise HumbleError("The calibration data has no rows.")
    task, rows = predictor.task.cpu(), join_rows(parts)
    tuning = held_out = rows
    if promises(task, gate) and (task.tunes or method_tuned or gate.max_risk is not None):
        marks = tuning_rows(len(rows["target"]))
        tuning, held_out = take_rows(rows, marks), take_rows(rows, ~marks)
    notes = task.tune(tuning, tuning["target"]) if task.tunes else []
    if task.conformal:
        notes += task.conformalise(held_out, held_out["target"])
    if gate.max_risk is None:
        deferral = gate.share
        predictor.threshold = deferral_threshold(predictor.decide(rows).score, deferral)
    else:
        deferral = None
        notes += _fit_risk_gate(predictor, tuning, held_out, gate.max_risk, gate.confidence)
    count, achieved = len(rows["target"]), float(predictor.decide(rows).deferred.double().mean())
    if deferral is not None and abs(achieved - deferral) > min(0.05, max(0.01, 1 / count)):
        notes.append(
            f"The gate defers {achieved:.1%} of the {count} calibration rows, not {deferral:.1%}: scores are tied, "
            "invalid or too few."
        )
    predictor.task.to(predictor.device)
    predictor.info["calibration"] = {
        "rows": count,
        "deferral_asked": deferral,
        "deferral_achieved": achieved,
        "max_risk": gate.max_risk,
        "confidence": gate.confidence,
        "guaranteed": promises(task, gate) and predictor.threshold > -math.inf,
        "notes": notes,
    }


def _fit_risk_gate(
    predictor: Predictor, tuning: Mixture, held_out: Mixture, max_risk: float, confidence: float
) -> list[str]:
    count = len(held_out["target"])
    grid = risk_grid(predictor.decide(tuning).score, count, max_risk, confidence)
    wrong = predictor.task.wrong(held_out, held_out["target"])
    predictor.threshold = risk_threshold(predictor.decide(held_out).score, wrong, grid, max_risk, confidence)
    if predictor.threshold > -math.inf:
        return []
    aim = f"a risk of at most {max_risk:.2%} with {confidence:.0%} confidence"
    needed = math.ceil(rows_needed(max_risk, confidence) / (1 - TUNING_SHARE))
    if count < rows_needed(max_risk, confidence):
        return [f"Everything is deferred: the calibration set is too small. Showing {aim} takes {needed} rows or more."]
    return [
        f"Everything is deferred: no threshold could be shown to give {aim}. The model errs too often, or the "
        "calibration set is too small to tell."
    ]


@torch.no_grad()
def inspect_predictor(predictor: Predictor, inputs: Inputs) -> None:
    """Plans how the draws run, and refuses a module whose answers could not be trusted to repeat."""
    network, draws = predictor.draws.network, predictor.draws
    inspect_outputs(network.architecture, predictor.task, take_rows(inputs, slice(16)))
    draws.prepare(inputs)
    last = min(3, row_count(inputs) - 1)
    together, apart = draws(take_rows(inputs, [0, last, last])), draws(take_rows(inputs, [0, 0]))
    if together.shape[1] != 3:
        raise HumbleError("The module's inputs and outputs need one row for each example along their first axis.")
    if not nearly_equal(together[:, 0], apart[:, 0]):
        raise HumbleError(
            "The module gives the same input different outputs from call to call, or beside other rows, even in "
            "evaluation mode, so no threshold would hold. Look for dropout or noise that ignores self.training, and "
            "for normalisation over the batch."
        )


@torch.no_grad()
def inspect_outputs(architecture: Architecture, task: Task, inputs: Inputs) -> None:
    with architecture.evaluating(), _Squashes() as squashes:
        outputs = architecture.call({}, inputs)
    task.check_outputs(outputs, any(outputs.data_ptr() == result.data_ptr() for result in squashes.last))


class _Squashes(TorchFunctionMode):
    """Keeps the result of the latest softmax or sigmoid."""

    def __init__(self) -> None:
        super().__init__()
        self.last: list[Tensor] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        name = getattr(func, "__name__", "")
        if name in ("softmax", "sigmoid"):
            self.last = [result]
        elif name.endswith("_") and not name.startswith("_"):
            self.last = []  # changed in place since
        return result
