"""From a Trainer's network, methods and data to a calibrated Predictor."""

import logging
import weakref
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import torch
from lightning.pytorch import LightningModule, Trainer
from torch import Tensor

from humble_lightning.callbacks.method import Context, Method, compose, methods_of
from humble_lightning.core.architecture import Architecture
from humble_lightning.core.digests import digest
from humble_lightning.core.draws import NetworkDraws
from humble_lightning.core.network import Network, samples_differ, weight_sample
from humble_lightning.core.predictor import Predictor, Score
from humble_lightning.core.randomness import own_randomness
from humble_lightning.errors import HumbleError
from humble_lightning.evaluation.calibrating import calibrate, promises, withdraw_guarantee
from humble_lightning.evaluation.familiarity import BANK_ROWS
from humble_lightning.evaluation.independence import sampler_doubt
from humble_lightning.evaluation.leaks import NOTED_SHARE, shared_rows
from humble_lightning.evaluation.reading import inspect_network, peek
from humble_lightning.tasks import task_for
from humble_lightning.trainer.names import check_same_classes, fitting_names
from humble_lightning.trainer.packages import is_overridden
from humble_lightning.trainer.sources import Sources
from humble_lightning.trainer.witnessing import announce, from_any_step
from humble_lightning.witness.finding import Finding

log = logging.getLogger(__name__)

NO_GUARANTEE = (
    "No guarantee is claimed: the calibration rows are validation rows, which may have chosen the checkpoint. Pass "
    "rows that played no part in training as calibration=."
)


class Subject(NamedTuple):
    """What is to be measured: the finding, and the weights as the step saw them.

    ``swapped`` says that the project's hooks had put other weights in place of the trained ones.
    """

    finding: Finding
    network: Network
    swapped: bool


class Builder:
    """Makes a monitor's Predictor, and keeps it for as long as it is that of the weights, methods and settings."""

    def __init__(self) -> None:
        self.predictor: Predictor | None = None
        self._built_for = ""
        self._situation = ""
        self._trained_weights: dict[str, Tensor] = {}

    @property
    def is_current(self) -> bool:
        """Whether the Predictor was built in the situation that was noted last."""
        return self.predictor is not None and self._built_for == self._situation

    def note_weights(self, module: LightningModule) -> None:
        """Called when the weights are the trained ones, before any hook can swap them."""
        self._trained_weights = weight_sample(module)

    def note_situation(self, trainer: Trainer, monitor: Any) -> None:
        """Called as a loop starts."""
        methods = [(type(method).__name__, method.settings()) for method in methods_of(trainer)]
        score = vars(monitor.score) if isinstance(monitor.score, Score) else monitor.score
        weights = dict(trainer.lightning_module.state_dict())
        self._situation = digest([weights, methods, monitor.aims, score, monitor.names])

    def subject(self, trainer: Trainer, finding: Finding) -> Subject:
        """Takes the weights as they are at this moment."""
        announce(trainer, finding)
        module = trainer.lightning_module
        swapped = samples_differ(self._trained_weights, weight_sample(module))
        architecture = Architecture(module, finding.adapter, task_for(finding.adapter).paired)
        # Weights that a hook has swapped in will be swapped out again.
        return Subject(finding, Network.snapshot(architecture, share_frozen=not swapped), swapped)

    def build(self, trainer: Trainer, monitor: Any, subject: Subject | None) -> Predictor:
        """Every rank does all of it with the same seeds, and so gets the same Predictor."""
        assert subject is not None
        with own_randomness(trainer.strategy.root_device):
            self.predictor = _calibrated(subject, monitor.sources(trainer), monitor)
        self._built_for = self._situation
        for note in self.predictor.info["calibration"]["notes"] if trainer.is_global_zero else ():
            log.warning(note)
        return self.predictor

    def release(self) -> None:
        """A Predictor that the user still holds gets its own frozen weights, since the module's may change now."""
        if self.predictor is None:
            return
        reference = weakref.ref(self.predictor)
        self.predictor = None
        if (kept := reference()) is not None:
            with suppress(HumbleError), torch.inference_mode(False):  # if it is too late, it says so when called
                kept.draws.stop_sharing()


