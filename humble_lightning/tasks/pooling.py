"""Pools draws at many positions from sums, so that no more than a few draws' outputs need exist at once."""

import math

import torch
from torch import Tensor

from humble_lightning.core.task import Mixture
from humble_lightning.core.trees import Rows
from humble_lightning.tasks.probabilities import entropy, log_probs_of

#: A CPU takes this many outputs at a time, so that its several passes over them stay in the cache.
SLAB = 2**17


def terms(values: Tensor, kind: str, count: int, score: str | None) -> Rows:
    """Sums over some of the draws.

    Args:
        values: Their outputs, of shape ``(draws, rows, classes or 1, *positions)``.
        kind: ``logits`` or ``probs``.
        count: The number of all draws.
        score: What the gate ranks by.
    """
    if torch.compiler.is_exporting() or values.requires_grad or not values.is_cpu or values.numel() <= SLAB:
        return _terms(values, kind, count, score)
    flat = values.flatten(3)
    width = max(64, SLAB // flat[..., 0].numel())
    sums: Rows = {}
    for start in range(0, flat.shape[3], width):
        slab = flat[..., start : start + width].contiguous()
        for name, part in _terms(slab, kind, count, score).items():
            if name not in sums:
                sums[name] = part.new_empty(*part.shape[:-1], flat.shape[3])
            sums[name][..., start : start + width] = part
    return {name: total.unflatten(-1, values.shape[3:]) for name, total in sums.items()}


def pooled(sums: Rows, count: int, score: str | None, real: Tensor | None) -> Mixture:
    """The mixture, from the ``terms`` of all ``count`` draws. A row's score is the mean over its ``real`` positions."""
    aleatoric = sums["aleatoric"] / count
    if count == 1:
        log_probs = sums["log_probs"]
        total = aleatoric
        epistemic = torch.full_like(aleatoric, math.nan)
    else:
        log_probs = (sums["probs"] / count).clamp(min=torch.finfo(torch.float32).tiny).log()
        total = entropy(log_probs)
        epistemic = (total - aleatoric).clamp(min=0)
    top, label = log_probs.max(1)
    if score == "variance":
        scores = ((sums["squares"] - sums["probs"].square() / count) / (count - 1)).amax(1).clamp(min=0)
    else:
        scores = {"entropy": total, "mutual_information": epistemic}.get(score or "", 1 - top.exp())
    invalid = aleatoric.isnan()
    mixture = {
        "log_probs": log_probs,
        "label": label.masked_fill(invalid, -1),
        "aleatoric": aleatoric,
        "epistemic": epistemic,
        "score": row_means(scores.masked_fill(invalid, math.nan), real),
    }
    return mixture if real is None else mixture | {"real": real}


def row_means(values: Tensor, counted: Tensor | None) -> Tensor:
    """Each row's mean over the positions that count, which is 0 if none does."""
    values = values.flatten(1) if values.is_floating_point() else values.flatten(1).float()
    if counted is None:
        return values.mean(1)
    return values.where(counted.flatten(1), 0).sum(1) / counted.flatten(1).sum(1).clamp(min=1)


def _terms(values: Tensor, kind: str, count: int, score: str | None) -> Rows:
    logs = log_probs_of(values, kind, axis=2)
    probs = logs.exp()
    sums = {"aleatoric": -(probs * logs).sum((0, 2))}
    if count == 1:  # its own logarithms stay exact where the probabilities underflow
        return sums | {"log_probs": logs[0]}
    sums["probs"] = probs[0] if probs.shape[0] == 1 else probs.sum(0)
    if score == "variance":
        sums["squares"] = probs.square().sum(0)
    return sums
