"""Adversarial training (Madry et al., 2018), by default with one step from a random start (Wong et al., 2020)."""

from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer

from humble_lightning.attacks.pgd import PGD, budget
from humble_lightning.callbacks.method import Method
from humble_lightning.core.gradients import differentiating
from humble_lightning.core.inputs import named_tensors, row_count, take_rows
from humble_lightning.core.network import Architecture
from humble_lightning.errors import HumbleError, check_count, check_fraction
from humble_lightning.trainer.callback import adapter_of, task_of


class AdversarialTraining(Method):
    """Shows the module's own ``training_step`` inputs that were attacked within an L∞ budget.

    Args:
        epsilon: The budget, as for ``PGD``.
        steps: Gradient steps for each batch, each of which costs about two forward passes.
        start: The first epoch that is attacked.
        share: The part of each batch that is attacked.
        bounds: The range of valid inputs, or ``None``.
        mean: With ``std``, what the loader has normalised by, for each channel.
        std: See ``mean``.
        key: The input to perturb, where several are floating-point.
    """

    role = "training"
    trains = True

    def __init__(
        self,
        epsilon: float | str,
        steps: int = 1,
        start: int = 0,
        share: float = 1.0,
        bounds: tuple[float, float] | None = (0.0, 1.0),
        mean: list[float] | float = 0.0,
        std: list[float] | float = 1.0,
        key: str | None = None,
    ) -> None:
        super().__init__()
        step_size = budget("epsilon", epsilon) * min(1.25, 2.5 / check_count("steps", steps))
        self.attack = PGD(epsilon, steps, step_size, bounds=bounds, mean=mean, std=std, key=key)
        self.start, self.share = check_count("start", start, 0), check_fraction("share", share, ends=True)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        super().on_train_start(trainer, pl_module)
        self._task = task_of(trainer)
        self._architecture = Architecture(pl_module, adapter_of(trainer), self._task.paired)

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        super().on_train_batch_start(trainer, pl_module, batch, batch_idx)
        inputs, target = self._architecture.adapter.split(batch, pl_module)
        rows = slice(round(self.share * row_count(inputs)))
        if trainer.current_epoch < self.start or not rows.stop:
            return
        with differentiating(), self._architecture.evaluating(), trainer.precision_plugin.forward_context():
            space = self.attack.space(take_rows(inputs, rows))
            values = space.clip(space.clean + self.attack.epsilon * (2 * torch.rand_like(space.clean) - 1))
            for _ in range(self.attack.steps):
                outputs = self._architecture.call({}, space.inputs(values.requires_grad_()))
                mixture = self._task.mix(outputs[None], {}, None)
                loss = self._task.attack_loss(mixture, self._task.targets(take_rows(target, rows), mixture))
                values = self.attack.step(
                    space, values.detach(), torch.autograd.grad(loss.sum(), values)[0].nan_to_num()
                )
        tensor = named_tensors(inputs)[space.key]
        if not any(tensor is part for part in named_tensors(batch).values()):
            raise HumbleError("Adversarial training needs an adapter whose inputs are the batch's own tensors.")
        # Put back after the step, since a batch may be a view of the data set.
        self.undo.callback(tensor[rows].copy_, tensor[rows].clone())
        tensor[rows] = named_tensors(space.inputs(values))[space.key]

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        self.undo.close()

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_architecture": None}
