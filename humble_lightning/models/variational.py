"""A convolutional classifier with variational linear layers (Blundell et al., 2015)."""

from typing import Any

import torch
from torch import Tensor

from humble_lightning.callbacks.variational import training_rows, with_kl
from humble_lightning.core.draws import Draws
from humble_lightning.core.network import Network
from humble_lightning.errors import check_count, check_positive
from humble_lightning.methods.variational import DEFAULT_SAMPLES, INITIAL_STD, make_variational, variational_draws
from humble_lightning.models.baseline import BaselineCNN


class VariationalCNN(BaselineCNN):
    """Takes ``BaselineCNN``'s arguments too.

    Args:
        samples: The number of weight samples.
        prior_std: Of the zero-mean Gaussian prior on each weight.
        initial_std: Of each weight, when training starts. Far below the means, or nothing is learnt.
        kl_weight: The factor on the KL divergence for each training row. 1 is exact Bayes, which tends to underfit.
        rows: The number of training rows, where the loader cannot tell.
    """

    def __init__(
        self,
        samples: int = DEFAULT_SAMPLES,
        prior_std: float = 0.1,
        initial_std: float = INITIAL_STD,
        kl_weight: float = 0.1,
        rows: int | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.samples, self.kl_weight = check_count("samples", samples, 2), check_positive("kl_weight", kl_weight)
        self.rows = rows if rows is None else check_count("rows", rows)
        make_variational(self, ["head"], prior_std, initial_std)

    def on_train_start(self) -> None:
        self._rows = self.rows or training_rows(self.trainer)

    def training_loss(self, inputs: Tensor, target: Tensor) -> Tensor:
        return with_kl(self, super().training_loss(inputs, target), self.kl_weight, self._rows)

    def own_draws(self, network: Network, generator: torch.Generator) -> Draws:
        return variational_draws(network, self.samples, generator)
