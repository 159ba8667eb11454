"""A random sample of each row's positions, so that calibration keeps nothing for each pixel."""

import torch
from torch import Tensor

from humble_lightning.core.digests import scramble

BITS = 24


def sampled_positions(wanted: Tensor, size: int, seeds: Tensor) -> tuple[Tensor, Tensor]:
    """Takes all of a row's wanted positions, or one at random from each of ``size`` equal runs of them.

    Args:
        wanted: ``(rows, positions)`` booleans.
        size: The most to take of a row.
        seeds: An integer for each row, so that its sample does not depend on its batch.

    Returns:
        The positions, and whether each was taken or only fills its place, both of shape ``(rows, size)``.
    """
    running = wanted.cumsum(1)
    counts = running[:, -1:]
    runs = torch.arange(size, device=wanted.device)
    offsets = scramble(scramble(seeds.to(wanted.device))[:, None] + scramble(runs + 1)) % 2**BITS
    ranks = torch.where(counts > size, (runs * 2**BITS + offsets) * counts // (size * 2**BITS), runs)
    places = torch.searchsorted(running, ranks + 1)
    return places.clamp(max=wanted.shape[1] - 1), ranks < counts
