"""Small operations on single tensors."""

import math

import torch
from torch import Tensor

PIECE = 2**18


def channels_last(tensor: Tensor) -> Tensor:
    """Written with ``permute``, which unlike ``memory_format`` works under vmap. Only images change."""
    if tensor.ndim != 4:
        return tensor
    return tensor.permute(0, 2, 3, 1).contiguous().permute(0, 3, 1, 2)


def at_least_float32(values: Tensor) -> Tensor:
    """Widens half precision and integers, and leaves double precision alone."""
    return values.to(torch.promote_types(values.dtype, torch.float32))


def nearly_equal(first: Tensor, second: Tensor) -> bool:
    """Whether two tensors are equal but for the rounding of another batch size, kernel or device."""
    if first.shape != second.shape:
        return False
    if min(first.element_size(), second.element_size()) < 4:
        tolerance = 5e-2
    elif first.is_cpu and second.is_cpu:
        tolerance = 1e-3
    else:
        tolerance = 1e-2
    # In pieces, since maps of pixels are large.
    pieces = [tensor.detach().cpu().flatten().split(PIECE) if tensor.numel() else () for tensor in (first, second)]
    scale = max((float(piece.double().nan_to_num(0, 0, 0).abs().max()) for piece in pieces[1]), default=0)
    slack = tolerance * scale + 1e-7
    return all(
        (one.double() - other.double()).abs().max() <= slack
        or torch.allclose(one.double(), other.double(), rtol=0, atol=slack, equal_nan=True)
        for one, other in zip(*pieces, strict=True)
    )


def nan_as_largest(scores: Tensor) -> Tensor:
    """Returns the scores with infinity for NaN, so that a row without a score is the least sure."""
    return scores.nan_to_num(nan=math.inf, posinf=math.inf, neginf=-math.inf)
