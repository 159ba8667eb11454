"""The outcome of one evaluation, and its files."""

import json
import math
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from humble_lightning.errors import HumbleError
from humble_lightning.files import atomic, check_version, existing, read_tensors
from humble_lightning.metrics.intervals import Estimate

FORMAT = "humble-lightning results"
VERSION = 1
SUMMARY, ROWS = "results.json", "rows.pt"


@dataclass
class Results:
    """``summary`` holds plain values; ``rows`` holds a few numbers for each row under each condition."""

    summary: dict[str, Any]
    rows: dict[str, dict[str, Tensor]]
    galleries: dict[str, list[tuple[str, Tensor]]] = field(default_factory=dict)
    folder: Path | None = None

    @property
    def name(self) -> str:
        return self.summary["name"]

    @property
    def conditions(self) -> dict[str, dict[str, Any]]:
        return self.summary["conditions"]

    @property
    def warnings(self) -> list[str]:
        notes = (self.summary["calibration"] or {}).get("notes", [])
        return [*notes, *(check["message"] for check in self.summary["checks"])]

    def under(self, threat: str) -> dict[str, dict[str, Any]]:
        return {name: condition for name, condition in self.conditions.items() if condition["threat"] == threat}

    def estimate(self, condition: str, metric: str) -> Estimate:
        parts = self.conditions[condition]["metrics"][metric]
        return Estimate(**{name: math.nan if value is None else float(value) for name, value in parts.items()})

    def scalars(self, stage: str) -> dict[str, float]:
        return {
            f"{stage}_{name}/{metric}": self.estimate(name, metric).value
            for name, condition in self.conditions.items()
            for metric in condition["metrics"]
        }

    def save(self, folder: Path) -> None:
        """The summary is written last, so a folder that has one is complete."""
        with atomic(folder / ROWS) as scratch:
            torch.save(self.rows, scratch)
        write_json(folder / SUMMARY, {"format": FORMAT, "version": VERSION} | self.summary)
        self.folder = folder

    @classmethod
    def load(cls, path: str | Path) -> "Results":
        """From a results file, or a folder with exactly one below it."""
        path = existing(path, "run")
        found = (
            [path] if path.is_file() else [path / SUMMARY] if (path / SUMMARY).exists() else sorted(path.rglob(SUMMARY))
        )
        if len(found) != 1:
            advice = f"Name one of: {', '.join(str(file.parent) for file in found)}" if found else "Test the run first"
            raise HumbleError(f"{path} holds {len(found)} results. {advice}.")
        try:
            summary = json.loads(found[0].read_bytes())
        except ValueError:
            summary = None
        if not isinstance(summary, dict) or summary.get("format") != FORMAT:
            raise HumbleError(f"{found[0]} is not a results file.")
        check_version(str(found[0]), summary.get("version"), VERSION)
        return cls(summary, read_tensors(found[0].with_name(ROWS), "file of rows"), folder=found[0].parent)


def write_json(path: Path, content: Any) -> None:
    """Strict JSON: an undefined number is ``null``, and an infinite one is the text ``Infinity``."""
    strict = json.loads(json.dumps(content, default=str), parse_constant=lambda text: None if text == "NaN" else text)
    with atomic(path) as scratch:
        scratch.write_text(json.dumps(strict, indent=1, ensure_ascii=False) + "\n", encoding="utf-8")
