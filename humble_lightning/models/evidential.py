"""An evidential classifier (Sensoy et al., 2018): a Dirichlet over the classes from one pass."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from humble_lightning.core.draws import Draws
from humble_lightning.core.labels import class_indices
from humble_lightning.core.network import Network
from humble_lightning.errors import check_count, check_positive
from humble_lightning.methods.evidential import DirichletDraws
from humble_lightning.models.baseline import BaselineCNN


class EvidentialCNN(BaselineCNN):
    """Returns ``log(alpha)``, whose softmax is the Dirichlet's mean. Takes ``BaselineCNN``'s arguments too.

    It adds the score ``vacuity``: the number of classes over the total evidence.

    Args:
        kl_weight: The final factor on the KL term, which removes evidence for wrong classes. 0 leaves it out.
        anneal_epochs: The epochs over which that factor rises from 0.
    """

    def __init__(self, kl_weight: float = 0.1, anneal_epochs: int = 10, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.kl_weight = check_positive("kl_weight", kl_weight, zero=True)
        self.anneal_epochs = check_count("anneal_epochs", anneal_epochs)

    def forward(self, images: Tensor) -> Tensor:
        return F.softplus(super().forward(images).float()).log1p()

    def loss(self, outputs: Tensor, target: Tensor) -> Tensor:
        """The expected cross-entropy. Validation uses the final factor throughout, so that epochs compare."""
        alpha, target = outputs.exp(), class_indices(target, outputs)[:, None]
        expected = alpha.sum(1).digamma() - alpha.gather(1, target)[:, 0].digamma()
        annealing = min(1.0, self.current_epoch / self.anneal_epochs) if self.training else 1.0
        return (expected + annealing * self.kl_weight * kl_from_uniform(alpha.scatter(1, target, 1.0))).mean()

    def own_draws(self, network: Network, generator: torch.Generator) -> Draws:
        return DirichletDraws(network)


def kl_from_uniform(alpha: Tensor) -> Tensor:
    total = alpha.sum(1, keepdim=True)
    normaliser = total[:, 0].lgamma() - alpha.lgamma().sum(1) - math.lgamma(alpha.shape[1])
    return normaliser + ((alpha - 1) * (alpha.digamma() - total.digamma())).sum(1)
