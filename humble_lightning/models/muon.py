"""Muon for convolutions, with Adam for all other weights.

torch's own Muon takes only matrices, works in bf16, and needs a second optimiser beside it.
"""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

MOMENTUM = 0.7
#: The other weights' learning rate, as a share of the kernels'.
ADAM_SHARE = 0.4
ADAM_BETAS = (0.9, 0.99)
#: Of an odd polynomial whose repeated use takes singular values in (0, 1] close to 1.
COEFFICIENTS = (3.4445, -4.775, 2.0315)
ITERATIONS = 3


class Muon(torch.optim.Optimizer):
    """Moves each kernel along its orthogonalised momentum, so that rare directions are learnt as fast as common ones.

    Args:
        kernels: The convolutions' weights.
        others: All other weights. They do not decay.
        lr: The kernels' learning rate.
        weight_decay: A step shrinks the kernels by this times their learning rate.
    """

    def __init__(self, kernels: Iterable[Tensor], others: Iterable[Tensor], lr: float, weight_decay: float) -> None:
        groups: list[dict[str, Any]] = [
            {"params": kernels, "lr": lr, "weight_decay": weight_decay, "orthogonal": True},
            {"params": others, "lr": ADAM_SHARE * lr, "weight_decay": 0.0, "orthogonal": False},
        ]
        super().__init__(groups, {"lr": lr})

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Returns what ``closure`` does, which computes the gradients."""
        with torch.enable_grad():
            loss = None if closure is None else closure()
        for group in self.param_groups:
            direction = _orthogonal_direction if group["orthogonal"] else _adam_direction
            for weight in group["params"]:
                if weight.grad is not None:
                    weight.mul_(1 - group["lr"] * group["weight_decay"])
                    weight.sub_(direction(weight.grad, self.state[weight]), alpha=group["lr"])
        return loss


def orthogonalised(matrix: Tensor) -> Tensor:
    """Returns a matrix of the same singular vectors, with all but its least singular values near 1."""
    if matrix.shape[0] > matrix.shape[1]:
        return orthogonalised(matrix.T).T
    linear, cubic, quintic = COEFFICIENTS
    matrix = matrix / (matrix.norm() + 1e-7)
    for _ in range(ITERATIONS):
        gram = matrix @ matrix.T
        factor = torch.addmm(gram, gram, gram, beta=cubic, alpha=quintic)
        matrix = torch.addmm(matrix, factor, matrix, beta=linear)
    return matrix


def _orthogonal_direction(gradient: Tensor, state: dict[str, Any]) -> Tensor:
    if not state:
        state["momentum"] = torch.zeros_like(gradient)
    momentum = state["momentum"].mul_(MOMENTUM).add_(gradient)
    ahead = gradient.add(momentum, alpha=MOMENTUM)
    return orthogonalised(ahead.flatten(1)).reshape(gradient.shape)


def _adam_direction(gradient: Tensor, state: dict[str, Any]) -> Tensor:
    if not state:
        state.update(steps=0, mean=torch.zeros_like(gradient), square=torch.zeros_like(gradient))
    state["steps"] += 1
    first, second = ADAM_BETAS
    mean = state["mean"].lerp_(gradient, 1 - first) / (1 - first ** state["steps"])
    square = state["square"].lerp_(gradient.square(), 1 - second) / (1 - second ** state["steps"])
    return mean / (square.sqrt() + 1e-8)
