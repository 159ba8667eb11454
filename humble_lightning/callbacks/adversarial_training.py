"""Adversarial training (Madry et al., 2018), by default with one step from a random start (Wong et al., 2020)."""

import dataclasses
import functools
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from torch import Tensor

from humble_lightning.attacks.pgd import PGD, budget
from humble_lightning.callbacks.method import Method
from humble_lightning.core.architecture import Architecture
from humble_lightning.core.batch import Batch
from humble_lightning.core.gradients import Perturbed, differentiating, input_gradient
from humble_lightning.core.trees import named_tensors, tensors_in
from humble_lightning.errors import HumbleError, check_count, check_fraction
from humble_lightning.trainer import internals
from humble_lightning.trainer.loaders import each_loader, parts_of
from humble_lightning.trainer.witnessing import architecture_in_fit, declared
from humble_lightning.witness.stages import adapter_for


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
        self.start = check_count("start", start, 0)
        self.share = check_fraction("share", share, ends=True)
        self._architecture: Architecture | None = None

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_architecture": None}

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        super().on_train_start(trainer, pl_module)
        self._architecture = None
        self._loaders = len(each_loader(internals.fit_loaders(trainer, "train")))

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        super().on_train_batch_start(trainer, pl_module, batch, batch_idx)
        for part in parts_of(batch, self._loaders) or [batch]:
            self._attack_in_place(trainer, part)

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        self.undo.close()

    def _attack_in_place(self, trainer: Trainer, batch: Any) -> None:
        with trainer.precision_plugin.forward_context():
            architecture = self._architecture or self._prepare(trainer, batch)
            whole = self._split(architecture, batch)
            count = round(self.share * (whole.size or 0))
            if trainer.current_epoch < self.start or not count:
                return
            rows = whole.span(slice(count))
            space, values = self._attacked(architecture, whole.take(rows))
        tensor = named_tensors(whole.inputs)[space.key]
        if not any(tensor is part for part in tensors_in(batch)):
            raise HumbleError("Adversarial training needs an adapter whose inputs are the batch's own tensors.")
        chosen = torch.arange(space.batch.size or 0, device=values.device) < count
        values = values.where(space.per_row(chosen), space.clean)
        # Put back after the step, since a batch may be a view of the data set.
        self.undo.callback(tensor[rows].copy_, tensor[rows].clone())
        tensor[rows] = named_tensors(space.inputs(values))[space.key]

    def _split(self, architecture: Architecture, batch: Any) -> Batch:
        """Only the labels that training may see are attacked. The inputs stay whole, to be changed in place."""
        whole = architecture.split(batch)
        if (mask := self._training.mask_of(batch)) is None:
            return whole
        return dataclasses.replace(whole, cuttable=False).masked(mask)[0]

    def _prepare(self, trainer: Trainer, batch: Any) -> Architecture:
        """Takes the network that is trained, where the project evaluates an average of it."""
        evaluated, self._task = architecture_in_fit(trainer)
        usual = dataclasses.replace(evaluated.adapter, forward=declared(trainer).forward)
        trained = Architecture(evaluated.module, usual, evaluated.paired)
        self._training = adapter_for("train", trained, batch)
        try:
            self._check_gradient(trained, batch)
            self._architecture = trained
        except HumbleError:
            self._check_gradient(evaluated, batch)
            self._architecture = evaluated
        return self._architecture

    def _check_gradient(self, architecture: Architecture, batch: Any) -> None:
        architecture.inspect(architecture.split(batch).inputs)
        whole = self._split(architecture, batch)
        with differentiating(), architecture.evaluating():
            space = self.attack.space(whole.take(whole.span(slice(2))))
            values = space.clean.clone().requires_grad_()
            loss = self._loss(architecture, space, values).sum()
            reached = loss.requires_grad and torch.autograd.grad(loss, values, allow_unused=True)[0] is not None
        if not reached:
            raise HumbleError(
                f"Adversarial training needs the gradient of {space.key}, and {type(architecture.module).__name__} "
                "passes none back to it. Look for detach(), inference_mode or a step that is not differentiable."
            )

    def _attacked(self, architecture: Architecture, batch: Batch) -> tuple[Perturbed, Tensor]:
        with differentiating(), architecture.evaluating():
            space = self.attack.space(batch)
            values = space.clip(space.clean + self.attack.epsilon * (2 * torch.rand_like(space.clean) - 1))
            for _ in range(self.attack.steps):
                gradient = input_gradient(self._loss(architecture, space, values.requires_grad_()), values)
                values = self.attack.step(space, values.detach(), gradient)
        return space, values

    def _loss(self, architecture: Architecture, space: Perturbed, values: Tensor) -> Tensor:
        inputs = space.inputs(values)
        outputs = architecture.differentiate(functools.partial(architecture.call, {}, inputs), inputs)
        mixture = self._task.mix(outputs[None], {}, None)
        target = self._task.targets(self._task.filled(space.batch.target), mixture)
        return space.batch.select(self._task.attack_loss(mixture, target))
