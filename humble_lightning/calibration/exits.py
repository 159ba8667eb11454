"""Fits the rule by which rows stop early. It reads no labels but those that place the gate.

Scores are put on a normal scale by their ranks. A stage's score differs there from the last by some spread, and a row
stops once it is a margin of spreads away from the threshold. One margin serves all stages, so few rows can fit it.
"""

import math

import numpy as np
import torch
from torch import Tensor

#: The share of new rows whose decision may change. Refitting the gate afterwards changes a few more.
CHANGES = 0.003
LEAST_ROWS = math.ceil(1 / CHANGES)
MARGINS = np.geomspace(0.25, 250, 300)
#: The spread is measured on this share of the rows, those nearest to the threshold.
NEAREST = 0.5


def exit_bounds(scores: Tensor, agrees: Tensor, lowest: float, highest: float) -> tuple[list[float], list[float]]:
    """For each stage but the last, the scores at or under which a row is surely answered, and from which deferred.

    Args:
        scores: After each stage, of shape ``(rows, stages)``.
        agrees: Whether the label after each stage is the last's, of that shape.
        lowest: With ``highest``, between which the gate's threshold will lie.
        highest: See ``lowest``.
    """
    values = scores.double().numpy()
    final = np.nan_to_num(values[:, -1], nan=math.inf, posinf=math.inf)
    known = np.unique(final[np.isfinite(final)])
    never = ([-math.inf] * (scores.shape[1] - 1), [math.inf] * (scores.shape[1] - 1))
    if len(known) < 2:
        return never
    normal = torch.special.ndtri((torch.arange(len(known), dtype=torch.float64) + 0.5) / len(known)).numpy()
    placed = np.interp(values, known, normal)
    low_centre, high_centre = np.interp([lowest, highest], known, normal)
    nearest = np.argsort(np.abs(placed[:, -1] - low_centre))[: max(2, int(NEAREST * len(placed)))]
    gaps = placed[nearest, :-1] - placed[nearest, -1:]
    shifts = np.median(gaps, axis=0)  # fewer draws tend to be surer
    spreads = np.sqrt(np.mean((gaps - shifts) ** 2, axis=0)).clip(min=1e-3)
    for margin in MARGINS:
        low = np.interp(low_centre + shifts - margin * spreads, normal, known, left=-math.inf)
        high = np.interp(high_centre + shifts + margin * spreads, normal, known, right=math.inf)
        low = np.minimum(low, lowest)
        high = np.maximum(high, np.nextafter(highest, math.inf))
        answered = values[:, :-1] <= low
        stops = answered | (values[:, :-1] >= high)
        wrongly = np.where(answered, (final > lowest)[:, None] | ~agrees[:, :-1].numpy(), (final <= highest)[:, None])
        changes = (stops & wrongly)[np.arange(len(stops)), stops.argmax(1)].sum()
        if (changes + 1) / (len(values) + 1) <= CHANGES:
            return low.tolist(), high.tolist()  # NaN, where a stage has no score, stops no row
    return never
