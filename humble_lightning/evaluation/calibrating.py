"""Fits a Predictor's temperature, conformal thresholds and gate on calibration rows."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from humble_lightning.calibration import drift
from humble_lightning.calibration.gate import deferral_threshold, risk_grid, risk_threshold, rows_needed
from humble_lightning.core.adapter import Adapter, as_adapter
from humble_lightning.core.aims import DEFAULT_CONFIDENCE, Aims
from humble_lightning.core.features import Reading
from humble_lightning.core.network import sharing_copy
from humble_lightning.core.predictor import Predictor, Score
from humble_lightning.core.tags import lots
from humble_lightning.core.task import Mixture, Task
from humble_lightning.core.trees import join_rows, take_rows, to_device
from humble_lightning.errors import HumbleError
from humble_lightning.evaluation import exiting, familiarity
from humble_lightning.evaluation.independence import GROUPS_LOST, neighbours_doubt, repeats_doubt, sampler_doubt
from humble_lightning.evaluation.reading import (
    batches_for,
    check_repeatable,
    inspect_network,
    peek,
    uncalibrated,
    with_tensors,
)
from humble_lightning.scores import as_score

TUNING_SHARE = 0.25


@torch.no_grad()
def calibrate(
    predictor: Predictor | nn.Module,
    loader: Iterable[Any],
    *,
    score: str | Score | None = None,
    names: Sequence[str] | None = None,
    adapter: Adapter | Callable[[Any], Any] | None = None,
    task: str | None = None,
    output: str | None = None,
    ignore_index: int | None = None,
    groups: Any = None,
    training: Iterable[Any] | None = None,
    **aims: Any,
) -> Predictor:
    """Fits a gate, and where they are asked for, a temperature and conformal sets.

    Args:
        predictor: A Predictor, whose draws and settings are kept, or a trained module.
        loader: Batches of rows that did not train the model and will not test it.
        score: What the gate ranks by.
        names: Of the classes or targets.
        adapter: Describes unusual batches or outputs. For a Predictor, only ``inputs``, ``target`` and ``mask`` apply.
        task: The kind of prediction, for a module.
        output: What the module returns, as for ``UncertaintyMonitor``.
        ignore_index: The target of rows or positions that have no label.
        groups: Where a batch says which rows are one sample, such as a patient's: a key, or a function of the batch.
        training: Batches of training rows, for ``novelty``. Without, a third of the calibration rows stand in.
        aims: ``deferral``, ``max_risk``, ``confidence``, ``temperature``, ``conformal``, ``max_missed``, ``costs``,
            ``novelty`` and ``early_exit``, as for the monitor.

    Returns:
        A new Predictor, whose ``info["calibration"]`` has the outcome. ``predictor`` is left as it was.

    >>> rows = [(torch.randn(100, 4), torch.randint(3, (100,)))]
    >>> calibrate(nn.Linear(4, 3), rows, deferral=0.1).info["calibration"]["deferral_achieved"]
    0.1
    """
    declared = as_adapter(adapter, task=task, output_kind=output, ignore_index=ignore_index, groups=groups)
    doubts = [sampler_doubt(loader)]
    first, loader = peek(with_tensors(loader), "calibration")
    if not isinstance(predictor, Predictor):
        predictor = uncalibrated(predictor, declared, first, Aims().updated(**aims))
    old = predictor
    predictor = _renewed(old, old.aims.updated(**aims), as_score(score), names, declared)
    first, batches = peek(batches_for(predictor, loader, declared, "val"), "calibration")
    _prepare(predictor, first.inputs)
    if training is not None:
        training = familiarity.thinned(batches_for(predictor, with_tensors(training), declared, "train"), training)
    notes = exiting.start_exit(predictor)
    familiarity.start_detector(predictor, old, first.inputs, training)
    architecture = predictor.draws.network.architecture
    parts = []
    fingerprints = []
    for whole in batches:
        whole, _ = predictor.task.labelled(whole)
        if not len(whole):
            continue
        predictor.inputs.observe(whole)
        for batch in map(whole.take, architecture.spans(whole)):
            mixture = predictor.observe(batch.inputs)
            kept = batch.select((mixture, predictor.task.targets(batch.target, mixture)))
            fingerprints.append(batch.fingerprints())
            parts.append(to_device(predictor.task.condensed(*kept, fingerprints[-1]), "cpu"))
            parts[-1] |= {name: kept[0][name].cpu() for name in ("novelty", *Reading._fields) if name in mixture}
            parts[-1] |= {} if batch.groups is None else {"group": batch.groups}
    if not parts:
        raise HumbleError("The calibration data has no rows with a label.")
    predictor.calibration_rows = torch.cat(fingerprints)
    rows = parts[0] if len(parts) == 1 else join_rows(parts)
    if "features" in rows:
        rows = familiarity.fit_on_calibration(predictor, rows, rows.get("group", predictor.calibration_rows))
    had_groups = predictor.info.get("calibration", {}).get("groups")
    fit_mixture(predictor, rows)
    predictor.info["calibration"]["notes"] += notes
    # Enough to know these very rows again in another process, and nothing of any one of them.
    predictor.info["calibration"]["checksum"] = int(predictor.calibration_rows.sum())
    if "group" in rows:
        predictor.calibration_groups = torch.cat([part["group"] for part in parts]).unique()
    elif predictor.info["calibration"]["guaranteed"]:
        doubts += [GROUPS_LOST if had_groups else None, repeats_doubt(predictor.calibration_rows, first)]
    for doubt in doubts:
        withdraw_guarantee(predictor, doubt)
    return predictor


def withdraw_guarantee(predictor: Predictor, reason: str | None) -> None:
    """If there is a reason, and a guarantee."""
    outcome = predictor.info["calibration"]
    if reason and outcome["guaranteed"]:
        outcome["guaranteed"] = False
        outcome["notes"].append(reason)


def tuning_rows(positions: Tensor, groups: Tensor | None) -> Tensor:
    """Marks the calibration rows that may be learnt from when the others back a guarantee.

    A row's mark depends on its group or else its position alone, so methods that read only the first rows agree with
    ``fit_mixture``.
    """
    return lots(positions if groups is None else groups, "tuning") < TUNING_SHARE


def promises(task: Task, aims: Aims) -> bool:
    """Whether calibration is to give a guarantee."""
    return task.conformal is not None or aims.max_risk is not None


def fit_mixture(predictor: Predictor, rows: Mixture) -> None:
    """Fits in place on the rows that the task has condensed, and records the outcome in ``info["calibration"]``."""
    task = predictor.task.cpu()
    aims = predictor.aims
    count = len(rows["target"])
    groups = rows.get("group")
    tuning = held_out = rows
    learns = task.tunes or predictor.info.get("method_tuned") or aims.max_risk is not None or predictor.early_exit
    if promises(task, aims) and learns:
        marks = tuning_rows(torch.arange(count), groups)
        tuning = take_rows(rows, marks)
        held_out = take_rows(rows, ~marks)
    notes = task.tune(tuning, tuning["target"]) if task.tunes else []
    if predictor.early_exit:
        notes += exiting.fit_exit(predictor, tuning)
        rows, tuning, held_out = (exiting.as_it_runs(predictor, part) for part in (rows, tuning, held_out))
    if task.conformal:
        notes += task.conformalise(held_out, held_out["target"], aims.set_confidence)
    # The rows that back a bound on the risk must play no part in deciding which rows are answered.
    notes += familiarity.fit_threshold(predictor, rows if aims.max_risk is None else tuning)
    asked = None
    confidence = aims.confidence or DEFAULT_CONFIDENCE
    scores, _ = predictor.gate(rows)
    ranks = predictor.rank(scores, rows)
    if aims.max_risk is not None:
        notes += _fit_risk_gate(predictor, tuning, held_out, aims.max_risk, confidence)
    elif aims.deferral_cost is not None:
        predictor.threshold = aims.deferral_cost
    else:
        asked = aims.share
        predictor.threshold = deferral_threshold(ranks, asked)
    achieved = 1 - float((ranks <= predictor.threshold).sum()) / count
    if asked is not None and abs(achieved - asked) > min(0.05, max(0.01, 1 / count)):
        cause = "scores are tied, invalid or too few."
        if (scores == scores[0]).all():
            cause = "all have one score, as from a network that gives only a mean. Add a method such as MCDropout."
        notes.append(f"The gate defers {achieved:.1%} of the {count} calibration rows, not {asked:.1%}: {cause}")
    outcomes = task.outcomes(rows)
    errors = outcomes["error"].double()
    errors = errors[errors.isfinite()]
    described = drift.reference_rows(count, groups)
    watched = task.watched_values(take_rows(rows, described), scores[described])
    watched |= {"novelty": rows["novelty"][described]} if "novelty" in rows else {}
    task.to(predictor.device)
    predictor.info["reference"] = drift.describe(watched, groups)
    predictor.info["calibration"] = {
        "rows": count,
        "groups": None if groups is None else len(groups.unique()),
        "deferral_asked": asked,
        "deferral_achieved": round(achieved, 12),
        "max_risk": aims.max_risk,
        "confidence": confidence,
        "coverage": task.conformal and task.conformal.coverage,
        "max_missed": aims.max_missed,
        "missed_confidence": aims.set_confidence,
        "guaranteed": promises(task, aims) and predictor.threshold > -math.inf,
        "notes": notes,
        "error": {"mean": float(errors.mean()), "std": float(errors.std(correction=0)) if len(errors) else 0.0},
    }
    if groups is None and promises(task, aims):
        withdraw_guarantee(predictor, neighbours_doubt(outcomes["loss"], outcomes["kind"]))


def _renewed(
    old: Predictor, aims: Aims, score: str | Score | None, names: Sequence[str] | None, declared: Adapter
) -> Predictor:
    """An uncalibrated Predictor with the draws of ``old``."""
    for setting, given, own in (
        ("task", declared.task, old.task.kind),
        ("output", declared.output_kind, old.task.output),
    ):
        if given not in (None, own):
            raise HumbleError(f"This predictor's {setting} is {own!r}. To change it, calibrate the module itself.")
    ignore_index = old.task.ignore_index if declared.ignore_index is None else declared.ignore_index
    names = old.task.names if names is None else [str(name) for name in names]
    task = old.task.aiming_at(aims, old.task.output, names, ignore_index).to(old.device)
    score = score or (None if old.score == old.task.default_score else old.score)
    aims.check_score(score)
    return Predictor(sharing_copy(old.draws), task, score, aims=aims, info=dict(old.info))


def _prepare(predictor: Predictor, inputs: Any) -> None:
    network = predictor.draws.network
    task = predictor.task
    inputs = predictor.placed(inputs)
    outputs = inspect_network(network.architecture, task, inputs, network.weights)
    check_repeatable(network.architecture, inputs, network.weights)
    task.adopt(outputs)
    predictor.draws.prepare(inputs)


def _fit_risk_gate(
    predictor: Predictor, tuning: Mixture, held_out: Mixture, max_risk: float, confidence: float
) -> list[str]:
    groups = held_out.get("group")
    count = len(held_out["target"] if groups is None else groups.unique())
    grid = risk_grid(predictor.gate(tuning)[0], count, max_risk, confidence)
    wrong = predictor.task.outcomes(held_out)["wrong"]
    ranks = predictor.rank(predictor.gate(held_out)[0], held_out)
    predictor.threshold = risk_threshold(ranks, wrong, grid, max_risk, confidence, groups)
    if predictor.threshold > -math.inf:
        return []
    aim = f"a risk of at most {max_risk:.2%} with {confidence:.0%} confidence"
    needed = math.ceil(rows_needed(max_risk, confidence) / (1 - TUNING_SHARE))
    if count < rows_needed(max_risk, confidence):
        size = f"{needed} {'rows' if groups is None else 'groups'} or more"
        return [f"Everything is deferred: the calibration set is too small. Showing {aim} takes {size}."]
    return [
        f"Everything is deferred: no threshold could be shown to give {aim}. The model errs too often, or the "
        "calibration set is too small to tell."
    ]
