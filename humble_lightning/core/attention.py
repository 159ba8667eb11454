"""The weights that torch's fused attention does not return."""

import math

import torch
from torch import Tensor


def attention_weights(query: Tensor, key: Tensor, mask: Tensor | None, is_causal: bool, scale: float | None) -> Tensor:
    """``(..., queries, keys)``, from the arguments of ``scaled_dot_product_attention``."""
    scores = (query * (query.shape[-1] ** -0.5 if scale is None else scale)) @ for_each_head(key, query).mT
    if is_causal:
        mask = torch.ones(scores.shape[-2:], dtype=torch.bool, device=scores.device).tril()
    if mask is not None:
        if mask.dtype == torch.bool:
            mask = torch.where(mask, 0.0, -math.inf).to(scores.dtype)
        # A padded query may see no key at all, which must not give NaN.
        scores = scores + mask.clamp(min=torch.finfo(scores.dtype).min / 2)
    return scores.softmax(-1)


def for_each_head(values: Tensor, query: Tensor) -> Tensor:
    """Keys or values that several of the query's heads share, repeated."""
    if values.ndim < 4 or values.shape[-3] in (1, query.shape[-3]):
        return values
    return values.repeat_interleave(query.shape[-3] // values.shape[-3], -3)
