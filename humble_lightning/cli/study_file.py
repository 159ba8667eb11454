"""Reads a study file into the command lines of its fits and tests."""

import json
import re
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from humble_lightning.cli.configs import Config, as_config, find_config
from humble_lightning.errors import HumbleError, check_count
from humble_lightning.files import read_yaml

STUDY_KEYS = ("title", "output", "seed", "common", "runs")
#: The keys of a run that the study reads itself. All others are settings of ``fit`` and ``test``.
RUN_KEYS = ("name", "fit_of", "config", "fit", "test")


@dataclass
class Entry:
    """One run of a study."""

    name: str
    #: The run whose checkpoint this one tests, in place of a fit of its own.
    fit_of: str | None
    #: The arguments of ``fit`` and ``test``, in which ``${name}`` stands for a run's checkpoint.
    arguments: dict[str, list[str]]

    @property
    def folder(self) -> str:
        """The run's name in a form that any file system takes."""
        return re.sub(r"[^\w.+-]+", "-", self.name).strip("-.").lower() or "run"


@dataclass
class Study:
    """A study file's title, output folder and runs."""

    title: str
    output: Path
    entries: list[Entry]


def read_study(name: str, overrides: Sequence[str], seed: int | None = None) -> Study:
    """Reads a study, and checks its keys and its runs' names.

    Args:
        name: A YAML file, or the name of a shipped study.
        overrides: Arguments that come last in every fit and test.
        seed: What each run's seed derives from. The file's own by default.

    Returns:
        The study, with its runs in the file's order.
    """
    path = find_config(name, ["studies"])
    content = read_yaml(path)
    _check_keys(content, path)
    if seed is None:
        seed = content.get("seed", 0)
    seed = check_count("seed", seed, 0)

    entries = []
    for run in content["runs"]:
        layers = _layers(run, content, seed)
        arguments = {}
        for command in ("fit", "test"):
            layered = [argument for layer in layers for argument in _arguments(layer, command, path.parent)]
            arguments[command] = [*layered, *overrides]
        fit_of = str(run["fit_of"]) if run.get("fit_of") else None
        entries.append(Entry(str(run["name"]), fit_of, arguments))
    _check_names(entries)

    title = str(content.get("title") or path.stem)
    output = Path(str(content.get("output") or f"runs/{path.stem}"))
    return Study(title, output, entries)


def with_checkpoints(arguments: Sequence[str], checkpoints: dict[str, Path]) -> list[str]:
    """Returns the arguments with each ``${name}`` replaced by the path of that run's checkpoint."""

    def checkpoint(match: re.Match[str]) -> str:
        if match["name"] not in checkpoints:
            raise HumbleError(f"{match[0]} names no earlier run with a fit. There are {list(checkpoints)}.")
        quoted = json.dumps(str(checkpoints[match["name"]]), ensure_ascii=False)
        return quoted[1:-1]  # it lands inside a JSON string

    return [re.sub(r"\$\{(?P<name>[^}]*)\}", checkpoint, argument) for argument in arguments]


def _layers(run: Config, study: Config, seed: int) -> list[Any]:
    """All that applies to a run. Later layers override earlier ones."""
    run_seed = zlib.crc32(f"{seed} {run['name']}".encode())  # by name, so that adding a run changes no other's
    defaults = {"seed_everything": run_seed, "trainer": {"devices": 1}}
    fitted: Config = next((other for other in study["runs"] if other["name"] == run.get("fit_of")), {})
    return [defaults, study.get("common") or {}, fitted | {"test": None}, run]


def _arguments(layer: Any, command: str, near: Path) -> list[str]:
    """Config files, then settings for both commands, then those for this one."""
    if not isinstance(layer, dict):
        raise HumbleError(f"A study's common, fit and test hold `name: value` lines, not {layer!r}.")
    names = layer.get("config") or []
    if not isinstance(names, list):
        names = [names]
    arguments = []
    for name in names:
        arguments += ["--config", str(find_config(str(name), near=near))]
    arguments += as_config({key: value for key, value in layer.items() if key not in RUN_KEYS})
    if layer.get(command):
        arguments += _arguments(layer[command], command, near)
    return arguments


def _check_keys(content: Config, path: Path) -> None:
    for key in content:
        if key not in STUDY_KEYS:
            raise HumbleError(f"{path} has the unknown key {key!r}. A study takes {', '.join(STUDY_KEYS)}.")
    runs = content.get("runs")
    all_are_named = isinstance(runs, list) and all(isinstance(run, dict) and run.get("name") for run in runs)
    if not runs or not all_are_named:
        raise HumbleError(f"{path} needs a list under runs, each with a name.")


def _check_names(entries: list[Entry]) -> None:
    folders = set()
    fitted = set()
    for entry in entries:
        if entry.folder in folders:
            raise HumbleError(f"Two runs are named {entry.name!r}, or differ only in case or punctuation.")
        folders.add(entry.folder)
        if entry.fit_of is None:
            fitted.add(entry.name)
        elif entry.fit_of not in fitted:
            raise HumbleError(f"{entry.name} tests the fit of {entry.fit_of!r}, which is no earlier run with a fit.")
