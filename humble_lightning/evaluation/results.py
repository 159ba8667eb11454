"""The outcome of one evaluation, and its files."""

import json
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from humble_lightning.core.plain import plain
from humble_lightning.errors import HumbleError
from humble_lightning.files import atomic, check_version, existing, read_tensors
from humble_lightning.metrics.intervals import Estimate
from humble_lightning.tasks import task_classes

FORMAT = "humble-lightning results"
VERSION = 2
SUMMARY = "results.json"
ROWS = "rows.pt"


@dataclass
class Results:
    """What one evaluation found. ``results["clean/risk"]`` is one figure, by its condition and metric.

    Attributes:
        summary: Plain values: every metric with its interval, the gate, and the checks' findings.
        rows: For each condition, a few numbers for each row.
        galleries: Captioned thumbnails, which are not saved.
        folder: Where it was saved to or loaded from.
    """

    summary: dict[str, Any]
    rows: dict[str, dict[str, Tensor]]
    galleries: dict[str, list[tuple[str, Tensor]]] = field(default_factory=dict)
    folder: Path | None = None

    def __getitem__(self, key: str) -> float:
        condition, _, metric = key.partition("/")
        if metric not in self.conditions.get(condition, {}).get("metrics", {}):
            raise KeyError(f"There is no figure {key!r}. The figures are {', '.join(self.keys())}.")
        return self.estimate(condition, metric).value

    def __iter__(self) -> Iterator[str]:
        return iter(self.keys())

    def keys(self) -> list[str]:
        """The name of every figure, as ``condition/metric``."""
        return [f"{name}/{metric}" for name, condition in self.conditions.items() for metric in condition["metrics"]]

    @property
    def fingerprints(self) -> Tensor:
        """Of the rows that were evaluated."""
        return self.rows["clean"]["fingerprint"]

    @property
    def name(self) -> str:
        """What reports call the run."""
        return self.summary["name"]

    @property
    def conditions(self) -> dict[str, dict[str, Any]]:
        """For each condition by name, its threat, settings, number of rows and metrics."""
        return self.summary["conditions"]

    @property
    def warnings(self) -> list[str]:
        """The notes of calibration and the findings of the checks."""
        notes = (self.summary["calibration"] or {}).get("notes", [])
        return [*notes, *(check["message"] for check in self.summary["checks"])]

    def warn(self, check: str, messages: Iterable[str]) -> None:
        """Adds the ``messages`` of a further ``check``, which is its name."""
        self.summary["checks"] += [{"check": check, "message": message} for message in messages]

    def under(self, threat: str) -> dict[str, dict[str, Any]]:
        """The conditions of one ``threat``, such as ``pgd``."""
        return {name: condition for name, condition in self.conditions.items() if condition["threat"] == threat}

    def estimate(self, condition: str, metric: str) -> Estimate:
        """One ``metric`` under one ``condition``, such as ``clean``, with its 95% interval."""
        return as_estimate(self.conditions[condition]["metrics"][metric])

    def by_class(self, condition: str = "clean") -> dict[str, dict[str, Estimate]]:
        """Each true class's deferral, risk, misses and coverage under ``condition``; in regression, each range's."""
        return _by_name(self.conditions[condition].get("classes", []))

    def by_slice(self, condition: str = "clean") -> dict[str, dict[str, Estimate]]:
        """The same for each of ``slices=``, under ``condition``."""
        return _by_name(self.conditions[condition].get("slices", []))

    def scalars(self, stage: str) -> dict[str, float]:
        """Every figure under the key that loggers get, which begins with ``stage``."""
        figures = {key: self[key] for key in self} | self.summary.get("diagnostics", {})
        return {f"{stage}_{key}": value for key, value in figures.items()}

    def save(self, folder: str | Path) -> None:
        """Writes two files into ``folder``. The summary comes last, so a folder that has one is complete."""
        folder = Path(folder)
        with atomic(folder / ROWS) as scratch:
            torch.save(self.rows, scratch)
        write_json(folder / SUMMARY, self.summary | {"format": FORMAT, "version": VERSION})
        self.folder = folder

    @classmethod
    def load(cls, path: str | Path) -> Results:
        """From ``path``: a results file of any released version, or a folder with exactly one below it."""
        file = _summary_file(existing(path, "run"))
        try:
            summary = json.loads(file.read_bytes())
        except ValueError:
            summary = None
        if not isinstance(summary, dict) or summary.get("format") != FORMAT:
            raise HumbleError(f"{file} is not a results file.")
        check_version(str(file), summary.get("version"), VERSION)
        rows = read_tensors(file.with_name(ROWS), "file of rows")
        if summary["version"] == 1:
            summary = _from_version_1(summary, rows)
        return cls(summary, rows, folder=file.parent)


def as_estimate(parts: dict[str, Any]) -> Estimate:
    """From its form in a summary."""
    return Estimate(**{name: math.nan if value is None else float(value) for name, value in parts.items()})


def _by_name(parts: list[dict[str, Any]]) -> dict[str, dict[str, Estimate]]:
    return {part["name"]: {name: as_estimate(each) for name, each in part["metrics"].items()} for part in parts}


def _summary_file(path: Path) -> Path:
    for candidate in (path, path / SUMMARY):
        if candidate.is_file():
            return candidate
    found = sorted(path.rglob(SUMMARY))
    if len(found) != 1:
        advice = f"Name one of: {', '.join(str(file.parent) for file in found)}" if found else "Test the run first"
        raise HumbleError(f"{path} holds {len(found)} results. {advice}.")
    return found[0]


def _from_version_1(summary: dict[str, Any], rows: dict[str, dict[str, Tensor]]) -> dict[str, Any]:
    """Version 2 names its task. The reliability diagram of version 1 lacked some rows or all, so it is made again."""
    task: Any = task_classes()["regression" if "rmse" in summary["headline"] else "classification"]
    return summary | {
        "version": 2,
        "task": task.kind,
        "adapter": None,
        "wrong_means": task.wrong_means,
        "reliability": task().reliability(rows["clean"], {}),
    }


def write_json(path: Path, content: Any) -> None:
    """Strict JSON: an undefined number is ``null``, and an infinite one is the text ``Infinity``."""
    loose = json.dumps(plain(content), default=str)
    strict = json.loads(loose, parse_constant=lambda text: None if text == "NaN" else text)
    with atomic(path) as scratch:
        scratch.write_text(json.dumps(strict, indent=1, ensure_ascii=False) + "\n", encoding="utf-8")
