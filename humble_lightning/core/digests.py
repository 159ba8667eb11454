"""Digests that tell whether two things are the same, in any process."""

import hashlib
import json
from typing import Any

import torch
from torch import Tensor

from humble_lightning.core.inputs import Inputs, named_tensors, row_count

_WORDS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def digest(value: Any) -> str:
    """Of plain values and tensors, nested in any way."""

    def describe(part: Any) -> Any:
        if not isinstance(part, Tensor):
            return str(part)
        data = part.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy()
        return [str(part.dtype), list(part.shape), hashlib.sha256(data.data).hexdigest()]

    return hashlib.sha256(json.dumps(value, default=describe, sort_keys=True).encode()).hexdigest()[:16]


def row_fingerprints(inputs: Inputs) -> Tensor:
    """One integer for each row, whatever its batch and however many zeros pad it."""
    rows = row_count(inputs)
    total = torch.zeros(rows, dtype=torch.int64)
    for number, tensor in enumerate(named_tensors(inputs).values()):
        if tensor.shape[:1] == (rows,) and tensor.numel():
            words = tensor.detach().reshape(rows, -1).view(_WORDS[tensor.element_size()])
            # Integer products wrap around, so the sum is exact in any order.
            factors = torch.arange(1, words.shape[1] + 1, device=words.device) * 0x1E3779B97F4A7C15 + number
            factors = (factors ^ (factors >> 29)) * 0x3F58476D1CE4E5B9
            total += (words * ((factors ^ (factors >> 32)) | 1)).sum(1).cpu()
    return total
