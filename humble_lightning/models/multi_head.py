"""Several heads on shared features (Lee et al., 2015), whose draws are the heads."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from humble_lightning.core.draws import Draws, NetworkDraws
from humble_lightning.core.network import Network
from humble_lightning.errors import check_count
from humble_lightning.methods.multi_head import OneHead
from humble_lightning.models.baseline import BaselineCNN, hidden_layer


class MultiHeadCNN(BaselineCNN):
    """A classifier that predicts the mean of its heads' probabilities. Takes ``BaselineCNN``'s arguments too.

    Linear heads on the same features solve one convex problem, and so become one head. Here each head has a hidden
    layer of its own, its own dropout and its own loss.

    Args:
        heads: The number of heads.
        share_hidden: Whether the heads share the hidden layer and are linear, as in the published study.
    """

    def __init__(self, heads: int = 5, share_hidden: bool = False, **kwargs: Any) -> None:
        # Set first, since the parent's constructor makes the head.
        self.heads = check_count("heads", heads, 2)
        self.share_hidden = share_hidden
        super().__init__(**kwargs)
        self.mix = _MeanOfHeads()

    def make_head(self, features: int, hidden: int, dropout: float, classes: int) -> nn.Module:
        """Returns the layers that map ``(rows, features)`` to logits of shape ``(heads, rows, classes)``."""
        if not self.share_hidden:
            make_one = super().make_head
            return _SideBySide(make_one(features, hidden, dropout, classes) for _ in range(self.heads))
        shared = hidden_layer(features, hidden)
        last = _SideBySide(nn.Linear(hidden or features, classes) for _ in range(self.heads))
        return nn.Sequential(*shared, nn.Dropout(dropout), last)

    def forward(self, images: Tensor) -> Tensor:
        """Returns the logarithm of the heads' mean probabilities, of shape ``(rows, classes)``."""
        return self.mix(super().forward(images))

    def training_loss(self, inputs: Tensor, target: Tensor) -> Tensor:
        """Returns the mean of the heads' own losses."""
        losses = [self.loss(logits, target) for logits in super().forward(inputs)]
        return torch.stack(losses).mean()

    def own_draws(self, network: Network, generator: torch.Generator) -> Draws:
        """Returns one draw for each head of ``network``. ``generator`` is unused."""
        return NetworkDraws(network, self.heads, noise=OneHead())


class _SideBySide(nn.ModuleList):
    def forward(self, features: Tensor) -> Tensor:
        return torch.stack([head(features) for head in self])


class _MeanOfHeads(nn.Module):
    def forward(self, logits: Tensor) -> Tensor:
        return logits.log_softmax(2).logsumexp(0) - math.log(len(logits))
