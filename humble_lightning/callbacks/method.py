"""The contract of a method, and how the methods of one Trainer become one set of draws."""

import copy
import dataclasses
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, Literal

import torch
from lightning.pytorch import LightningModule, Trainer

from humble_lightning.core.batch import Batch
from humble_lightning.core.draws import Draws
from humble_lightning.core.network import Network
from humble_lightning.core.randomness import own_randomness
from humble_lightning.core.signatures import signature_of
from humble_lightning.core.task import Task
from humble_lightning.core.trees import Inputs
from humble_lightning.errors import HumbleError
from humble_lightning.evaluation.calibrating import tuning_rows
from humble_lightning.methods.own import own_draws
from humble_lightning.methods.variational import variational_layers
from humble_lightning.trainer import internals
from humble_lightning.trainer.callback import HumbleCallback
from humble_lightning.trainer.sources import Sources
from humble_lightning.trainer.witnessing import Declarations, Probe, probe_in_fit


@dataclass
class Context:
    """What a method may use in making draws.

    Attributes:
        inputs: One batch of real inputs.
        task: The kind of prediction.
        generator: The only source of randomness.
        sources: The training data, through ``training_batches(rows)`` and ``training_rows()``.
        reserved: Whether most calibration rows are reserved for a guarantee.
        swapped: Whether the project's hooks have put other weights in place of the trained ones.
        notes: Takes what the user should be told, which the report shows.
        diagnostics: Takes figures on the method's own health, by name, which are logged and saved with the results.
        inner: The methods that an ensemble applies to each of its members.
    """

    inputs: Inputs
    task: Task
    generator: torch.Generator
    sources: Sources
    reserved: bool
    swapped: bool = False
    notes: list[str] = field(default_factory=list)
    diagnostics: dict[str, float] = field(default_factory=dict)
    inner: Sequence[Method] = ()
    # A list, so that the copies made for an ensemble's members share it.
    _tuned: list[bool] = field(default_factory=list)

    @property
    def tuned(self) -> bool:
        """Whether a method has chosen a setting on calibration rows."""
        return bool(self._tuned)

    def tuning_batches(self, rows: int) -> Iterator[Batch]:
        """About ``rows`` calibration rows to choose a setting on, none of which will back a guarantee."""
        self._tuned.append(True)
        seen = 0
        for batch in self.sources.calibration_batches():
            batch, _ = self.task.labelled(batch)
            count = len(batch)
            if self.reserved:
                batch = batch.take(tuning_rows(torch.arange(seen, seen + count), batch.groups))
            if len(batch):
                yield batch
            seen += count
            rows -= len(batch)
            if rows <= 0:
                return


class Method(HumbleCallback):
    """A callback that says which other models are plausible. Subclasses implement ``draws``.

    In its methods:

    - ``module`` and ``trainer`` are the project's, and ``context`` is all else that draws may use.
    - ``probe`` holds the untrained network and one batch, and ``checkpoint`` is a file's content.
    """

    #: A Trainer takes at most one ``sampler`` and one ``ensemble``. A ``training`` method makes no draws.
    role: ClassVar[Literal["sampler", "ensemble", "training"]] = "sampler"
    _checked = False

    def draws(self, network: Network, context: Context) -> Draws:
        """The fixed, finite set of variants of ``network`` that the method finds plausible."""
        raise NotImplementedError

    def reads_training_rows(self, module: LightningModule) -> bool:
        """Whether ``draws`` will, so that rows which it could not use are refused before training."""
        return False

    def check_before_training(self, probe: Probe) -> None:
        """Refuses a network that the method cannot serve, before a fit's first step and not after its last."""

    def not_ready(self) -> str | None:
        """Why its state, though of a fit with this method, gives no draws yet."""
        return None

    def later_checkpoint(self, trainer: Trainer) -> tuple[Path, dict[str, Any]] | None:
        """If it is not ready: the path and content of a checkpoint of the same fit in which it is."""
        return None

    def settings(self) -> dict[str, Any]:
        """The constructor's arguments that are kept as attributes."""
        return {name: getattr(self, name) for name in signature_of(type(self)).names if hasattr(self, name)}

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        super().setup(trainer, pl_module, stage)
        self._checked = False
        rivals = [type(method).__name__ for method in methods_of(trainer) if method.role == self.role]
        if self.role == "sampler" and self._competes_with(pl_module):
            rivals.append(f"the draws of {type(pl_module).__name__} itself")
        if len(rivals) > 1 and self.role != "training":
            raise HumbleError(
                f"{' and '.join(rivals)} cannot be combined: each is a whole account of the same uncertainty. Keep "
                "one. DeepEnsemble combines with any of the others."
            )

    def on_weights_ready(self, trainer: Trainer, module: LightningModule, loaded: bool) -> None:
        super().on_weights_ready(trainer, module, loaded)
        if trainer.state.fn != "fit" and not self.belongs_to(module):
            name = type(self).__name__
            raise HumbleError(
                f"{name}'s state is of other weights than this module has: it was fitted with another module, or this "
                f"one has been trained or changed since. Pass the ckpt_path of its fit with {name}, or fit again."
            )

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        super().on_train_batch_start(trainer, pl_module, batch, batch_idx)
        if self._checked:
            return
        self._checked = True
        checks_network = type(self).check_before_training is not Method.check_before_training
        reads_rows = self.reads_training_rows(pl_module)
        if not (checks_network or reads_rows) or (probe := probe_in_fit(trainer, batch)) is None:
            return
        with own_randomness(pl_module.device), trainer.precision_plugin.forward_context():
            self.check_before_training(probe)
            for monitor in internals.callbacks(trainer, Declarations) if reads_rows else ():
                Sources(trainer, probe.architecture, training=monitor.training).check_training()

    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        super().on_save_checkpoint(trainer, pl_module, checkpoint)
        if (state := self.state_in(checkpoint)) is not None:
            state["makes_draws"] = self.role != "training"

    def on_load_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        check_methods_present(checkpoint, methods_of(trainer))
        super().on_load_checkpoint(trainer, pl_module, checkpoint)

    def with_state_of(self, checkpoint: dict[str, Any]) -> Method:
        """This method as it stood in another fit."""
        other = copy.copy(self)
        other.load_state(self.state_in(checkpoint))
        return other

    def _competes_with(self, module: LightningModule) -> bool:
        return hasattr(module, "own_draws") or bool(variational_layers(module))


def methods_of(trainer: Trainer) -> list[Method]:
    """The methods among a Trainer's callbacks."""
    return internals.callbacks(trainer, Method)


def check_methods_present(checkpoint: dict[str, Any], methods: Sequence[Method]) -> None:
    """Refuses a checkpoint that holds the draws of a method that is not among ``methods``."""
    present = {method.state_key for method in methods}
    for key, state in checkpoint.get("callbacks", {}).items():
        if key not in present and isinstance(state, dict) and state.get("makes_draws"):
            name = key.rpartition(".")[2]
            raise HumbleError(
                f"The checkpoint was trained with {name}, and its state would be lost. Add {name}() to the callbacks. "
                "For the plain network, load the module with load_from_checkpoint and pass no ckpt_path."
            )


def compose(methods: Sequence[Method], network: Network, context: Context) -> Draws:
    """The ensemble of the sampler's draws; without a sampler, of the module's own."""
    for role in ("ensemble", "sampler"):
        for method in methods:
            if method.role == role:
                inner = [other for other in methods if other is not method]
                return method.draws(network, dataclasses.replace(context, inner=inner))
    return own_draws(network, context.generator)
