"""The draws of a network with several heads: one head each."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor, nn

from humble_lightning.core.architecture import Architecture
from humble_lightning.core.draws import Noise


class OneHead(Noise):
    """Lets one head answer in place of their mean (Lee et al., 2015).

    The network's layer ``mix`` must take all the heads' outputs, of shape ``(heads, rows, classes)``.
    """

    kind = "one_head"

    def applied(self, architecture: Architecture, draw: Tensor, touched: Callable[[], None]) -> AbstractContextManager:
        """Returns a context in which ``mix`` gives the outputs of head number ``draw``."""

        def pick(layer: nn.Module, inputs: tuple[Tensor], mean: Tensor) -> Tensor:
            touched()
            (heads,) = inputs
            chosen = torch.arange(len(heads), device=draw.device) == draw
            return heads.where(chosen[:, None, None], 0).sum(0)  # indexing would fix the batch size in ONNX

        return architecture.layers()["mix"].register_forward_hook(pick)

    def arguments(self) -> dict[str, Any]:
        """Returns nothing to save: it has no settings."""
        return {}
