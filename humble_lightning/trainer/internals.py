"""Every use of a part of Lightning's Trainer that its documentation does not promise."""

import functools
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from lightning.fabric.utilities.data import _set_sampler_epoch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.trainer.connectors.data_connector import _DataLoaderSource, _request_dataloader
from torch import nn

from humble_lightning.core.isolation import patch

COMPILED_STEPS = ("forward", "training_step", "validation_step", "test_step", "predict_step")


def allow_gradients(undo: ExitStack, trainer: Trainer) -> None:
    """Tensors made in inference mode can never join a backward pass, and a module may cache some."""
    for loop in (trainer.validate_loop, trainer.test_loop, trainer.predict_loop):
        patch(undo, loop, "inference_mode", False)


def log_at(undo: ExitStack, trainer: Trainer, step: int) -> None:
    """Testing restores no step from its checkpoint, and would log at 0."""
    patch(undo, trainer.fit_loop.epoch_loop, "_batches_that_stepped", step)


def to_module(trainer: Trainer, batch: Any, dataloader_idx: int = 0) -> Any:
    """A batch as the module's steps get it, after the project's own transfer hooks."""
    batch = trainer.precision_plugin.convert_input(batch)
    batch = trainer.lightning_module._on_before_batch_transfer(batch, dataloader_idx=dataloader_idx)
    return trainer.strategy.batch_to_device(batch, dataloader_idx=dataloader_idx)


def call_checkpoint_hooks_always(trainer: Trainer, base: type) -> None:
    """Lightning skips callbacks for a weights-only checkpoint. This calls those of class ``base`` all the same."""
    connector = vars(trainer._checkpoint_connector)
    connector["dump_checkpoint"] = functools.partial(_dump, trainer, base)
    connector["restore_callbacks"] = functools.partial(_restore, trainer)


def around_restoring(undo: ExitStack, trainer: Trainer, before: Callable[[], None], after: Callable[..., None]) -> None:
    """Lightning has no hook between ``configure_model`` and the loading of a checkpoint, nor right after that.

    ``after`` gets whether one was loaded, and a function that reads another as the user allowed that one to be read.
    """
    connector = trainer._checkpoint_connector
    restore = connector._restore_modules_and_callbacks

    def restore_between(checkpoint_path: Any = None, weights_only: bool | None = None) -> None:
        before()
        restore(checkpoint_path, weights_only)
        after(
            bool(connector._loaded_checkpoint),
            functools.partial(trainer.strategy.load_checkpoint, weights_only=weights_only),
        )

    patch(undo, connector, "_restore_modules_and_callbacks", restore_between)


def dump_checkpoint(trainer: Trainer) -> dict[str, Any]:
    """The whole checkpoint that the Trainer would write now."""
    return trainer._checkpoint_connector.dump_checkpoint(False)


def _dump(trainer: Trainer, base: Any, weights_only: bool | None = None) -> dict[str, Any]:
    connector = trainer._checkpoint_connector
    checkpoint = type(connector).dump_checkpoint(connector, weights_only)
    for callback in callbacks(trainer, base) if weights_only else ():
        callback.on_save_checkpoint(trainer, trainer.lightning_module, checkpoint)
    return checkpoint


def _restore(trainer: Trainer) -> None:
    connector = trainer._checkpoint_connector
    if connector._loaded_checkpoint:
        connector._loaded_checkpoint.setdefault("callbacks", {})
    type(connector).restore_callbacks(connector)


def callbacks(trainer: Trainer, kind: Any = object) -> list[Any]:
    """The Trainer's callbacks of one class, or of a tuple of them."""
    return [callback for callback in trainer.callbacks if isinstance(callback, kind)]  # type: ignore[attr-defined]


def copies_of(module: LightningModule, trainer: Trainer) -> list[nn.Module]:
    """Those that callbacks have made of the module, as to average its weights."""
    held = [value for callback in callbacks(trainer) for value in vars(callback).values()]
    parts = [part for value in held if isinstance(value, nn.Module) for part in value.modules()]
    return [part for part in parts if type(part) is type(module) and part is not module]


class _Remembered:
    """Stands in for a source's ``dataloader()``, so that we and Lightning get the very same loaders."""

    def __init__(self, source: _DataLoaderSource) -> None:
        self.source = source
        self.unclaimed = False
        self.latest: Any = None

    def __call__(self) -> Any:
        if not self.unclaimed:
            self.latest = type(self.source).dataloader(self.source)
        self.unclaimed = False
        return self.latest

    def peek(self) -> Any:
        if self.latest is None and self.source.is_defined():
            self.latest = _request_dataloader(type(self.source)(self.source.instance, self.source.name))
            self.unclaimed = True
        return self.latest


def _fit_source(trainer: Trainer, split: str) -> _DataLoaderSource:
    return (trainer.fit_loop if split == "train" else trainer.fit_loop.epoch_loop.val_loop)._data_source


def remember_fit_loaders(trainer: Trainer) -> None:
    """Lets ``fit_loaders`` give the loaders of the fit that is starting, also after it."""
    for split in ("train", "val"):
        source = _fit_source(trainer, split)
        vars(source)["dataloader"] = _Remembered(source)


