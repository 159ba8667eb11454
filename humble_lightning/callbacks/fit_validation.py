"""Follows one loader through the validations of a fit, step by step."""

import dataclasses
import functools
import logging
from array import array
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import numpy as np
import torch
from lightning.pytorch import Trainer
from torch import Tensor

from humble_lightning.core.architecture import Architecture
from humble_lightning.core.batch import Batch
from humble_lightning.core.labels import target_tensor
from humble_lightning.core.randomness import probing
from humble_lightning.core.task import Task
from humble_lightning.core.trees import Rows, join_alike, map_tensors, to_device
from humble_lightning.errors import HumbleError
from humble_lightning.evaluation.evaluator import PENDING_LIMIT
from humble_lightning.evaluation.reading import check_repeatable, inspect_network
from humble_lightning.evaluation.scorecard import Scorecard
from humble_lightning.tasks import task_for
from humble_lightning.trainer import internals
from humble_lightning.trainer.ranks import Shard
from humble_lightning.trainer.witnessing import declared, declared_test_step, from_test_step
from humble_lightning.witness.finding import Finding, witness

log = logging.getLogger(__name__)


class FitValidation:
    """Measures the plain network's calibration in each validation of a fit, from the step's own pass where it can.

    The first step of each validation is watched anew, since a project may change to an average of its weights.
    """

    def __init__(self, trainer: Trainer) -> None:
        self.trainer = trainer
        self.finding: Finding | None = None
        self._architecture: Architecture | None = None
        self._unexplained = False
        self._test_finding: Finding | None = None

    def start(self, loader: Any, fingerprint: bool) -> None:
        """Begins one validation. ``fingerprint`` asks for the fingerprints of its rows."""
        self._shard = Shard(self.trainer, loader)
        self._card = Scorecard()
        self._pending: list[Rows] = []
        # One growing block: a small tensor kept for each batch would pin the heap between the large ones.
        self._fingerprints = array("q") if fingerprint else None
        self._watched = False

    def around_step(self, batch: Any, step: Callable[[], Any]) -> Any:
        """Runs the step, and measures its batch."""
        if self._watched and self._unexplained:
            return step()
        # Copied, because a step may change its batch in place.
        copy = map_tensors(Tensor.clone, batch)
        with ExitStack() as hooks:
            returned = self._capture(hooks)
            result = step() if self._watched else self._watch(batch, step, copy)
        if not self._unexplained:
            self._measure(copy, returned)
        return result

    def scalars(self) -> dict[str, float]:
        """The figures of this validation, over all ranks."""
        self._flush()
        card, *others = self._shard.gather(self.trainer, self._card)
        for other in others:
            card.merge(other)
        return card.values("val_clean")

    def fingerprints(self) -> Tensor:
        """Of this validation's rows, over all ranks."""
        own = torch.from_numpy(np.array(self._fingerprints or (), dtype=np.int64))
        return torch.cat(self._shard.gather(self.trainer, own))

    def _watch(self, batch: Any, step: Callable[[], Any], copy: Any) -> Any:
        trainer = self.trainer
        self._watched = True
        results: list[Any] = []
        finding: Finding | None
        try:
            test_step = functools.partial(from_test_step, trainer)
            _, finding = witness(
                trainer.lightning_module, declared(trainer), batch, lambda: results.append(step()), test_step
            )
        except HumbleError as error:
            if not results:
                raise
            finding = self._despite(error, copy)
        self._unexplained = finding is None
        if finding is not None:
            if self.finding is None or finding.adapter != self.finding.adapter:
                self._inspect(finding, copy)
            self.finding = finding
            self._adapter = dataclasses.replace(finding.adapter.at("val"), groups=None, slices=None)
        return results[0]

    def _despite(self, error: HumbleError, batch: Any) -> Finding | None:
        """What to measure though the validation step is not explained."""
        self._test_finding = self._test_finding or declared_test_step(self.trainer, batch)
        if self._test_finding is not None:
            return self._test_finding
        if self.finding is None:
            raise error
        # Stopping now would lose the training so far. A test of these weights will stop.
        if not self._unexplained:
            log.warning("val_clean is not logged for as long as this holds: %s", error)
        return None

    def _inspect(self, finding: Finding, batch: Any) -> None:
        self._task: Task = task_for(finding.adapter)
        architecture = self._architecture = Architecture(
            self.trainer.lightning_module, finding.adapter, self._task.paired
        )
        inputs = architecture.split(batch).inputs
        with probing(architecture.module, self.trainer.strategy.root_device):
            inspect_network(architecture, self._task, inputs, {})
            if finding.adapter.check:
                check_repeatable(architecture, inputs, {})

    def _capture(self, hooks: ExitStack) -> list[Tensor]:
        """What the layer that gives the prediction returns in the step."""
        returned: list[Tensor] = []
        layer = self.finding.last_layer if self._watched and self.finding else None
        if layer is not None and not internals.is_compiled(self.trainer.lightning_module):
            hooks.enter_context(layer.register_forward_hook(lambda _, args, outputs: returned.append(outputs.clone())))
        return returned

    @torch.no_grad()
    def _measure(self, copy: Any, returned: list[Tensor]) -> None:
        assert self._architecture is not None
        assert self.finding is not None
        batch, positions = self._shard.own_rows(self._architecture, self._adapter, copy)
        if not len(batch):
            return
        is_steps = len(returned) == 1 and returned[0].ndim == self._architecture.traits.rank
        if is_steps and len(returned[0]) == batch.size:
            outputs = returned[0]
        else:
            with self._architecture.evaluating(keep_modes=self.finding.own_modes):
                outputs = self._architecture.call({}, batch.inputs)
        rows = batch.select({"outputs": outputs, "target": target_tensor(batch.target, outputs)})
        if self._fingerprints is not None and batch.has_own_fingerprints:
            self._fingerprints.extend(self._task.labelled(batch)[0].fingerprints().tolist())
        self._pending.append(rows | {"position": positions})
        if len(self._pending) * outputs.numel() > PENDING_LIMIT:
            self._flush()

    def _flush(self) -> None:
        for rows in join_alike(self._pending):
            rows = to_device(rows, "cpu")
            (outputs, target), labelled = self._task.labelled(Batch.of(rows["outputs"], rows["target"]))
            if len(outputs):
                self._card.update_ungated(self._task, outputs[None], target, rows["position"][labelled])
        self._pending.clear()
