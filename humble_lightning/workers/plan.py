"""Turns the user's fit into the one that each worker runs."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.utilities import rank_zero_info, rank_zero_warn
from torch import Tensor, nn

from humble_lightning.core.architecture import Architecture
from humble_lightning.core.randomness import own_randomness
from humble_lightning.core.twins import layer_of, twins, used_parameters
from humble_lightning.errors import HumbleError
from humble_lightning.trainer import internals
from humble_lightning.trainer.callback import HumbleCallback
from humble_lightning.trainer.loaders import each_loader, first_batch
from humble_lightning.trainer.packages import either
from humble_lightning.trainer.witnessing import for_workers, probe_in_fit
from humble_lightning.workers.freshness import fresh_layers
from humble_lightning.workers.payload import Payload, backend_settings
from humble_lightning.workers.reinit import Reset

OBSERVERS = either(
    "callbacks.Checkpoint",
    "callbacks.DeviceStatsMonitor",
    "callbacks.EarlyStopping",
    "callbacks.BatchSizeFinder",
    "callbacks.LearningRateFinder",
    "callbacks.LearningRateMonitor",
    "callbacks.ProgressBar",
    "callbacks.ThroughputMonitor",
    "callbacks.Timer",
)
#: Those of Lightning's own that are part of how a network is trained, and so of how every member is.
RECIPE = either(
    "callbacks.BaseFinetuning",
    "callbacks.GradientAccumulationScheduler",
    "callbacks.ModelPruning",
    "callbacks.StochasticWeightAveraging",
    "callbacks.WeightAveraging",
)
TRAINING_HOOKS = (
    "on_train_epoch_start on_train_epoch_end on_train_batch_start on_train_batch_end on_before_backward "
    "on_after_backward on_before_optimizer_step on_before_zero_grad"
)


def plan_fit(trainer: Trainer, module: LightningModule, callbacks: Sequence[Callback], reinit: str) -> Payload:
    """What each worker needs to train as member 0 does, with ``callbacks`` and from other weights."""
    given = tuple(map(type, callbacks))
    callbacks = [*(each for each in internals.callbacks(trainer, RECIPE) if not isinstance(each, given)), *callbacks]
    _point_out_lone_callbacks(trainer, callbacks)
    settings = internals.trainer_settings(trainer)
    if module.automatic_optimization:
        # Member 0 takes one batch on every rank for each step.
        for name in ("accumulate_grad_batches", "limit_train_batches", "limit_val_batches", "val_check_interval"):
            if isinstance(settings[name], int):
                settings[name] *= trainer.world_size
    reloads = settings["reload_dataloaders_every_n_epochs"] and internals.loaders_come_from_hooks(trainer)
    return Payload(
        module=module,
        datamodule=getattr(trainer, "datamodule", None),
        loaders=None if reloads else {split: internals.fit_loaders(trainer, split) for split in ("train", "val")},
        callbacks=[for_workers(trainer), *callbacks],
        settings=settings,
        reset=_what_to_reset(trainer, module, reinit),
        ranks=trainer.world_size,
        backends=backend_settings(),
    )


def _what_to_reset(trainer: Trainer, module: LightningModule, reinit: str) -> Reset:
    probe = probe_in_fit(trainer, _first_training_batch(trainer))
    architecture = Architecture(module) if probe is None else probe.architecture
    weights = {name: each for name, each in architecture.live_weights().items() if isinstance(each, nn.Parameter)}
    used = list(weights)  # a module that no adapter can call, such as a GAN, still trains
    if probe is not None:
        with own_randomness(module.device), trainer.precision_plugin.forward_context():
            used = used_parameters(architecture, probe.inputs) or used
    trained = _trained_twins(used, weights)
    copies = {name: twin for name, twin in trained.items() if _follows(weights[name], weights[twin])}
    if reinit == "auto" and hasattr(module, "reset_parameters"):
        return Reset(None, copies)
    untrained = [] if reinit == "last" else fresh_layers(architecture.layers())
    if reinit == "all":
        return Reset([""], copies, untrained)
    varying = [name for name in used if weights[name].requires_grad or name in trained]
    if not varying:
        raise HumbleError("The module has no trainable layer, so an ensemble's members could not differ.")
    # A lone parameter after the last layer, such as a scale, has no fresh value to take.
    last = next((name for name in reversed(varying) if weights[name].ndim > 1), varying[-1])
    layers = list(dict.fromkeys([layer_of(trained.get(last, last)), layer_of(last)]))
    kept = {layer_of(trained.get(name, name)) for name in varying if weights[name].ndim > 1} - {*untrained, *layers}
    if kept:
        rank_zero_info(
            f"Ensemble members keep your weights in {len(kept)} layers, which may be pretrained, and get a fresh "
            f'{layers[0] or "module"} and their own data order. DeepEnsemble(reinit="all") renews all layers.'
        )
    return Reset(layers, copies, untrained)


def _first_training_batch(trainer: Trainer) -> Any:
    with own_randomness(trainer.strategy.root_device):
        batch = first_batch(each_loader(internals.fit_loaders(trainer, "train"))[0])
        return batch if batch is None else internals.to_module(trainer, batch)


def _trained_twins(used: list[str], weights: Mapping[str, Tensor]) -> dict[str, str]:
    """Where the prediction comes from an average of the trained weights, the trained one behind each of its own."""
    unused = weights.keys() - set(used)
    others = [name for name, weight in weights.items() if weight.requires_grad and name in unused]
    found = twins(used, others, weights)
    whole_copy = len(set(found.values())) == len(used)
    return {name: twin for name, twin in found.items() if whole_copy or torch.equal(weights[name], weights[twin])}


def _follows(weight: Tensor, twin: Tensor) -> bool:
    """Two trainable weights that differ may be two networks, and not one with its average."""
    return not weight.requires_grad or torch.equal(weight, twin)


def _point_out_lone_callbacks(trainer: Trainer, shared: Sequence[Callback]) -> None:
    defaults = {getattr(base, hook) for base in either("Callback") for hook in TRAINING_HOOKS.split()}
    lone = [
        type(callback).__name__
        for callback in internals.callbacks(trainer)
        if not isinstance(callback, (HumbleCallback, *OBSERVERS, *map(type, shared)))
        and any(getattr(getattr(callback, hook), "__func__", None) not in defaults for hook in TRAINING_HOOKS.split())
    ]
    if lone:
        rank_zero_warn(
            f"{', '.join(lone)} will run for member 0 only. If that changes training, give it to the other members "
            "too: DeepEnsemble(callbacks=[...])."
        )
