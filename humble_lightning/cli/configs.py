"""Config files: finding them, passing them to the parser, and the classes that they name."""

import importlib
import json
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import humble_lightning
from humble_lightning.errors import HumbleError
from humble_lightning.files import check_yaml_size, read_yaml

#: Settings as plain, nested values.
type Config = dict[str, Any]

_PACKAGE = Path(__file__).parent.parent
#: The folder of the shipped configs. A wheel has it inside the package, and a checkout beside it.
SHIPPED = _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent / "configs"
CONFIG_OPTIONS = ("--config", "-c")
#: Settings whose values may be paths to data.
PATH_KEYS = ("path", "download_to", "test_rows", "source", "ood", "root", "data_dir")

# The options that are read before the parser runs.
_EARLY_OPTIONS = ("--config", "--ckpt_path", "--model", "--model.class_path", "--data", "--data.class_path", "--trust")
_INNER_PATH = re.compile(r"(?<![\w./])humble_lightning(?!\.metrics\.)(?:\.\w+)+\.(?P<name>\w+)(?![\w./])")


def find_config(name: str, kinds: Sequence[str] = ("data", "methods", "models"), near: Path = Path()) -> Path:
    """Finds a config file.

    Args:
        name: A path, or the name of a shipped config, perhaps after its kind: ``swag`` or ``methods/swag``.
        kinds: The folders of shipped configs to look in.
        near: The folder that a relative path is tried in first.

    Returns:
        The path of a file that exists.
    """
    given = Path(name)
    candidates = [near / given.expanduser(), given]
    candidates += [SHIPPED / kind / f"{given.stem}.yaml" for kind in kinds if given.parent.name in ("", kind)]
    for path in candidates:
        if path.is_file():
            return path
    shipped = sorted(path.stem for kind in kinds for path in (SHIPPED / kind).glob("*.yaml"))
    raise HumbleError(f"The config {name} does not exist. The shipped ones are {', '.join(shipped)}.")


def expand_configs(arguments: Sequence[str]) -> list[str]:
    """Puts each config file's content in its place, so that all files pass one reader.

    Returns:
        The arguments, with every config as inline text and this package's classes under their public names.
    """
    expanded: list[str] = []
    for argument in arguments:
        option, equals, value = argument.partition("=")
        if equals and option in _EARLY_OPTIONS:
            expanded += [option, value]
        else:
            expanded.append(argument)
    for index in range(1, len(expanded)):
        is_inline = expanded[index].lstrip().startswith("{")
        if expanded[index - 1] in CONFIG_OPTIONS and not is_inline:
            expanded[index] = _as_text(read_yaml(find_config(expanded[index])))
    for argument in expanded:
        _check_size(argument, "An argument")
    return [with_public_names(argument) for argument in expanded]


def text_of_file(argument: str) -> str:
    """Returns the content of the YAML file that an argument names, or an empty text."""
    if argument.endswith((".yaml", ".yml")) and os.path.isfile(argument):  # noqa: PTH113 - it may be any text
        return Path(argument).read_text(errors="replace")
    return ""


def as_config(config: Config) -> list[str]:
    """Returns the two command-line arguments that apply ``config``."""
    return ["--config", _as_text(config)]


def with_public_names(text: str) -> str:
    """Shortens the paths of this package's public names to ``humble_lightning.Name``.

    The parser records a path as it was typed, and the modules inside the package move between releases.

    Args:
        text: An argument, or a whole config.

    Returns:
        The same text, but for those paths.
    """

    def shorten(match: re.Match[str]) -> str:
        if match["name"] in humble_lightning.__all__:
            return f"humble_lightning.{match['name']}"
        return match[0]

    return _INNER_PATH.sub(shorten, text)


def callback_list(trainer: Any) -> list[Any]:
    """Returns the callbacks in a Trainer's settings as a list, whether there are none, one or several."""
    callbacks = trainer.get("callbacks") or []
    if isinstance(callbacks, list):
        return callbacks
    return [callbacks]


def class_paths(config: Any) -> Iterator[str]:
    """Yields every ``class_path`` in a config, at any depth."""
    if isinstance(config, dict):
        if "class_path" in config:
            yield str(config["class_path"])
        config = list(config.values())
    if isinstance(config, list):
        for part in config:
            yield from class_paths(part)


def import_class(class_path: str) -> type:
    """Returns the class at a dotted path, or the class of whatever else is there."""
    module, _, name = class_path.rpartition(".")
    try:
        found = getattr(importlib.import_module(module), name)
    except (ImportError, AttributeError, ValueError, TypeError) as error:
        raise HumbleError(f"Cannot import {class_path} ({error}). Run from the folder that holds its code.") from error
    if isinstance(found, type):
        return found
    return type(found)


def _check_size(argument: str, source: str) -> None:
    """The parser also reads YAML in arguments, and from the files that a setting such as ``--model`` names."""
    if argument.startswith("--"):
        argument = argument.partition("=")[2]
    check_yaml_size(argument, source)
    check_yaml_size(text_of_file(argument), argument)


def _as_text(config: Config) -> str:
    return json.dumps(config, default=str, ensure_ascii=False)
