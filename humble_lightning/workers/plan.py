"""Turns the user's fit into the one that each worker runs."""

import contextlib
from collections.abc import Sequence

from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch import callbacks as builtin
from lightning.pytorch.utilities import rank_zero_info, rank_zero_warn
from lightning.pytorch.utilities.model_helpers import is_overridden

from humble_lightning.core.network import Architecture, layers_in_call_order
from humble_lightning.core.randomness import own_randomness
from humble_lightning.errors import HumbleError
from humble_lightning.trainer import internals
from humble_lightning.trainer.callback import Declarations, HumbleCallback, adapter_of, output_of, task_of
from humble_lightning.trainer.sources import Sources
from humble_lightning.workers.payload import Payload, backend_settings

OBSERVERS = (
    HumbleCallback,
    builtin.Checkpoint,
    builtin.DeviceStatsMonitor,
    builtin.EarlyStopping,
    builtin.LearningRateMonitor,
    builtin.ProgressBar,
    builtin.ThroughputMonitor,
    builtin.Timer,
)
TRAINING_HOOKS = (
    "on_train_epoch_start on_train_epoch_end on_train_batch_start on_train_batch_end on_before_backward "
    "on_after_backward on_before_optimizer_step on_before_zero_grad"
)


def plan_fit(trainer: Trainer, module: LightningModule, callbacks: Sequence[Callback], reinit: str) -> Payload:
    _point_out_lone_callbacks(trainer, callbacks)
    settings, ranks = internals.trainer_settings(trainer), trainer.world_size
    if module.automatic_optimization:
        # Member 0 takes one batch on every rank for each step.
        for name in ("accumulate_grad_batches", "limit_train_batches", "limit_val_batches", "val_check_interval"):
            if isinstance(settings[name], int):
                settings[name] *= ranks
    reloads = settings["reload_dataloaders_every_n_epochs"] and internals.loaders_come_from_hooks(trainer)
    return Payload(
        module=module,
        datamodule=getattr(trainer, "datamodule", None),
        loaders=None if reloads else {split: internals.fit_loaders(trainer, split) for split in ("train", "val")},
        callbacks=[Declarations(adapter_of(trainer), output_of(trainer)), *callbacks],
        settings=settings,
        reset=_what_to_reset(trainer, module, reinit),
        ranks=ranks,
        backends=backend_settings(),
    )


def _what_to_reset(trainer: Trainer, module: LightningModule, reinit: str) -> str:
    if reinit == "all":
        return ""
    if reinit == "auto" and hasattr(module, "reset_parameters"):
        return "own"
    architecture = Architecture(module, adapter_of(trainer), task_of(trainer).paired)
    layers = architecture.layers()
    order = [name for name, layer in layers.items() if next(layer.parameters(recurse=False), None) is not None]
    # A module that no adapter can call, such as a GAN, still trains; its last layer is then the last declared.
    with contextlib.suppress(HumbleError, RuntimeError, TypeError), own_randomness(module.device):
        inputs, _ = next(Sources(trainer, architecture.adapter).training_batches(2))
        order = layers_in_call_order(architecture, inputs) or order
    trainable = [name for name in order if any(weight.requires_grad for weight in layers[name].parameters())]
    if not trainable:
        raise HumbleError("The module has no trainable layer, so an ensemble's members could not differ.")
    rank_zero_info(
        f"Ensemble members keep your weights, which may be pretrained, and get a fresh {trainable[-1] or 'module'} and "
        'their own data order. If you train from scratch, DeepEnsemble(reinit="all") makes them differ more.'
    )
    return trainable[-1]


def _point_out_lone_callbacks(trainer: Trainer, shared: Sequence[Callback]) -> None:
    lone = [
        type(callback).__name__
        for callback in internals.callbacks(trainer)
        if not isinstance(callback, (*OBSERVERS, *map(type, shared)))
        and any(is_overridden(hook, callback, Callback) for hook in TRAINING_HOOKS.split())
    ]
    if lone:
        rank_zero_warn(
            f"{', '.join(lone)} will run for member 0 only. If that changes training, give it to the other members "
            "too: DeepEnsemble(callbacks=[...])."
        )
