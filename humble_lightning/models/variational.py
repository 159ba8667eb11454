"""A convolutional classifier with variational linear layers (Blundell et al., 2015)."""

from typing import Any

import torch
from torch import Tensor

from humble_lightning.core.draws import Draws
from humble_lightning.core.network import Network
from humble_lightning.errors import check_count, check_positive
from humble_lightning.methods.variational import DEFAULT_SAMPLES, INITIAL_STD, make_variational, variational_draws
from humble_lightning.models.baseline import BaselineCNN
from humble_lightning.trainer.elbo import training_rows, with_kl


class VariationalCNN(BaselineCNN):
    """A classifier with a Gaussian over each weight of its head. Takes ``BaselineCNN``'s arguments too.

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
        self.samples = check_count("samples", samples, 2)
        self.kl_weight = check_positive("kl_weight", kl_weight)
        self.rows = None if rows is None else check_count("rows", rows)
        make_variational(self, ["head"], prior_std, initial_std)

    def on_train_start(self) -> None:
        """Counts the training rows, unless ``rows`` gives them."""
        self._rows = self.rows or training_rows(self.trainer)

    def training_loss(self, inputs: Tensor, target: Tensor) -> Tensor:
        """Returns ``cross_entropy + kl_weight * KL(posterior || prior) / rows``, for one sample of the weights."""
        cross_entropy = super().training_loss(inputs, target)
        return with_kl(self, cross_entropy, self.kl_weight, self._rows)

    def own_draws(self, network: Network, generator: torch.Generator) -> Draws:
        """Returns ``samples`` draws of the weights of ``network``, by ``generator``."""
        return variational_draws(network, self.samples, generator)
