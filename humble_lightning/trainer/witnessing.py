"""What a Trainer's project predicts: declared by the monitor, and found by watching the project's steps."""

import dataclasses
import functools
import weakref
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import Any, NamedTuple

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.utilities import rank_zero_info

from humble_lightning.core.adapter import Adapter
from humble_lightning.core.architecture import Architecture
from humble_lightning.core.isolation import patch
from humble_lightning.core.randomness import own_randomness, probing
from humble_lightning.core.task import Task
from humble_lightning.core.trees import Inputs
from humble_lightning.errors import HumbleError
from humble_lightning.tasks import task_for
from humble_lightning.trainer import internals
from humble_lightning.trainer.callback import HumbleCallback
from humble_lightning.trainer.loaders import each_loader, first_batch
from humble_lightning.trainer.sources import Sources
from humble_lightning.witness.finding import Finding, by_shapes, declared_by
from humble_lightning.witness.rehearsal import rehearse

# The latest finding about each module, and the Trainer that made it.
_FINDINGS: weakref.WeakKeyDictionary[Any, tuple[weakref.ref[Trainer], Finding]] = weakref.WeakKeyDictionary()


class Declarations(HumbleCallback):
    """Holds what the user has said of the module, for all callbacks to read."""

    #: The loaders that the user gave.
    calibration: Any = None
    training: Any = None

    def __init__(self, adapter: Adapter) -> None:
        super().__init__()
        self.adapter = adapter


def declared(trainer: Trainer) -> Adapter:
    """What the monitor and the module declare."""
    adapter = next((each.adapter for each in internals.callbacks(trainer, Declarations)), Adapter())
    return declared_by(trainer.lightning_module, adapter)


def known_finding(trainer: Trainer) -> Finding | None:
    """The latest finding about the Trainer's module, if this Trainer has made one."""
    maker, finding = _FINDINGS.get(trainer.lightning_module, (lambda: None, None))
    return finding if maker() is trainer else None


def announce(trainer: Trainer, finding: Finding) -> None:
    """Makes a finding the latest, and prints it unless it is no news."""
    module = trainer.lightning_module
    earlier = known_finding(trainer)
    _FINDINGS[module] = (weakref.ref(trainer), finding)
    summary = finding.summary(module)
    if internals.callbacks(trainer, Declarations) and (earlier is None or earlier.summary(module) != summary):
        verdict = "This is what its step scores." if finding.checked else "This was not checked against its step."
        rank_zero_info(f"{summary['description']} {verdict}")


def rehearsed(trainer: Trainer, stage: str, batch: Any, **options: Any) -> Finding | None:
    """What the ``validation`` or ``test`` step shows on a batch that is ready for it, outside its loop."""
    with trainer.precision_plugin.forward_context():
        return rehearse(trainer.lightning_module, stage, declared(trainer), batch, **options)


def from_test_step(trainer: Trainer, batch: Any) -> Finding | None:
    """For a project whose validation step scores nothing. Without a monitor no figure depends on it."""
    if (finding := known_finding(trainer)) is not None or not internals.callbacks(trainer, Declarations):
        return finding
    return rehearsed(trainer, "test", batch, allow_own_modes=False)


def from_any_step(trainer: Trainer, batch: Any) -> Finding:
    """What the validation step shows on a labelled batch, else the test step, else what is declared."""
    test_step = functools.partial(from_test_step, trainer)
    try:
        finding = rehearsed(trainer, "validation", batch, earlier=test_step)
    except HumbleError:
        if (finding := declared_test_step(trainer, batch)) is None:
            raise
    return finding or test_step(batch) or Finding(by_shapes(trainer.lightning_module, declared(trainer), batch))


def declared_test_step(trainer: Trainer, batch: Any) -> Finding | None:
    """An adapter may spell out what the test step does, such as undoing a scale, which validation does not."""
    adapter = declared(trainer)
    if not any(map(callable, (adapter.forward, adapter.output, adapter.target))):
        return None
    with suppress(HumbleError):
        finding = rehearsed(trainer, "test", batch, allow_own_modes=False)
        return dataclasses.replace(finding, last_layer=None) if finding and finding.checked else None
    return None


def held_out_batch(trainer: Trainer) -> tuple[Any, bool]:
    """The fit's first validation batch, else the first of the calibration rows, and whether it is the former."""
    with own_randomness(trainer.strategy.root_device):
        validation = each_loader(internals.fit_loaders(trainer, "val")) if trainer.limit_val_batches else []
        loader = validation[0] if validation else None
        for monitor in internals.callbacks(trainer, Declarations) if loader is None else ():
            sources = Sources(trainer, calibration=monitor.calibration)
            loader = None if sources.calibrates_on_validation or sources.share else sources.calibration
        batch = first_batch(loader)
        return batch if batch is None else internals.to_module(trainer, batch), bool(validation)


def finding_in_fit(trainer: Trainer) -> Finding:
    """The latest finding. Before any validation a step is rehearsed, so that no training is spent before a stop."""
    if (finding := known_finding(trainer)) is not None:
        return finding
    batch, validates = held_out_batch(trainer)
    try:
        if batch is not None:
            finding = from_any_step(trainer, batch) if validates else from_test_step(trainer, batch)
    except HumbleError:
        if internals.callbacks(trainer, Declarations):  # without a monitor, no figure depends on it
            raise
    finding = finding or Finding(declared(trainer))
    announce(trainer, finding)
    return finding


def architecture_in_fit(trainer: Trainer) -> tuple[Architecture, Task]:
    """The network that the project evaluates, and its task."""
    adapter = finding_in_fit(trainer).adapter
    task = task_for(adapter)
    return Architecture(trainer.lightning_module, adapter, task.paired), task


class Probe(NamedTuple):
    """The network that the project evaluates, with its traits found, its task, and inputs that it runs on."""

    architecture: Architecture
    task: Task
    inputs: Inputs


def probe_in_fit(trainer: Trainer, training_batch: Any = None) -> Probe | None:
    """For checks before the first step. ``None`` if the network takes no training or held-out batch, as with a GAN."""
    architecture, task = architecture_in_fit(trainer)

    def probe(batch: Any) -> Probe | None:
        if batch is None:
            return None
        context = trainer.precision_plugin.forward_context()
        with suppress(HumbleError), probing(architecture.module, trainer.strategy.root_device), context:
            inputs = architecture.split(batch).inputs
            architecture.inspect(inputs)
            return Probe(architecture, task, inputs)
        return None

    return probe(training_batch) or probe(held_out_batch(trainer)[0])


def for_workers(trainer: Trainer) -> Declarations:
    """Gives another Trainer this one's finding, which it then need not check."""
    return Declarations(dataclasses.replace(finding_in_fit(trainer).adapter, check=False))


def wrap_step(undo: ExitStack, module: LightningModule, stage: str, around: Callable[..., Any]) -> None:
    """Until ``undo`` closes, a ``validation`` or ``test`` step is ``around(batch, step)``, with ``step`` ready to call.

    That sees the batch and the weights exactly as the step does, whatever the module's own hooks change first.
    """
    step = getattr(module, f"{stage}_step")

    @functools.wraps(step)
    def wrapped(batch: Any, *args: Any, **kwargs: Any) -> Any:
        return around(batch, functools.partial(step, batch, *args, **kwargs))

    patch(undo, module, f"{stage}_step", wrapped)
