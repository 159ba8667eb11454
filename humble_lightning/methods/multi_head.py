"""The draws of a network with several heads: one head each."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor, nn

from humble_lightning.core.draws import Noise
from humble_lightning.core.network import Architecture


class OneHead(Noise):
    """Lets one head answer in place of their mean."""

    kind = "one_head"

    def applied(self, architecture: Architecture, draw: Tensor, touched: Callable[[], None]) -> AbstractContextManager:
        def pick(layer: nn.Module, inputs: tuple[Tensor], mean: Tensor) -> Tensor:
            touched()
            chosen = torch.arange(len(inputs[0]), device=draw.device) == draw
            return inputs[0].where(chosen[:, None, None], 0).sum(0)  # indexing would fix the batch size in ONNX

        return architecture.layers()["mix"].register_forward_hook(pick)

    def arguments(self) -> dict[str, Any]:
        return {}
