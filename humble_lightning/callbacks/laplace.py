"""A Laplace approximation of the last layer (Daxberger et al., 2021)."""

import functools

from lightning.pytorch import LightningModule

from humble_lightning.callbacks.method import Context, Method
from humble_lightning.core.draws import Draws
from humble_lightning.core.network import Network
from humble_lightning.errors import check_count, check_positive
from humble_lightning.methods.laplace import laplace_draws
from humble_lightning.methods.laplace_heads import find_head
from humble_lightning.trainer.witnessing import Probe

TUNING_ROWS = 2000


class Laplace(Method):
    """Uncertainty in the last layer of a trained module. It only observes training, and needs none.

    Args:
        samples: The number of draws.
        layer: The name of the Linear layer or convolution that gives the prediction. Found by running the module.
        prior_precision: By default, the one with the least NLL on calibration rows; in regression, with the
            greatest marginal likelihood.
        rows: How many training rows the curvature is estimated from.
    """

    def __init__(
        self, samples: int = 100, layer: str | None = None, prior_precision: float | None = None, rows: int = 10_000
    ) -> None:
        super().__init__()
        self.samples = check_count("samples", samples, 2)
        self.layer = layer
        self.prior_precision = None if prior_precision is None else check_positive("prior_precision", prior_precision)
        self.rows = check_count("rows", rows)

    def reads_training_rows(self, module: LightningModule) -> bool:
        return True

    def check_before_training(self, probe: Probe) -> None:
        weights = probe.architecture.evaluation_weights()
        network = Network(probe.architecture, {name: weight.detach() for name, weight in weights.items()})
        find_head(network, probe.task, probe.inputs, self.layer)

    def draws(self, network: Network, context: Context) -> Draws:
        return laplace_draws(
            find_head(network, context.task, context.inputs, self.layer),
            context.sources.training_batches(self.rows),
            context.sources.training_rows(),
            self.samples,
            context.generator,
            prior=self.prior_precision or functools.partial(context.tuning_batches, TUNING_ROWS),
        )
