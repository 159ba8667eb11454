"""Lightning has two import names, whose classes do not mix. A run uses the one that its module subclasses."""

import itertools
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import yaml

from humble_lightning.cli import configs
from humble_lightning.errors import HumbleError
from humble_lightning.files import read_yaml

DEFAULT = "lightning.pytorch"
NAMES = (DEFAULT, "pytorch_lightning")


def package_of(named: type) -> str | None:
    """Returns the package whose module, datamodule or callback ``named`` subclasses, if any."""
    for name in NAMES:
        package = sys.modules.get(name)  # one that was never imported has no subclasses
        if package and issubclass(named, (package.LightningModule, package.LightningDataModule, package.Callback)):
            return name
    return None


def package_for(arguments: Sequence[str]) -> str:
    """Chooses a command line's package before it is parsed, since the parser checks against that package's classes.

    Args:
        arguments: As ``configs.expand_configs`` returns them.

    Returns:
        One of ``NAMES``.
    """
    model = last_class_path(arguments, "model")
    data = last_class_path(arguments, "data")
    model_package = _package_at(model)
    data_package = _package_at(data)
    if model_package and data_package and model_package != data_package:
        raise HumbleError(
            f"The model {model} is built on {model_package} and the data {data} on {data_package}, which Lightning "
            "cannot mix. Use a module and a datamodule that import the same one."
        )
    return model_package or DEFAULT


def _package_at(class_path: str | None) -> str | None:
    if class_path is None:
        return None
    if "." not in class_path:
        class_path = f"humble_lightning.{class_path}"
    try:
        return package_of(configs.import_class(class_path))
    except HumbleError:
        return None  # the parser says what is wrong with it


def last_class_path(arguments: Sequence[str], section: str) -> str | None:
    """Returns the class that a section ends up with, in any of the ways that the parser lets one be named."""
    keys = (section, f"{section}.class_path")
    given: list[Any] = []
    for option, value in itertools.pairwise(arguments):
        if option in configs.CONFIG_OPTIONS and isinstance(config := _load(value), dict):
            given += [config.get(key) for key in keys]
        elif option.startswith("--") and option.removeprefix("--") in keys:
            given.append(value)
    for setting in reversed(given):
        if isinstance(setting, str):
            setting = _load(setting)
        if isinstance(setting, dict):
            setting = setting.get("class_path")
        if isinstance(setting, str):
            return configs.with_public_names(setting)
    return None


def _load(text: str) -> Any:
    """Inline YAML, the content of a YAML file, or a plain name."""
    try:
        value = yaml.safe_load(text)
    except yaml.YAMLError, ValueError:
        return None
    if isinstance(value, str) and Path(value).is_file():
        return read_yaml(Path(value))
    return value
