"""Probabilities of classes, from a network's outputs."""

import torch
from torch import Tensor

from humble_lightning.core.labels import check_probabilities
from humble_lightning.core.tensors import at_least_float32
from humble_lightning.errors import HumbleError

# Stands for a logit of minus infinity, whose product with a probability of 0 would be NaN.
LOWEST_LOGIT = -1e30


def draw_log_probs(outputs: Tensor, kind: str = "logits") -> Tensor:
    """Each draw's log-probabilities, ``(draws, rows, classes)``. A single output is the second class's."""
    if outputs.ndim not in (2, 3):
        raise HumbleError(
            f"The module's output has shape {tuple(outputs.shape[1:])}, and (rows, classes) is needed: one label "
            "for each input. Choose the right part with `adapter=Adapter(output=...)`."
        )
    values = outputs if outputs.ndim == 3 else outputs.unsqueeze(2)
    return log_probs_of(values, kind, axis=2)


def log_probs_of(values: Tensor, kind: str, axis: int = 1) -> Tensor:
    """From ``logits`` or ``probs`` with the classes along ``axis``. A single value there is the second class's."""
    values = at_least_float32(values)
    if values.shape[axis] == 1:
        first_class = 1 - values if kind == "probs" else torch.zeros_like(values)
        values = torch.cat([first_class, values], dim=axis)
    if kind == "probs":
        if not torch.compiler.is_exporting():
            check_probabilities(values.movedim(axis, -1), 'output="probs" is declared, but')
        values = values.clamp(min=torch.finfo(torch.float32).tiny).log()
    return values.clamp(min=LOWEST_LOGIT).log_softmax(axis)


def entropy(log_probs: Tensor) -> Tensor:
    """In nats, over the second axis."""
    return -(log_probs.exp() * log_probs).sum(1)


def is_class(like: Tensor, label: Tensor) -> Tensor:
    """Booleans shaped ``like`` a tensor of ``(rows, classes, ...)``, true at each ``label``."""
    classes = torch.arange(like.shape[1], device=like.device)
    return classes.reshape(-1, *[1] * (like.ndim - 2)) == label[:, None]


def of_class(values: Tensor, classes: Tensor) -> Tensor:
    """From ``(rows, classes, ...)``, each position's value for its own class. Where it has none, that of the first."""
    return values.gather(1, classes.clamp(min=0)[:, None])[:, 0]
