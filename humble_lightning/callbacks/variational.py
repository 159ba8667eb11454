"""Variational inference (Blundell et al., 2015) in a user's own network."""

import functools
import math
import statistics
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.utilities import rank_zero_info
from torch import Tensor
from torch.optim import Optimizer

from humble_lightning.callbacks.method import Context, Method
from humble_lightning.core.architecture import Architecture
from humble_lightning.core.draws import Draws
from humble_lightning.core.isolation import patch
from humble_lightning.core.network import Network
from humble_lightning.core.plain import plain
from humble_lightning.core.randomness import own_randomness
from humble_lightning.core.task import Task
from humble_lightning.core.trees import Inputs
from humble_lightning.core.twins import layer_of, read_directly, used_parameters
from humble_lightning.errors import HumbleError, check_count, check_positive
from humble_lightning.methods.variational import (
    DEFAULT_SAMPLES,
    INITIAL_STD,
    make_deterministic,
    make_variational,
    silence,
    variational_draws,
    variational_layers,
)
from humble_lightning.trainer import internals
from humble_lightning.trainer.elbo import training_rows, with_kl
from humble_lightning.trainer.optimising import check_optimised
from humble_lightning.trainer.sources import Sources
from humble_lightning.trainer.witnessing import Probe, probe_in_fit

#: How many rows the mean number of labels in a row is taken from.
SAMPLED_ROWS = 64


