"""Bounds each layer's spectral norm by scaling its weight back after a step (Gouk et al., 2021).

The module keeps no trace of it, and an average of weights within the bound is within it too.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from humble_lightning.core.architecture import plain_name
from humble_lightning.core.features import is_linear

FIRST_ITERATIONS = 20


class SpectralBounds:
    """A kernel counts as the matrix of its rows.

    Args:
        bound: The largest norm. A layer that starts above it, as a pretrained one may, is held to where it starts.
        state: By layer, its own ``bound`` and the ``vector`` of the power iteration.
    """

    def __init__(self, bound: float, state: dict[str, dict[str, Any]]) -> None:
        self.bound = bound
        self.state = dict(state)

    @torch.no_grad()
    def enforce(self, module: nn.Module) -> None:
        """Takes one step of power iteration on each trainable layer."""
        for place, layer in module.named_modules():
            weight = layer._parameters.get("weight")
            if weight is None or not weight.requires_grad or nn.parameter.is_lazy(weight) or not is_linear(layer):
                continue
            matrix = weight.flatten(1).float()
            own = self.state.get(name := plain_name(place)) or self._first(matrix)
            vector, norm = _iterate(matrix, own["vector"].to(matrix.device))
            self.state[name] = own | {"vector": vector}
            weight.mul_((own["bound"] / norm).clamp(max=1))

    def _first(self, matrix: Tensor) -> dict[str, Any]:
        vector = torch.randn(len(matrix), generator=torch.Generator().manual_seed(0)).to(matrix)
        for _ in range(FIRST_ITERATIONS):
            vector, norm = _iterate(matrix, vector)
        return {"vector": vector, "bound": max(self.bound, float(norm))}


def _iterate(matrix: Tensor, vector: Tensor) -> tuple[Tensor, Tensor]:
    image = matrix @ F.normalize(vector @ matrix, dim=0)
    norm = image.norm()
    return torch.where(norm > 0, image / norm, vector), norm  # a layer may start at zero
