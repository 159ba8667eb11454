"""Digests that tell whether two things are the same, in any process."""

import hashlib
import json
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

_WORDS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def digest(value: Any) -> str:
    """Sixteen hexadecimal digits for plain values and tensors, nested in any way."""

    def describe(part: Any) -> Any:
        if not isinstance(part, Tensor):
            return str(part)
        data = part.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy()
        return [str(part.dtype), list(part.shape), hashlib.sha256(data.data).hexdigest()]

    return hashlib.sha256(json.dumps(value, default=describe, sort_keys=True).encode()).hexdigest()[:16]


def row_hashes(tensors: Iterable[Tensor], rows: int) -> Tensor:
    """One integer for each row of the tensors that have ``rows`` rows, however many zeros pad it."""
    total = torch.zeros(rows, dtype=torch.int64)
    for number, tensor in enumerate(tensors):
        if tensor.shape[:1] != (rows,) or not tensor.numel():
            continue
        words = tensor.detach().reshape(rows, -1).view(_WORDS[tensor.element_size()])
        # Integer products wrap around, so the sum is exact in any order.
        columns = torch.arange(1, words.shape[1] + 1, device=words.device)
        factors = scramble(columns * 0x1E3779B97F4A7C15 + number) | 1
        total += (words * factors).sum(1).cpu()
    return total


def scramble(values: Tensor) -> Tensor:
    """Mixes the bits of 64-bit integers, so that sums of the results rarely collide."""
    values = (values ^ (values >> 29)) * 0x3F58476D1CE4E5B9
    return values ^ (values >> 32)
