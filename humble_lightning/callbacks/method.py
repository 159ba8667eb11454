"""The contract of a method, and how the methods of one Trainer become one set of draws."""

import copy
import dataclasses
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal

import torch
from lightning.pytorch import LightningModule, Trainer

from humble_lightning.core.draws import Draws, NetworkDraws
from humble_lightning.core.inputs import Inputs, row_count, take_rows
from humble_lightning.core.network import Network
from humble_lightning.core.task import Task
from humble_lightning.errors import HumbleError
from humble_lightning.evaluation.calibrating import tuning_rows
from humble_lightning.methods.variational import DEFAULT_SAMPLES, variational_draws, variational_layers
from humble_lightning.trainer import internals
from humble_lightning.trainer.callback import HumbleCallback
from humble_lightning.trainer.sources import Batch, Sources


@dataclass
class Context:
    """What a method may use in making draws."""

    #: One batch of real inputs.
    inputs: Inputs
    task: Task
    #: The only source of randomness.
    generator: torch.Generator
    #: The training data, through ``training_batches(rows)`` and ``training_rows()``.
    sources: Sources
    #: Whether most calibration rows are reserved for a guarantee.
    reserved: bool
    #: The methods that an ensemble applies to each of its members.
    inner: Sequence["Method"] = ()
    _tuned: list[bool] = field(default_factory=list)

    @property
    def tuned(self) -> bool:
        return bool(self._tuned)

    def tuning_batches(self, rows: int) -> Iterator[Batch]:
        """About ``rows`` calibration rows to choose a setting on, none of which will back a guarantee."""
        self._tuned.append(True)
        seen = 0
        for inputs, target in self.sources.calibration_batches():
            count = row_count(inputs)
            marks = tuning_rows(seen + count)[seen:] if self.reserved else torch.ones(count, dtype=torch.bool)
            if marks.any():
                yield take_rows(inputs, marks), target[marks]
            seen, rows = seen + count, rows - int(marks.sum())
            if rows <= 0:
                return


class Method(HumbleCallback):
    """A callback that says which other models are plausible. Subclasses implement ``draws``."""

    #: A Trainer takes at most one ``sampler`` and one ``ensemble``. A ``training`` method makes no draws.
    role: ClassVar[Literal["sampler", "ensemble", "training"]] = "sampler"

    def draws(self, network: Network, context: Context) -> Draws:
        raise NotImplementedError

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        super().setup(trainer, pl_module, stage)
        rivals = [type(method).__name__ for method in methods_of(trainer) if method.role == self.role]
        if self.role == "sampler" and self._competes_with(pl_module):
            rivals.append(f"the draws of {type(pl_module).__name__} itself")
        if len(rivals) > 1:
            raise HumbleError(
                f"{' and '.join(rivals)} cannot be combined: each is a whole account of the same uncertainty. Keep "
                "one. DeepEnsemble combines with any of the others."
            )

    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        super().on_save_checkpoint(trainer, pl_module, checkpoint)
        if (state := self.state_in(checkpoint)) is not None:
            state["makes_draws"] = self.role != "training"

    def on_load_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        check_methods_present(checkpoint, methods_of(trainer))
        super().on_load_checkpoint(trainer, pl_module, checkpoint)

    def with_state_of(self, checkpoint: dict[str, Any]) -> "Method":
        """This method as it stood in another fit."""
        other = copy.copy(self)
        other.load_state(self.state_in(checkpoint))
        return other

    def _competes_with(self, module: LightningModule) -> bool:
        return hasattr(module, "own_draws") or bool(variational_layers(module))


def methods_of(trainer: Trainer) -> list[Method]:
    return internals.callbacks(trainer, Method)


def check_methods_present(checkpoint: dict[str, Any], methods: Sequence[Method]) -> None:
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
    module: Any = network.architecture.module
    if hasattr(module, "own_draws"):
        return module.own_draws(network, context.generator)
    if variational_layers(module):
        return variational_draws(network, DEFAULT_SAMPLES, context.generator)
    return NetworkDraws(network)
