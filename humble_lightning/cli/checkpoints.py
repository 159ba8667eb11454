"""The config that travels in a checkpoint, so that the checkpoint alone tests or resumes a fit."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from lightning.pytorch import LightningModule, Trainer
from torch import nn, optim

from humble_lightning.attacks import PGD
from humble_lightning.callbacks import Method
from humble_lightning.cli import configs, packages
from humble_lightning.cli.configs import Config
from humble_lightning.core.digests import digest
from humble_lightning.core.predictor import Score
from humble_lightning.errors import HumbleError
from humble_lightning.evaluation import Shift
from humble_lightning.files import check_version, read_tensors, unused
from humble_lightning.trainer.callback import HumbleCallback

CHECKPOINT_KEY = "humble_config"
VERSION = 1
#: What a checkpoint may have built when its config is read, besides Lightning's datamodules and callbacks.
KNOWN_BASES = (nn.Module, optim.Optimizer, optim.lr_scheduler.LRScheduler, PGD, Shift, Score)
#: The Trainer's settings that belong to one machine or one launch.
LOCAL_SETTINGS = (
    "accelerator",
    "strategy",
    "devices",
    "num_nodes",
    "logger",
    "plugins",
    "profiler",
    "default_root_dir",
    "fast_dev_run",
    "enable_progress_bar",
    "enable_model_summary",
    "enable_checkpointing",
)
_PORTABLE_SECTIONS = ("seed_everything", "model", "data", "monitor", "optimizer", "lr_scheduler")


class KeepConfig(HumbleCallback):
    """Writes a run's config beside its logs, and into its checkpoints, which it makes resume exactly.

    Args:
        text: The content of ``config.yaml``.
        config: The same as plain values.
    """

    trains = True

    def __init__(self, text: str, config: Config) -> None:
        super().__init__()
        self.text = text
        self.config = config

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        """Writes ``config.yaml``, under a new name if the log folder has one."""
        super().setup(trainer, pl_module, stage)
        folder = trainer.log_dir  # a broadcast, so every rank must ask
        if trainer.is_global_zero and trainer.loggers and folder and "://" not in folder:
            Path(folder).mkdir(parents=True, exist_ok=True)
            unused(Path(folder) / "config.yaml").write_text(self.text, encoding="utf-8")

    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        """Adds the portable part of the config, as JSON text."""
        super().on_save_checkpoint(trainer, pl_module, checkpoint)
        checkpoint[CHECKPOINT_KEY] = {"version": VERSION, "config": json.dumps(portable(self.config))}


@dataclass(frozen=True)
class FitRecord:
    """What a checkpoint says of the fit that made it. Empty where there is no checkpoint."""

    config: Config = field(default_factory=dict)
    #: Equal for fits that trained in the same way, whatever their seeds.
    training_digest: str = ""


def read_fit_record(path: str | Path, *, resuming: bool) -> FitRecord:
    """Reads a checkpoint's config, and refuses one that would build more than the parts of a run.

    Args:
        path: A Lightning checkpoint, from ``humble fit`` or from Python.
        resuming: Whether training goes on. If not, the config leaves out what only training needs.

    Returns:
        The record. From a fit in Python it holds at most the model.
    """
    checkpoint = read_tensors(path, "checkpoint")
    if "state_dict" not in checkpoint:
        message = f"{path} is not a Lightning checkpoint."
        if "predictor" in checkpoint:
            message += " It is a predictor file: pass it as --predictor."
        raise HumbleError(message)

    entry = checkpoint.get(CHECKPOINT_KEY)
    if entry is None:
        return FitRecord(blueprint_config(checkpoint.get("blueprint")), str(path))
    check_version(f"The config in {path}", entry.get("version"), VERSION)
    config = json.loads(configs.with_public_names(entry["config"]))
    config.setdefault("monitor", {})["output_dir"] = None
    _check_named_code(config, path)

    training_digest = digest(config | {"seed_everything": None, "monitor": None})
    config["trainer"] = _without_local_settings(config["trainer"])
    if not resuming:
        config = for_testing(config)
    return FitRecord(config, training_digest)


def portable(config: Config) -> Config:
    """Returns the settings that still hold on another machine and from another folder."""
    kept = {section: config[section] for section in _PORTABLE_SECTIONS if config.get(section) is not None}
    kept["monitor"] = kept["monitor"] | {"output_dir": None}
    kept["trainer"] = _without_local_settings(config["trainer"])
    return _with_absolute_paths(kept)


def for_testing(config: Config) -> Config:
    """Returns a fit's config with only the Trainer's settings that testing needs: its methods and its precision."""
    methods = []
    for callback in configs.callback_list(config["trainer"]):
        if issubclass(configs.import_class(callback["class_path"]), Method):
            callback.get("init_args", {}).pop("devices", None)
            methods.append(callback)
    return config | {"trainer": {"callbacks": methods, "precision": config["trainer"].get("precision")}}


def blueprint_config(blueprint: dict[str, Any] | None) -> Config:
    """Returns the config that builds a shipped module from its own description, or an empty one without that."""
    if not blueprint:
        return {}
    class_path = f"humble_lightning.{blueprint['name']}"
    return {"model": {"class_path": class_path, "init_args": blueprint["arguments"]}}


def _check_named_code(config: Config, path: str | Path) -> None:
    for class_path in configs.class_paths(config):
        named = configs.import_class(class_path)
        if not issubclass(named, KNOWN_BASES) and packages.package_of(named) is None:
            raise HumbleError(f"The config in {path} names {class_path}, which is never built from a checkpoint.")
    model_package = config.get("model", {}).get("class_path", "").partition(".")[0]
    adapter = config["monitor"].get("adapter")
    if isinstance(adapter, str) and adapter.partition(".")[0] != model_package:
        raise HumbleError(f"The config in {path} names the function {adapter}, which is not in the model's package.")


def _without_local_settings(trainer: Config) -> Config:
    return {key: value for key, value in trainer.items() if key not in LOCAL_SETTINGS}


def _with_absolute_paths(config: Any, key: str = "") -> Any:
    if isinstance(config, dict):
        return {name: _with_absolute_paths(value, name) for name, value in config.items()}
    if isinstance(config, list):
        return [_with_absolute_paths(value, key) for value in config]
    if key in configs.PATH_KEYS and isinstance(config, str):
        path = Path(config).expanduser()
        if path.exists():
            return str(path.resolve())
    return config
