"""Follows a validation or test loop batch by batch, for one loader each."""

from array import array
from typing import Any

import numpy as np
import torch
from lightning.pytorch import Trainer
from torch import Tensor

from humble_lightning.core.digests import row_fingerprints
from humble_lightning.core.inputs import Inputs, map_tensors, take_rows, to_device
from humble_lightning.core.labels import target_tensor
from humble_lightning.core.randomness import own_randomness
from humble_lightning.core.task import Task
from humble_lightning.evaluation.calibrating import inspect_outputs
from humble_lightning.evaluation.evaluator import PENDING_LIMIT, Evaluator
from humble_lightning.evaluation.results import Results
from humble_lightning.evaluation.scorecards import Rows, Scorecard
from humble_lightning.trainer.callback import adapter_of
from humble_lightning.trainer.ranks import Shard
from humble_lightning.trainer.spy import StepSpy


class Watcher:
    def __init__(self, trainer: Trainer, loader: Any, task: Task, spy: StepSpy | None = None) -> None:
        """``spy`` is an earlier epoch's, which need not check again."""
        self.trainer, self.task, self.shard = trainer, task, Shard(trainer, loader)
        self.spy = spy or StepSpy(trainer, trainer.lightning_module, adapter_of(trainer), task.paired)
        # One growing block: a small tensor kept for each batch would pin the heap between the large ones.
        self.fingerprints = array("q")

    def before(self, batch: Any) -> None:
        # Copied, because a step may change its batch in place.
        self._batch = map_tensors(
            Tensor.clone, self.spy.architecture.adapter.split(batch, self.trainer.lightning_module)
        )
        self.spy.before(self._batch[0])

    def after(self) -> None:
        inputs, target = self._batch
        self.spy.after(inputs)
        if len(positions := self.shard.take(inputs)):
            self.measure(inputs, target, positions)

    def measure(self, inputs: Inputs, target: Any, positions: Tensor) -> None:
        raise NotImplementedError

    def all_fingerprints(self) -> Tensor:
        return torch.cat(self.shard.gather(self.trainer, torch.from_numpy(np.array(self.fingerprints, dtype=np.int64))))


class FitWatcher(Watcher):
    """The plain network's calibration, at next to no cost."""

    def __init__(self, trainer: Trainer, loader: Any, task: Task, fingerprint: bool, spy: StepSpy | None) -> None:
        super().__init__(trainer, loader, task, spy)
        self.card, self.fingerprint = Scorecard.of(task, gated=False), fingerprint
        self._pending: list[tuple[Tensor, Tensor]] = []

    def measure(self, inputs: Inputs, target: Any, positions: Tensor) -> None:
        outputs, rows = self.spy.outputs(inputs), slice(len(positions))
        if self.fingerprint:
            if not self.fingerprints:
                with own_randomness(outputs.device):
                    inspect_outputs(self.spy.architecture, self.task, take_rows(inputs, slice(16)))
            self.fingerprints.extend(row_fingerprints(inputs)[rows].tolist())
        self._pending.append((outputs[rows], target_tensor(target, outputs)[rows]))
        if len(self._pending) * outputs.numel() > PENDING_LIMIT:
            self._flush()

    def scalars(self) -> dict[str, float]:
        self._flush()
        card, *others = self.shard.gather(self.trainer, self.card)
        for other in others:
            card.merge(other)
        return {f"val_clean/{name}": estimate.value for name, estimate in card.estimates().items()}

    def _flush(self) -> None:
        if self._pending:
            outputs, target = to_device([torch.cat(parts) for parts in zip(*self._pending, strict=True)], "cpu")
            mixture = self.task.mix(outputs[None], {}, None)
            nothing, target = torch.zeros(len(outputs), dtype=torch.bool), self.task.targets(target, mixture)
            self.card.update(self.task.predict(mixture, nothing.float(), nothing), target, nothing)
            self._pending.clear()


class TestWatcher(Watcher):
    def __init__(self, trainer: Trainer, loader: Any, evaluator: Evaluator) -> None:
        super().__init__(trainer, loader, evaluator.predictor.task)
        self.evaluator = evaluator

    def measure(self, inputs: Inputs, target: Any, positions: Tensor) -> None:
        self.spy.reusable = False
        self.evaluator.predictor.inputs.observe(inputs)
        inputs, target = take_rows((inputs, target), slice(len(positions)))
        self.fingerprints.extend(self.evaluator.update(inputs, target, positions).tolist())

    def results(self, unfamiliar: Rows | None, **about: Any) -> Results:
        tallies = self.shard.gather(self.trainer, self.evaluator.tally())
        own = self.trainer.global_rank
        others = [tally for rank, tally in enumerate(tallies) if rank != own] if len(tallies) > 1 else []
        return self.evaluator.results(others, unfamiliar, **about)
