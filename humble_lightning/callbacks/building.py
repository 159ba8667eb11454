"""From a Trainer's network, methods and data to a calibrated Predictor."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from humble_lightning.callbacks.method import Context, compose, methods_of
from humble_lightning.core.aims import Aims
from humble_lightning.core.network import Network
from humble_lightning.core.predictor import Predictor, Score
from humble_lightning.errors import HumbleError
from humble_lightning.evaluation.calibrating import calibrate, promises
from humble_lightning.evaluation.leaks import NOTED_SHARE, FitRecord, shared_rows
from humble_lightning.evaluation.reading import inspect_network, peek
from humble_lightning.tasks import task_for
from humble_lightning.trainer.names import check_same_classes, fitting_names
from humble_lightning.trainer.packages import is_overridden
from humble_lightning.trainer.sources import Sources
from humble_lightning.trainer.witnessing import from_any_step
from humble_lightning.witness.finding import Finding

NO_GUARANTEE = (
    "No guarantee is claimed: the calibration rows are validation rows, which may have chosen the checkpoint. Pass "
    "rows that played no part in training as calibration=."
)


@dataclass(frozen=True)
class Subject:
    """What is to be measured: the finding, and the weights as the step saw them.

    ``swapped`` says that the project's hooks had put other weights in place of the trained ones.
    """

    finding: Finding
    network: Network
    swapped: bool


@torch.no_grad()
def build_predictor(
    subject: Subject,
    sources: Sources,
    aims: Aims,
    score: str | Score | None,
    names: Sequence[str] | None,
    record: FitRecord,
    trust_split: bool,
) -> Predictor:
    """Makes the methods' draws and calibrates them. Every rank does all of it alike, and gets the same Predictor."""
    network = subject.network
    architecture = sources.architecture = network.architecture
    check_same_classes(record.classes, [sources.calibration], "calibration")
    first, transferred = peek(sources.transferred(sources.calibration), "calibration")
    if sources.calibrates_on_validation and is_overridden("on_validation_model_eval", architecture.module):
        check_validation_modes(from_any_step(sources.trainer, first), sources)
    task = task_for(subject.finding.adapter, aims)
    inputs = architecture.split(first).inputs
    outputs = inspect_network(architecture, task, inputs, network.weights)
    notes: list[str] = []
    if names is None:
        names, notes = fitting_names(sources.owner, sources.calibration, record.classes, task.name_count(outputs))
    generator = torch.Generator().manual_seed(0)
    context = Context(inputs, task, generator, sources, promises(task, aims), subject.swapped)
    draws = compose(methods_of(sources.trainer), network, context)
    if context.tuned:  # a loader that a method has read since cannot be gone on with
        transferred = sources.transferred(sources.calibration)
    info = {
        "input_format": getattr(sources.owner, "input_format", None),
        "adapter": subject.finding.summary(architecture.module),
        "method_tuned": context.tuned,
    }
    uncalibrated = Predictor(draws, task, score, aims=aims, info=info).to(network.reference.device)
    predictor = calibrate(uncalibrated, transferred, names=names)
    predictor.info["calibration"]["notes"] += notes + _check_rows(predictor, sources, record, trust_split)
    return predictor


def check_validation_modes(finding: Finding, sources: Sources) -> None:
    """Refuses validation rows as calibration rows if the project validates with layers in training mode."""
    if finding.own_modes and sources.calibrates_on_validation:
        raise HumbleError(
            "The module validates with some layers in training mode, where they compute something else, such as scaled "
            "targets. Its validation rows cannot calibrate what it does in a test. Pass rows in the form of the test "
            "rows: UncertaintyMonitor(calibration=loader)."
        )


def _check_rows(predictor: Predictor, sources: Sources, record: FitRecord, trust_split: bool) -> list[str]:
    rows = predictor.calibration_rows
    if sources.calibrates_on_validation and not trust_split:
        record.check_same_validation(rows)
    notes = record.check(rows, "calibration", trust_split)
    outcome = predictor.info["calibration"]
    validated_on = sources.calibrates_on_validation or shared_rows(rows, record.validation) > NOTED_SHARE
    if outcome["guaranteed"] and validated_on:
        outcome["guaranteed"] = False
        notes.append(NO_GUARANTEE)
    return notes