def fit_loaders(trainer: Trainer, split: str) -> Any:
    """The ``train`` or ``val`` loaders of this Trainer's latest fit, before any distributed sampler; or ``None``."""
    source = _fit_source(trainer, split)
    remembered = vars(source).get("dataloader")
    if trainer.state.fn == "fit":
        return (remembered or _Remembered(source)).peek()
    return remembered and remembered.latest


def loaders_come_from_hooks(trainer: Trainer) -> bool:
    """Whether a module or datamodule makes the training loaders, and ``fit`` was given none."""
    return _fit_source(trainer, "train").is_module()


def restart_epoch(trainer: Trainer, restore_random_state: Callable[[], None]) -> None:
    """Lightning starts the training loader before a resumed run has its random state back, so it is started again."""
    loop = trainer.fit_loop
    restore_random_state()
    if loop._data_fetcher is None or loop._combined_loader is None:
        return
    loaders = loop._combined_loader.flattened
    if (loop.is_resuming or loop.epoch_loop.restarting) and not any(hasattr(each, "state_dict") for each in loaders):
        for loader in loaders:
            _set_sampler_epoch(loader, loop.epoch_progress.current.processed)  # type: ignore[attr-defined]
        iter(loop._data_fetcher)


def hear_sigterm_alone(undo: ExitStack, trainer: Trainer) -> None:
    """Lightning's handler broadcasts at once, which can cross another collective and hang every rank for good.

    Its training loop tells the other ranks before the next batch anyway.
    """
    connector = trainer._signal_connector

    def notice(signum: Any, frame: Any) -> None:
        if not connector.received_sigterm and trainer.strategy.launcher is not None:
            trainer.strategy.launcher.kill(signum)
        connector.received_sigterm = True

    patch(undo, connector, "_sigterm_notifier_fn", notice)


def requeues(trainer: Trainer) -> bool:
    """Whether the Trainer will answer SLURM's signal by saving and asking to be requeued."""
    return getattr(trainer._accelerator_connector.cluster_environment, "auto_requeue", False)


def take_over_requeue(trainer: Trainer, hear: Callable[[], None]) -> Callable[[], None]:
    """Makes that signal call ``hear`` and no more. Returns what Lightning would have done at once."""
    connector = trainer._signal_connector
    vars(connector)["_slurm_sigusr_handler_fn"] = lambda *_: hear()
    number = trainer._accelerator_connector.cluster_environment.requeue_signal  # type: ignore[attr-defined]
    return functools.partial(type(connector)._slurm_sigusr_handler_fn, connector, number, None)  # type: ignore[arg-type]


def leave(trainer: Trainer, requeue: Any) -> None:
    """Undoes ``take_over_requeue``, and removes the callback that called it."""
    vars(trainer._signal_connector).pop("_slurm_sigusr_handler_fn", None)
    trainer.callbacks = [callback for callback in callbacks(trainer) if callback is not requeue]  # type: ignore[attr-defined]


def next_requeue_path(trainer: Trainer) -> str | None:
    """Where a requeue would save next, if one has saved before."""
    connector = trainer._checkpoint_connector
    return connector._hpc_resume_path and connector.hpc_save_path(trainer.default_root_dir)


def kept_predictions(trainer: Trainer) -> list[list[Any]]:
    """For each loader, the list that ``trainer.predict`` will return."""
    return trainer.predict_loop._predictions if trainer.predict_loop.return_predictions else []


def dataset_indices(loader: Any, batch_idx: int) -> list[int] | None:
    """Where in its data set a prediction batch came from."""
    seen = getattr(getattr(loader, "batch_sampler", None), "seen_batch_indices", [])
    return seen[batch_idx] if batch_idx < len(seen) else None


def is_compiled(module: LightningModule) -> bool:
    """Whether the module, or any part of it, went through ``torch.compile``."""
    return module._compiler_ctx is not None or any(hasattr(layer, "_orig_mod") for layer in module.modules())


def remove_compilation(undo: ExitStack, module: LightningModule) -> None:
    """The steps that Lightning compiled cannot be pickled."""
    if (context := module._compiler_ctx) is not None:
        for name in COMPILED_STEPS:
            patch(undo, module, name, context[f"original_{name}"])
        patch(undo, module, "_compiler_ctx", None)


def trainer_settings(trainer: Trainer) -> dict[str, Any]:
    """The arguments that give another Trainer this one's training."""
    names = (
        "max_epochs min_epochs max_steps min_steps limit_train_batches limit_val_batches overfit_batches "
        "check_val_every_n_epoch val_check_interval accumulate_grad_batches gradient_clip_val log_every_n_steps "
        "gradient_clip_algorithm reload_dataloaders_every_n_epochs"
    )
    settings = {name: getattr(trainer, name) for name in names.split()}
    if getattr(trainer, "_val_check_time_interval", None) is not None:
        settings["val_check_interval"] = 1.0
    return settings | {"precision": trainer.precision, "detect_anomaly": trainer._detect_anomaly}
