"""Deterministic uncertainty quantification (van Amersfoort et al., 2020): a class is a centroid, and far is unsure."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from humble_lightning.core.draws import Draws
from humble_lightning.core.network import Network
from humble_lightning.errors import check_count, check_fraction, check_positive
from humble_lightning.methods.duq import KernelDraws
from humble_lightning.models.baseline import BaselineCNN, hidden_layer


class DUQCNN(BaselineCNN):
    """Returns the logarithm of an RBF kernel around each class's centroid. Takes ``BaselineCNN``'s arguments too.

    Its probabilities are the kernel values over their sum. It adds the score ``centroid_distance``.

    Args:
        embedding: The width of each class's own space.
        length_scale: Of the kernel, for one of that space's coordinates.
        penalty: The weight of the gradient penalty, which keeps distant inputs distant. 0 saves a third of the time.
        momentum: The share of the centroids' running means that each batch keeps.
    """

    def __init__(
        self,
        embedding: int = 64,
        length_scale: float = 0.3,
        penalty: float = 0.05,
        momentum: float = 0.99,
        **kwargs: Any,
    ) -> None:
        # Set first, since the parent's constructor makes the head.
        self.embedding = check_count("embedding", embedding)
        self.length_scale = check_positive("length_scale", length_scale)
        super().__init__(**kwargs)
        self.penalty = check_positive("penalty", penalty, zero=True)
        self.momentum = check_fraction("momentum", momentum)

    def make_head(self, features: int, hidden: int, dropout: float, classes: int) -> nn.Module:
        """Returns the layers that map ``(rows, features)`` to log kernel values of shape ``(rows, classes)``."""
        spaces = [nn.Linear(hidden or features, classes * self.embedding), nn.Unflatten(1, (classes, self.embedding))]
        kernel = _Centroids(classes, self.embedding, self.length_scale)
        return nn.Sequential(*hidden_layer(features, hidden), *spaces, kernel)

    def training_loss(self, inputs: Tensor, target: Tensor) -> Tensor:
        """Returns each class's binary cross-entropy, plus ``penalty * (|gradient of the kernels' sum| - 1)²``."""
        *layers, centroids = self.head.children()
        inputs = inputs.detach().requires_grad_(self.penalty > 0)
        embeddings = nn.Sequential(*layers)(self.features(inputs)).float()
        log_kernels = centroids(embeddings).float()
        is_class = F.one_hot(self.labels(target, log_kernels), log_kernels.shape[1]).to(log_kernels)
        if self.training:
            centroids.follow(embeddings.detach(), is_class, self.momentum)  # type: ignore[operator]
        # In logarithms, which still have a gradient where a kernel value underflows.
        log_rest = (-log_kernels.clamp(max=-1e-6).expm1()).log()
        loss = -(is_class * log_kernels + (1 - is_class) * log_rest).mean()
        if not (self.penalty and log_kernels.requires_grad):
            return loss
        (gradient,) = torch.autograd.grad(log_kernels.exp().sum(), inputs, create_graph=True)
        # In units of the normalised image, as in the paper.
        lengths = (gradient * self.normalise.std.mean()).flatten(1).norm(dim=1)
        return loss + self.penalty * (lengths - 1).square().mean()

    def own_draws(self, network: Network, generator: torch.Generator) -> Draws:
        """Returns one draw of ``network``, which has the distance to the nearest centroid. ``generator`` is unused."""
        return KernelDraws(network)


class _Centroids(nn.Module):
    counts: Tensor
    sums: Tensor

    def __init__(self, classes: int, width: int, length_scale: float) -> None:
        super().__init__()
        self.length_scale = length_scale
        self.register_buffer("counts", torch.empty(classes, 1))
        self.register_buffer("sums", torch.empty(classes, width))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        self.counts.fill_(1)
        self.sums.normal_(0, self.length_scale)

    def forward(self, embeddings: Tensor) -> Tensor:
        return -(embeddings - self.sums / self.counts).square().mean(2) / (2 * self.length_scale**2)

    @torch.no_grad()
    def follow(self, embeddings: Tensor, is_class: Tensor, momentum: float) -> None:
        # A class that is absent for long keeps its centroid, where both running means would fade to 0 / 0.
        rates = (1 - momentum) * is_class.amax(0)[:, None]
        self.sums.lerp_((embeddings * is_class[:, :, None]).sum(0).to(self.sums), rates.to(self.sums))
        self.counts.lerp_(is_class.sum(0)[:, None].to(self.counts), rates.to(self.counts))