@torch.no_grad()
def _calibrated(subject: Subject, sources: Sources, monitor: Any) -> Predictor:
    aims = monitor.aims
    record = monitor.record
    names = monitor.names
    network, methods, notes = _as_fitted(sources.trainer, subject.network)
    architecture = sources.architecture = network.architecture
    check_same_classes(record.classes, [sources.calibration], "calibration")
    first, transferred = peek(sources.transferred(sources.calibration), "calibration")
    if is_overridden("on_validation_model_eval", architecture.module):
        sources.fit_rows_differ = from_any_step(sources.trainer, first).own_modes
        sources.check_form(training=False)
    task = task_for(subject.finding.adapter, aims)
    inputs = architecture.split(first).inputs
    outputs = inspect_network(architecture, task, inputs, network.weights)
    if architecture.traits.writes_weights:  # the module's own steps would change those that it shares
        NetworkDraws(network).stop_sharing()
    if names is None:
        names, unfitting = fitting_names(sources.owner, sources.calibration, record.classes, task.name_count(outputs))
        notes += unfitting
    generator = torch.Generator().manual_seed(0)
    context = Context(inputs, task, generator, sources, promises(task, aims), subject.swapped, notes)
    draws = compose(methods, network, context)
    if context.tuned:  # a loader that a method has read since cannot be gone on with
        transferred = sources.transferred(sources.calibration)
    info = {
        "input_format": getattr(sources.owner, "input_format", None),
        "adapter": subject.finding.summary(architecture.module),
        "methods": [type(method).__name__ for method in methods],
        "method_tuned": context.tuned,
        "diagnostics": context.diagnostics,
    }
    uncalibrated = Predictor(draws, task, monitor.score, aims=aims, info=info).to(network.reference.device)
    predictor = calibrate_on(sources, uncalibrated, monitor, transferred, names=names)
    predictor.info["calibration"]["notes"] += dict.fromkeys(notes)  # each member of an ensemble may give the same
    return predictor


def _as_fitted(trainer: Trainer, network: Network) -> tuple[Network, list[Method], list[str]]:
    """Where a method's state is from before it began, a later checkpoint stands in, or the method is left out."""
    methods = methods_of(trainer)
    notes = []
    for method in methods_of(trainer):
        if (reason := method.not_ready()) is None:
            continue
        name = type(method).__name__
        if (later := method.later_checkpoint(trainer)) is None:
            methods = [other for other in methods if other.state_key != method.state_key]
            notes.append(f"{reason} These figures are without {name}.")
            continue
        path, checkpoint = later
        network = network.with_state(checkpoint["state_dict"])
        methods = [other.with_state_of(checkpoint) for other in methods]
        notes.append(
            f"The checkpoint that was loaded is from before {name} began. The Predictor is made from the end of the "
            f"same fit instead: step {checkpoint['global_step']}, in {Path(path).name}. Your step's own figures are "
            "those of the loaded checkpoint."
        )
    return network, methods, notes


def calibrate_on(sources: Sources, predictor: Predictor, monitor: Any, begun: Any = None, **settings: Any) -> Predictor:
    """Calibrates on a Trainer's rows, and refuses those that training saw. ``begun`` is their started loader."""
    record = monitor.record
    if monitor.aims.novelty and predictor.detector is None and sources.has_training():
        settings["training"] = sources.training_batches(BANK_ROWS)
    predictor = calibrate(predictor, sources.calibration_batches(begun), **settings)
    rows = predictor.calibration_rows
    comparable = not (record.from_version_1 and predictor.draws.network.architecture.traits.padding)
    if sources.calibrates_on_validation and comparable and not monitor.trust_split:
        record.check_same_validation(rows)
    notes = record.check(rows, predictor.calibration_groups, "calibration", monitor.trust_split)
    predictor.info["calibration"]["notes"] += notes
    withdraw_guarantee(predictor, sampler_doubt(sources.calibration))
    if sources.calibrates_on_validation or shared_rows(rows, record.validation) > NOTED_SHARE:
        withdraw_guarantee(predictor, NO_GUARANTEE)
    return predictor
