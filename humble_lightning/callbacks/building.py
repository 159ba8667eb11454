"""From a Trainer's module, methods and data to a calibrated Predictor."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from humble_lightning.callbacks.method import Context, Method, compose
from humble_lightning.core.digests import row_fingerprints
from humble_lightning.core.network import Network
from humble_lightning.core.predictor import Predictor, Score
from humble_lightning.core.task import Task
from humble_lightning.errors import HumbleError
from humble_lightning.evaluation.calibrating import Gate, fit_mixture, inspect_predictor, observe_rows, promises
from humble_lightning.evaluation.leaks import NOTED_SHARE, FitRecord, shared_rows
from humble_lightning.trainer.sources import Sources
from humble_lightning.trainer.spy import layers_run

NO_GUARANTEE = (
    "No guarantee is claimed: the calibration rows are validation rows, which may have chosen the checkpoint. Pass "
    "rows that played no part in training as calibration=."
)


@dataclass
class Built:
    predictor: Predictor
    #: The fingerprints of the calibration rows.
    rows: Tensor


@torch.no_grad()
def build_predictor(
    sources: Sources,
    methods: Sequence[Method],
    task: Task,
    score: str | Score | None,
    gate: Gate,
    record: FitRecord,
    trust_split: bool,
) -> Built:
    """Every rank does all of it, with the same seeds, and so gets the same Predictor."""
    network = Network.of(sources.trainer.lightning_module, sources.adapter, task.paired)
    batches = sources.calibration_batches()
    if (first := next(batches, None)) is None:
        raise HumbleError("The calibration data has no rows.")
    layers_run(network.architecture, first[0])
    context = Context(first[0], task, torch.Generator().manual_seed(0), sources, promises(task, gate))
    info = {"input_format": getattr(sources.owner, "input_format", None)}
    predictor = Predictor(compose(methods, network, context), task, score, info=info).to(network.reference.device)
    inspect_predictor(predictor, first[0])
    parts, fingerprints = [], []
    # A loader that a method has read since cannot be gone on with.
    for inputs, target in sources.calibration_batches() if context.tuned else itertools.chain([first], batches):
        parts.append(observe_rows(predictor, inputs, target))
        fingerprints.append(row_fingerprints(inputs))
    rows, from_validation = torch.cat(fingerprints), sources.calibration[1] == "validation"
    if from_validation and not trust_split:
        record.check_same_validation(rows)
    notes = record.check(rows, "calibration", trust_split)
    fit_mixture(predictor, parts, gate, context.tuned)
    outcome = predictor.info["calibration"]
    if outcome["guaranteed"] and (from_validation or shared_rows(rows, record.validation) > NOTED_SHARE):
        outcome["guaranteed"] = False
        notes.append(NO_GUARANTEE)
    outcome["notes"] += notes
    return Built(predictor, rows)
