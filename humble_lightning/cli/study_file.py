"""Reads a study file into the command lines of its fits and tests."""

import json
import re
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from humble_lightning.cli.configs import as_config, find_config
from humble_lightning.errors import HumbleError, check_count
from humble_lightning.files import read_yaml

STUDY_KEYS = ("title", "output", "seed", "common", "runs")
OWN_KEYS = ("name", "fit_of", "config", "fit", "test")


@dataclass
class Entry:
    name: str
    #: The run whose checkpoint this one tests, in place of a fit of its own.
    fit_of: str | None
    #: The arguments of ``fit`` and ``test``, in which ``${name}`` stands for a run's checkpoint.
    arguments: dict[str, list[str]]

    @property
    def folder(self) -> str:
        return re.sub(r"[^\w.+-]+", "-", self.name).strip("-.").lower() or "run"


@dataclass
class Study:
    title: str
    output: Path
    entries: list[Entry]


def read_study(name: str, overrides: Sequence[str], seed: int | None = None) -> Study:
    path = find_config(name, ["studies"])
    content = read_yaml(path)
    if strays := [key for key in content if key not in STUDY_KEYS]:
        raise HumbleError(f"{path} has the unknown key {strays[0]!r}. A study takes {', '.join(STUDY_KEYS)}.")
    runs, common = content.get("runs"), content.get("common") or {}
    if not runs or not isinstance(runs, list) or not all(isinstance(run, dict) and run.get("name") for run in runs):
        raise HumbleError(f"{path} needs a list under runs, each with a name.")
    seed = check_count("seed", content.get("seed", 0) if seed is None else seed, 0)
    entries = []
    for run in runs:
        # By name, so that adding a run changes no other's.
        own = {"seed_everything": zlib.crc32(f"{seed} {run['name']}".encode()), "trainer": {"devices": 1}}
        source: dict[str, Any] = next((other for other in runs if other["name"] == run.get("fit_of")), {})
        arguments = {
            command: [
                *as_config(own),
                *_layer(common, command, path.parent),
                *_layer(source | {"test": None}, command, path.parent),
                *_layer(run, command, path.parent),
                *overrides,
            ]
            for command in ("fit", "test")
        }
        entries.append(Entry(str(run["name"]), str(run["fit_of"]) if run.get("fit_of") else None, arguments))
    _check_names(entries)
    return Study(str(content.get("title") or path.stem), Path(content.get("output") or f"runs/{path.stem}"), entries)


def with_checkpoints(arguments: Sequence[str], checkpoints: dict[str, Path]) -> list[str]:
    def checkpoint(match: re.Match[str]) -> str:
        if match[1] not in checkpoints:
            raise HumbleError(f"{match[0]} names no earlier run with a fit. There are {list(checkpoints)}.")
        return json.dumps(str(checkpoints[match[1]]), ensure_ascii=False)[1:-1]

    return [re.sub(r"\$\{([^}]*)\}", checkpoint, argument) for argument in arguments]


def _layer(settings: Any, command: str, near: Path) -> list[str]:
    """Config files, then settings for both commands, then those for this one."""
    if not isinstance(settings, dict):
        raise HumbleError(f"A study's common, fit and test hold `name: value` lines, not {settings!r}.")
    names = settings.get("config") or []
    files = [find_config(str(name), near=near) for name in (names if isinstance(names, list) else [names])]
    arguments = [part for file in files for part in ("--config", str(file))]
    arguments += as_config({key: value for key, value in settings.items() if key not in OWN_KEYS})
    return arguments + (_layer(settings[command], command, near) if settings.get(command) else [])


def _check_names(entries: list[Entry]) -> None:
    for index, entry in enumerate(entries):
        if entry.folder in [other.folder for other in entries[:index]]:
            raise HumbleError(f"Two runs are named {entry.name!r}, or differ only in case or punctuation.")
        if entry.fit_of and entry.fit_of not in [other.name for other in entries[:index] if not other.fit_of]:
            raise HumbleError(f"{entry.name} tests the fit of {entry.fit_of!r}, which is no earlier run with a fit.")
