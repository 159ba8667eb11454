"""The config that travels in a checkpoint, so that the checkpoint alone tests or resumes a fit."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from lightning.pytorch import LightningModule, Trainer

from humble_lightning.callbacks import Method
from humble_lightning.cli import configs
from humble_lightning.cli.configs import Config
from humble_lightning.cli.trust import Trust
from humble_lightning.core.digests import digest
from humble_lightning.errors import HumbleError
from humble_lightning.files import check_version, claim, is_remote, read_tensors
from humble_lightning.trainer.callback import HumbleCallback

CHECKPOINT_KEY = "humble_config"
VERSION = 1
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
        if trainer.is_global_zero and trainer.loggers and folder and not is_remote(folder):
            claim(Path(folder) / "config.yaml").write_text(self.text, encoding="utf-8")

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


def read_fit_record(path: str | Path, trust: Trust, replaced: Config, *, resuming: bool) -> FitRecord:
    """Reads a checkpoint's config, and refuses one that names code which the user does not vouch for.

    Args:
        path: A Lightning checkpoint, from ``humble fit`` or from Python.
        trust: What the command line vouches for.
        replaced: The class that the command line gives the model and the data, or None.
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
        return FitRecord(trust.checked(blueprint_config(checkpoint.get("blueprint")), path), str(path))
    config = _stored_config(entry, path)
    training_digest = digest(config | {"seed_everything": None, "monitor": None})
    config["trainer"] = _without_local_settings(config["trainer"])
    # A pretrained backbone is described only once it is built, which is after its config was written.
    if layout := (checkpoint.get("blueprint") or {}).get("arguments", {}).get("layout"):
        config["model"]["init_args"]["layout"] = layout
    for section, class_path in replaced.items():
        own_path = config.get(section, {}).get("class_path")
        if class_path and own_path != class_path and not trust.admits(str(own_path)):
            config.pop(section, None)
    trust.checked(config, path)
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


def _stored_config(entry: Any, path: str | Path) -> Config:
    """Only what ``portable`` writes: any other key could name a file of further settings, or where to write."""
    try:
        check_version(f"The config in {path}", entry.get("version"), VERSION)
        stored = json.loads(configs.with_public_names(entry["config"]))
        config = {section: stored[section] for section in _PORTABLE_SECTIONS if section in stored}
        config["monitor"] = stored.get("monitor", {}) | {"output_dir": None}
        config["trainer"] = {key: value for key, value in stored["trainer"].items() if key.isidentifier()}
        parts = [config[section] for section in ("model", "data") if section in config]
        if not all(isinstance(part["class_path"], str) for part in parts + configs.callback_list(config["trainer"])):
            raise TypeError("a class_path is no text")
    except (json.JSONDecodeError, AttributeError, LookupError, TypeError, RecursionError) as error:
        raise HumbleError(f"The config in {path} is damaged ({error}).") from error
    return config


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
