"""Finding config files, and the config that travels in a checkpoint."""

import importlib
import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from lightning.pytorch import Callback, LightningDataModule, LightningModule, Trainer
from torch import nn, optim

from humble_lightning.attacks import PGD
from humble_lightning.callbacks import Method
from humble_lightning.core.digests import digest
from humble_lightning.core.predictor import Score
from humble_lightning.errors import HumbleError
from humble_lightning.evaluation import Shift
from humble_lightning.files import check_version, read_tensors, read_yaml, unused
from humble_lightning.trainer.callback import HumbleCallback

PACKAGE = Path(__file__).parent.parent
# A wheel has them inside the package, and a checkout beside it.
SHIPPED = PACKAGE / "configs" if (PACKAGE / "configs").is_dir() else PACKAGE.parent / "configs"
CHECKPOINT_KEY, VERSION = "humble_config", 1
#: What a checkpoint may have built when its config is read.
KNOWN_BASES = (
    nn.Module,
    LightningDataModule,
    Callback,
    optim.Optimizer,
    optim.lr_scheduler.LRScheduler,
    PGD,
    Shift,
    Score,
)
#: Settings of one machine or one launch.
LOCAL_SETTINGS = (
    "accelerator strategy devices num_nodes logger plugins profiler default_root_dir fast_dev_run enable_progress_bar "
    "enable_model_summary enable_checkpointing"
)
PATH_KEYS = ("path", "download_to", "test_rows", "source", "ood", "root", "data_dir")


def find_config(name: str, kinds: Sequence[str] = ("data", "methods", "models"), near: Path = Path()) -> Path:
    """A file, or a shipped config by its name."""
    shipped = [SHIPPED / kind / f"{Path(name).stem}.yaml" for kind in kinds if Path(name).parent.name in ("", kind)]
    for path in (near / Path(name).expanduser(), Path(name), *shipped):
        if path.is_file():
            return path
    names = sorted(path.stem for kind in kinds for path in (SHIPPED / kind).glob("*.yaml"))
    raise HumbleError(f"The config {name} does not exist. The shipped ones are {', '.join(names)}.")


def expand_configs(arguments: Sequence[str]) -> list[str]:
    """Puts each config file's content in its place, so that all files pass one reader."""
    expanded = [
        part for a in arguments for part in (a.split("=", 1) if a.startswith(("--config=", "--ckpt_path=")) else [a])
    ]
    for index, argument in enumerate(expanded[:-1]):
        if argument in ("--config", "-c") and not expanded[index + 1].lstrip().startswith("{"):
            expanded[index + 1] = as_config(read_yaml(find_config(expanded[index + 1])))[1]
    return expanded


def as_config(settings: dict[str, Any]) -> list[str]:
    return ["--config", json.dumps(settings, default=str, ensure_ascii=False)]


class KeepConfig(HumbleCallback):
    """Writes a run's config beside its logs, and into its checkpoints, which it makes resume exactly."""

    trains = True

    def __init__(self, text: str, config: dict[str, Any]) -> None:
        super().__init__()
        self.text, self.config = text, config

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        super().setup(trainer, pl_module, stage)
        folder = trainer.log_dir
        if trainer.is_global_zero and trainer.loggers and folder and "://" not in folder:
            Path(folder).mkdir(parents=True, exist_ok=True)
            unused(Path(folder) / "config.yaml").write_text(self.text, encoding="utf-8")

    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        super().on_save_checkpoint(trainer, pl_module, checkpoint)
        checkpoint[CHECKPOINT_KEY] = {"version": VERSION, "config": json.dumps(portable(self.config))}


def portable(config: dict[str, Any]) -> dict[str, Any]:
    """The settings that still hold on another machine and from another folder."""
    kept = {
        key: config[key]
        for key in ("seed_everything", "model", "data", "monitor", "optimizer", "lr_scheduler")
        if config.get(key) is not None
    }
    trainer = {key: value for key, value in config["trainer"].items() if key not in LOCAL_SETTINGS.split()}
    kept["monitor"] = kept["monitor"] | {"output_dir": None}
    return _absolute(kept | {"trainer": trainer})


def stored_config(path: str | Path, fitting: bool) -> tuple[dict[str, Any], str]:
    """The config of the fit that made a checkpoint, and a digest of how it trained, whatever its seed.

    For other commands than ``fit``, the config leaves out what only training needs.
    """
    checkpoint = read_tensors(path, "checkpoint")
    if "state_dict" not in checkpoint:
        hint = " It is a predictor file: pass it as --predictor." * ("predictor" in checkpoint)
        raise HumbleError(f"{path} is not a Lightning checkpoint.{hint}")
    if (stored := checkpoint.get(CHECKPOINT_KEY)) is None:
        return {"model": model_config(checkpoint["blueprint"])} if checkpoint.get("blueprint") else {}, str(path)
    check_version(f"The config in {path}", stored.get("version"), VERSION)
    config = json.loads(stored["config"])
    for name in class_paths(config):
        if not issubclass(resolve(name), KNOWN_BASES):
            raise HumbleError(f"The config in {path} names {name}, which is never built from a checkpoint.")
    monitor = config.setdefault("monitor", {})
    monitor["output_dir"] = None
    package = config.get("model", {}).get("class_path", "").partition(".")[0]
    if isinstance(function := monitor.get("adapter"), str) and function.partition(".")[0] != package:
        raise HumbleError(f"The config in {path} names the function {function}, which is not in the model's package.")
    trainer, training = config["trainer"], digest(config | {"seed_everything": None, "monitor": None})
    for key in LOCAL_SETTINGS.split():
        trainer.pop(key, None)
    return config if fitting else for_testing(config), training


def for_testing(config: dict[str, Any]) -> dict[str, Any]:
    methods = [each for each in callback_list(config) if issubclass(resolve(each["class_path"]), Method)]
    for method in methods:
        method.get("init_args", {}).pop("devices", None)
    return config | {"trainer": {"callbacks": methods, "precision": config["trainer"].get("precision")}}


def model_config(blueprint: dict[str, Any]) -> dict[str, Any]:
    return {"class_path": f"humble_lightning.models.{blueprint['name']}", "init_args": blueprint["arguments"]}


def callback_list(config: Any) -> list[Any]:
    callbacks = config["trainer"].get("callbacks") or []
    return callbacks if isinstance(callbacks, list) else [callbacks]


def class_paths(config: Any) -> Iterator[str]:
    if isinstance(config, dict) and "class_path" in config:
        yield config["class_path"]
    for part in config.values() if isinstance(config, dict) else config if isinstance(config, list) else ():
        yield from class_paths(part)


def resolve(class_path: str) -> type:
    module, _, name = class_path.rpartition(".")
    try:
        found = getattr(importlib.import_module(module), name)
    except (ImportError, AttributeError, ValueError) as error:
        raise HumbleError(f"Cannot import {class_path} ({error}). Run from the folder that holds its code.") from error
    return found if isinstance(found, type) else type(found)


def _absolute(config: Any, key: str = "") -> Any:
    if isinstance(config, dict):
        return {name: _absolute(value, name) for name, value in config.items()}
    if isinstance(config, list):
        return [_absolute(value, key) for value in config]
    if key in PATH_KEYS and isinstance(config, str) and Path(config).expanduser().exists():
        return str(Path(config).expanduser().resolve())
    return config
