"""What other deferral rates would give on the clean rows, overall and for each class and slice."""

import math
from typing import Any

import torch
from torch import Tensor

from humble_lightning.calibration.gate import deferral_threshold
from humble_lightning.core.tags import hashes
from humble_lightning.evaluation.results import Results
from humble_lightning.metrics.shares import share_estimate
from humble_lightning.report import wording
from humble_lightning.tasks import task_classes

RATES = (0, 0.01, 0.02, *(step / 20 for step in range(1, 19)))
#: Of each kind, the largest so many are shown.
MOST_PARTS = 20


def tradeoff(results: Results) -> dict[str, Any]:
    """The ``names`` of the parts; the texts of all ``steps``; and the step to ``start`` at, near the fitted gate."""
    rows = results.rows["clean"]
    scores = rows["score"]
    if "unfamiliar" in rows:
        scores = scores.masked_fill(rows["unfamiliar"], math.nan)
    scores, order = scores.sort()
    parts = {"All cases": torch.ones(len(scores), dtype=torch.bool)} | _parts(results)
    members = [order[is_member[order]] for is_member in parts.values()]
    columns = [
        (scores[is_member[order]], rows["wrong"][own]) for is_member, own in zip(parts.values(), members, strict=True)
    ]
    groups = [rows["group"][own] if "group" in rows else None for own in members]
    steps = []
    for rate in RATES:
        threshold = deferral_threshold(scores, rate)
        steps.append(
            {
                "rate": f"{rate:.0%}",
                "setting": f"deferral={rate:g}",
                "threshold": "none" if threshold == math.inf else f"{threshold:.4g}",
                "cells": [_cells(*column, own, threshold) for column, own in zip(columns, groups, strict=True)],
            }
        )
    fitted = results["clean/deferral"]
    return {"names": list(parts), "steps": steps, "start": min(range(len(RATES)), key=lambda i: abs(RATES[i] - fitted))}


def _cells(scores: Tensor, wrong: Tensor, groups: Tensor | None, threshold: float) -> list[str]:
    """The share deferred, the risk and its interval, of rows in the order of their scores."""
    answered = int((scores <= threshold).sum())
    risk = share_estimate(wrong[:answered], None if groups is None else groups[:answered])
    return [
        wording.number("deferral", 1 - answered / len(scores)),
        wording.number("risk", risk.value),
        wording.interval("risk", risk),
    ]


def _parts(results: Results) -> dict[str, Tensor]:
    rows = results.rows["clean"]
    clean = results.conditions["clean"]
    found: dict[str, Tensor] = {}
    task: Any = task_classes().get(results.summary["task"])
    if clean.get("classes") and task and (parts := task().parts(rows)) is not None:
        numbered = zip(clean["classes"], parts[0].unique().tolist(), strict=True)
        kind = wording.readable(results.summary["part_name"])
        found |= {f"{kind} {part['name']}": parts[0] == number for part, number in _largest(list(numbered))}
    for part, _ in _largest([(part, 0) for part in clean.get("slices", [])]):
        found[f"Slice {part['name']}"] = rows["slice"] == hashes([part["name"]])
    return found


def _largest(parts: list[tuple[dict[str, Any], int]]) -> list[tuple[dict[str, Any], int]]:
    """In their own order."""
    places = sorted(range(len(parts)), key=lambda place: -parts[place][0]["rows"])[:MOST_PARTS]
    return [parts[place] for place in sorted(places)]