class Variational(Method):
    """Makes Linear and Conv layers variational, with their weights as the means, and adds the KL term to the loss.

    The loss must be a mean over the batch's rows, and over their pixels, tokens or labels.

    Args:
        layers: Names or patterns of layers or their containers. All by default.
        samples: The number of weight samples.
        prior_std: Of the zero-mean Gaussian prior on each weight. By default ``2 / sqrt(fan-in)``, and at least 0.1.
        initial_std: Of each weight, when training starts.
        kl_weight: The factor on the KL divergence for each training row. Below 1 the posterior is narrower.
        rows: The number of training rows, where the loader cannot tell.
        add_kl: ``False`` if your ``training_step`` adds the term itself.
    """

    trains = True

    def __init__(
        self,
        layers: list[str] | None = None,
        samples: int = DEFAULT_SAMPLES,
        prior_std: float | None = None,
        initial_std: float = INITIAL_STD,
        kl_weight: float = 1.0,
        rows: int | None = None,
        add_kl: bool = True,
    ) -> None:
        super().__init__()
        self.layers = plain(layers)
        self.samples = check_count("samples", samples, 2)
        self.prior_std = None if prior_std is None else check_positive("prior_std", prior_std)
        self.initial_std = check_positive("initial_std", initial_std)
        self.kl_weight = check_positive("kl_weight", kl_weight)
        self.rows = None if rows is None else check_count("rows", rows)
        self.add_kl = add_kl
        self._converted: list[str] = []

    def draws(self, network: Network, context: Context) -> Draws:
        _check_used(network.architecture, context.inputs)
        spreads = [weight for name, weight in network.weights.items() if name.endswith("_log_std")]
        untrained = all(torch.equal(each, torch.full_like(each, math.log(self.initial_std))) for each in spreads)
        if self._converted and untrained and context.sources.trainer.state.fn != "fit":
            raise HumbleError(
                "The variational layers have not been trained, so their spread says nothing. Fit with Variational() "
                "first, or pass such a fit's ckpt_path. Laplace and MCDropout need no training."
            )
        return variational_draws(network, self.samples, context.generator)

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        super().setup(trainer, pl_module, stage)
        if stage == "fit" and self.add_kl and not pl_module.automatic_optimization:
            raise HumbleError(
                "Under manual optimisation the KL term cannot be added for you. Add `kl_divergence(self) / "
                "training_rows` to the loss before manual_backward, and set Variational(add_kl=False)."
            )

    def on_model_built(self, trainer: Trainer, module: LightningModule) -> None:
        """Copies of the module that other callbacks have made, as to average its weights, are converted too."""
        before = variational_layers(module)
        converted, skipped = make_variational(module, self.layers, self.prior_std, self.initial_std)
        self._converted = [name for name in converted if name not in before]
        for copy in internals.copies_of(module, trainer):
            make_variational(copy, converted, self.prior_std, self.initial_std)
        if trainer.state.fn == "fit":
            reasons = "".join(f" Skipped {name}: {reason}." for name, reason in skipped.items())
            rank_zero_info(f"Variational layers: {', '.join(converted)}.{reasons}")

    def on_load_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        super().on_load_checkpoint(trainer, pl_module, checkpoint)
        self._converted = []  # they hold what was learnt now

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        """Layers that have learnt nothing as variational ones are given back as they were."""
        super().on_exception(trainer, pl_module, exception)
        layers = variational_layers(pl_module)
        for name in layers.keys() & self._converted:
            make_deterministic(layers[name])
        self._converted = []

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        super().on_train_start(trainer, pl_module)
        spreads = {name: weight for name, weight in pl_module.named_parameters() if name.endswith("_log_std")}
        check_optimised(trainer, spreads)
        self._spreads = list(spreads.values())
        self._set_aside: list[tuple[Tensor, Tensor]] = []
        self.undo.callback(self._put_back)
        for optimizer in trainer.optimizers:
            self.undo.enter_context(optimizer.register_step_post_hook(lambda *_: self._put_back()))
        if not self.add_kl:
            return
        step = pl_module.training_step
        self._observations = self.rows or training_rows(trainer)

        @functools.wraps(step)
        def step_with_kl(*args: Any, **kwargs: Any) -> Any:
            self._put_back()  # an optimiser may call its closure twice
            result: Any = step(*args, **kwargs)
            if isinstance(result, Mapping):
                return {**result, "loss": with_kl(pl_module, result["loss"], self.kl_weight, self._observations)}
            return result if result is None else with_kl(pl_module, result, self.kl_weight, self._observations)

        patch(self.undo, pl_module, "training_step", step_with_kl)

    def check_before_training(self, probe: Probe) -> None:
        """A layer whose weights are read directly would train without noise, and then be sampled with the prior's."""
        layers = variational_layers(probe.architecture.module)
        inputs = probe.architecture.batch(probe.inputs).sample(2)
        for name in read_directly(probe.architecture, inputs, layers):
            silence(layers[name])
            rank_zero_info(f"Skipped {name}: other code reads its weights in place of calling it.")
        _check_used(probe.architecture, probe.inputs)

    @torch.no_grad()
    def on_before_optimizer_step(self, trainer: Trainer, pl_module: LightningModule, optimizer: Optimizer) -> None:
        """Weight decay would pull each spread towards 1. They are 0 while the optimiser steps, so it finds nothing."""
        decayed = {
            id(each) for group in optimizer.param_groups if group.get("weight_decay") for each in group["params"]
        }
        for log_std in self._spreads:
            if id(log_std) in decayed:
                self._set_aside.append((log_std, log_std.clone()))
                log_std.zero_()

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        self._put_back()  # a gradient scaler may have skipped the step

    @torch.no_grad()
    def _put_back(self) -> None:
        while self._set_aside:
            log_std, before = self._set_aside.pop()
            log_std.add_(before)

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        is_first = not self._checked
        super().on_train_batch_start(trainer, pl_module, batch, batch_idx)
        self._converted = []  # they start to learn now
        if is_first and self.add_kl and (probe := probe_in_fit(trainer, batch)) is not None:
            self._count_observations(trainer, probe)

    def _count_observations(self, trainer: Trainer, probe: Probe) -> None:
        """The loss is a mean over the nodes of a graph too, and over a row's pixels, tokens or labels."""
        sources = Sources(trainer, probe.architecture)
        with own_randomness(trainer.strategy.root_device), suppress(HumbleError):
            if self.rows is None and not probe.architecture.traits.cuttable:
                self._observations = sources.training_rows()
            if type(probe.task).observations is not Task.observations:
                sample = list(sources.training_batches(SAMPLED_ROWS))
                each = statistics.fmean(probe.task.observations(batch.select(batch.target)) for batch in sample)
                self._observations = round(self._observations * each)

    def _competes_with(self, module: LightningModule) -> bool:
        return hasattr(module, "own_draws")


def _check_used(architecture: Architecture, inputs: Inputs) -> None:
    used = used_parameters(architecture, architecture.batch(inputs).sample(2))
    noisy = {name for name, layer in variational_layers(architecture.module).items() if not layer.silenced}
    if not noisy & set(map(layer_of, used)):
        raise HumbleError(
            "The network that the step evaluates runs no variational layer, so all draws would be the same. If it is "
            "an average of the trained weights, evaluate those instead, or use SWAG, Laplace or MCDropout."
        )
