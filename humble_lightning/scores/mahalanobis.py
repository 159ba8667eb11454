"""Novelty as the relative Mahalanobis distance (Ren et al., 2021).

With one Gaussian for each class, of a shared covariance, and one for all rows, it is the squared distance to the
nearest class less that to the whole. The two differ only along the directions between the classes' means, so only
those are kept.
"""

from typing import Self

import torch
from torch import Tensor

from humble_lightning.core.features import Reading
from humble_lightning.core.novelty import NoveltyScore

#: Added to each variance, as a share of their mean, so that neither the features' scale nor dead ones matter.
RIDGE = 1e-3


class Mahalanobis(NoveltyScore):
    """Without classes, it is the plain squared distance.

    Args:
        centre: The mean of all features.
        projection: ``(width, directions)``, to where the shared covariance is the identity.
        means: Those of the classes there, ``(classes, directions)``.
        precisions: Those of all rows there, ``(directions,)``.
    """

    kind = "mahalanobis"
    centre: Tensor
    projection: Tensor
    means: Tensor
    precisions: Tensor

    def __init__(self, centre: Tensor, projection: Tensor, means: Tensor, precisions: Tensor) -> None:
        super().__init__()
        self.register_buffer("centre", centre)
        self.register_buffer("projection", projection)
        self.register_buffer("means", means)
        self.register_buffer("precisions", precisions)

    @classmethod
    def fit(cls, familiar: Reading, classes: Tensor) -> Self:
        centre = familiar.features.mean(0)
        features = familiar.features - centre
        rows, width = features.shape
        _, classes, counts = classes.unique(return_inverse=True, return_counts=True)
        means = features.new_zeros(len(counts), width).index_add(0, classes, features) / counts[:, None]
        residuals = features - means[classes]
        covariance = (residuals.T @ residuals).double() / rows
        # Rows fewer than the width leave directions unseen, whose variance is unknown and not 0.
        ridge = max(RIDGE, (width / rows) ** 2) * float(features.square().mean().clamp(min=1e-30))
        covariance.diagonal().add_(ridge)
        factor = torch.linalg.cholesky(covariance)
        directions = torch.eye(width, dtype=torch.float64)
        precisions = torch.zeros(width)
        if len(counts) > 1:
            between = (means * (counts / rows).sqrt()[:, None]).double()
            whitened = torch.linalg.solve_triangular(factor, between.T, upper=False)
            directions, spreads, _ = torch.linalg.svd(whitened, full_matrices=False)
            precisions = 1 / (1 + spreads.square())
        projection = torch.linalg.solve_triangular(factor.T, directions, upper=True).to(features)
        return cls(centre, projection, means @ projection, precisions.to(features))

    def forward(self, reading: Reading) -> Tensor:
        points = (reading.features.to(self.centre) - self.centre) @ self.projection
        nearest = (self.means.square().sum(1) - 2 * points @ self.means.T).amin(1)
        return (points.square() * (1 - self.precisions)).sum(1) + nearest
