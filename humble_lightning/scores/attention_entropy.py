"""Attention entropy: a transformer that finds nothing to attend to spreads its attention evenly."""

import inspect
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from humble_lightning.core.attention import attention_weights
from humble_lightning.core.predictor import Predictor, Score
from humble_lightning.core.task import Mixture
from humble_lightning.core.trees import Inputs
from humble_lightning.errors import HumbleError

_MULTI_HEAD = inspect.signature(F.multi_head_attention_forward)
_FUSED_NAMES = ("query", "key", "value", "attn_mask", "dropout_p", "is_causal")


class AttentionEntropy(Score):
    """The entropy of self-attention over ``log(tokens)``, as a mean over layers, heads and tokens. Padding is none."""

    kind = name = "attention_entropy"
    stand_in = None

    def __init__(self) -> None:
        pass

    def __call__(self, predictor: Predictor, inputs: Inputs, mixture: Mixture) -> Tensor:
        inputs = predictor.placed(inputs)
        padding = predictor.draws.network.architecture.traits.padding
        with _Entropies(padding.real(inputs) if padding else None) as layers:
            rows = predictor.draws.plain(inputs).shape[0]
        if not layers.found:
            raise HumbleError("The score attention_entropy needs self-attention, and the network runs none.")
        # Attention within windows has several entries for each row.
        return torch.stack([each.reshape(rows, -1).mean(1) for each in layers.found]).mean(0)


class _Entropies(TorchFunctionMode):
    def __init__(self, real: Tensor | None) -> None:
        super().__init__()
        self.real = real
        self.found: list[Tensor] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is F.multi_head_attention_forward:
            return self._multi_head(_MULTI_HEAD.bind(*args, **kwargs).arguments)
        result = func(*args, **kwargs)
        if func is F.scaled_dot_product_attention:
            given = dict(zip(_FUSED_NAMES, args, strict=False)) | kwargs
            settings = (given.get("attn_mask"), given.get("is_causal", False), given.get("scale"))
            self._add(attention_weights(given["query"], given["key"], *settings))
        elif getattr(func, "__name__", "") == "softmax" and result.ndim == 4:  # attention that is written out
            axis = kwargs.get("dim", args[1] if len(args) > 1 else None)
            if axis in (-1, 3):
                self._add(result)
        return result

    def _multi_head(self, given: dict[str, Any]) -> tuple[Tensor, Tensor | None]:
        of_each_head: dict[str, Any] = {"need_weights": True, "average_attn_weights": False}
        outputs, weights = F.multi_head_attention_forward(**given | of_each_head)
        assert weights is not None
        self._add(weights)
        if not given.get("need_weights", True):
            return outputs, None
        return outputs, weights.mean(-3) if given.get("average_attn_weights", True) else weights

    def _add(self, weights: Tensor) -> None:
        """Of shape ``(rows, heads, queries, keys)``."""
        if weights.ndim != 4 or weights.shape[2] != weights.shape[3]:
            return
        weights = weights.float().nan_to_num()
        real = self.real
        if real is None or real.shape != weights[:, 0, 0].shape:
            real = weights.amax((1, 2)) > 0  # no query sees a masked key
        entropies = -(weights * weights.clamp(min=1e-30).log()).sum(3).mean(1)
        tokens = real.sum(1).clamp(min=1)
        self.found.append(entropies.where(real, 0).sum(1) / tokens / tokens.clamp(min=2).log())
