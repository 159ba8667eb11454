"""A sample of each row's positions, so that calibration keeps nothing for each pixel."""

import torch
from torch import Tensor

from humble_lightning.core.digests import scramble
from humble_lightning.core.labels import IGNORED
from humble_lightning.core.trees import Rows

BITS = 24


def labelled_sample(
    name: str, log_probs: Tensor, target: Tensor, wanted: Tensor, size: int, seeds: Tensor, order: Tensor | None = None
) -> Rows:
    """The ``log_probs`` and ``target`` at ``size`` positions of each row, and the ``weight`` of each, under ``name``.

    With an ``order`` of each row's positions, from the easiest, the hardest of each run is taken. The share of the
    sample that a threshold misses is then the row's own, rounded up.
    """
    if order is None:
        places, drawn = sampled_positions(wanted, size, seeds)
    else:
        places, drawn = sampled_positions(wanted.gather(1, order), size, None)
        places = order.gather(1, places)
    return {
        f"{name}_log_probs": log_probs.take_along_dim(places[:, None], dim=2),
        f"{name}_target": target.gather(1, places).where(drawn, IGNORED),
        f"{name}_weight": wanted.sum(1) / drawn.sum(1).clamp(min=1),
    }


def sampled_positions(wanted: Tensor, size: int, seeds: Tensor | None) -> tuple[Tensor, Tensor]:
    """Takes all of a row's wanted positions, or one at random from each of ``size`` equal runs of them.

    Args:
        wanted: ``(rows, positions)`` booleans.
        size: The most to take of a row.
        seeds: An integer for each row, so that its sample does not depend on its batch. Without, the last of
            each run is taken.

    Returns:
        The positions, and whether each was taken or only fills its place, both of shape ``(rows, size)``.
    """
    running = wanted.cumsum(1)
    counts = running[:, -1:]
    runs = torch.arange(size, device=wanted.device)
    offsets = torch.full_like(runs, 2**BITS - 1)
    if seeds is not None:
        offsets = scramble(scramble(seeds.to(wanted.device))[:, None] + scramble(runs + 1)) % 2**BITS
    ranks = torch.where(counts > size, (runs * 2**BITS + offsets) * counts // (size * 2**BITS), runs)
    places = torch.searchsorted(running, ranks + 1)
    return places.clamp(max=wanted.shape[1] - 1), ranks < counts
