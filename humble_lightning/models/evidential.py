"""An evidential classifier (Sensoy et al., 2018): a Dirichlet over the classes from one pass."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from humble_lightning.core.draws import Draws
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
        """Returns ``log(alpha)`` of shape ``(rows, classes)``, where ``alpha = 1 + softplus(logits)``."""
        evidence = F.softplus(super().forward(images).float())
        return evidence.log1p()

    def loss(self, outputs: Tensor, target: Tensor) -> Tensor:
        """Returns the mean of the expected cross-entropy and the weighted KL term.

        The first is ``digamma(sum(alpha)) - digamma(alpha[target])``. The second is ``kl_from_uniform`` of ``alpha``
        without the target's evidence.
        """
        alpha = outputs.exp()
        target = self.labels(target, outputs)[:, None]
        cross_entropy = alpha.sum(1).digamma() - alpha.gather(1, target)[:, 0].digamma()
        misleading_alpha = alpha.scatter(1, target, 1.0)
        kl_weight = self._annealing() * self.kl_weight
        return (cross_entropy + kl_weight * kl_from_uniform(misleading_alpha)).mean()

    def own_draws(self, network: Network, generator: torch.Generator) -> Draws:
        """Returns one draw of ``network``, whose uncertainty is that of its Dirichlet. ``generator`` is unused."""
        return DirichletDraws(network)

    def _annealing(self) -> float:
        if not self.training:
            return 1.0  # so that validation losses compare across epochs
        return min(1.0, self.current_epoch / self.anneal_epochs)


def kl_from_uniform(alpha: Tensor) -> Tensor:
    """Returns ``KL(Dirichlet(alpha) || Dirichlet(1, ..., 1))`` for each row of ``alpha``, ``(rows, classes)``."""
    classes = alpha.shape[1]
    total = alpha.sum(1, keepdim=True)
    log_normaliser = total[:, 0].lgamma() - alpha.lgamma().sum(1) - math.lgamma(classes)
    expected_log_probs = alpha.digamma() - total.digamma()
    return log_normaliser + ((alpha - 1) * expected_log_probs).sum(1)
