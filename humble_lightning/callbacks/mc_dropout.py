"""MC dropout (Gal and Ghahramani, 2016)."""

from typing import Any

from lightning.pytorch import LightningModule, Trainer

from humble_lightning.callbacks.method import Context, Method
from humble_lightning.core.draws import Draws
from humble_lightning.core.network import Network
from humble_lightning.core.randomness import own_randomness
from humble_lightning.errors import check_count
from humble_lightning.methods.mc_dropout import dropout_draws, dropout_row_axes
from humble_lightning.trainer.witnessing import probe_in_fit


class MCDropout(Method):
    """Keeps the network's own dropout on, with fixed masks. It only observes training, and needs none.

    Args:
        samples: The number of masks.
    """

    def __init__(self, samples: int = 50) -> None:
        super().__init__()
        self.samples = check_count("samples", samples, 2)
        self._checked = False

    def draws(self, network: Network, context: Context) -> Draws:
        return dropout_draws(network, context.inputs, self.samples, context.generator)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        super().on_train_start(trainer, pl_module)
        self._checked = False

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        """A network without dropout is refused before its first step, not after its last."""
        if not self._checked and (probe := probe_in_fit(trainer, batch)) is not None:
            with own_randomness(pl_module.device):
                dropout_row_axes(probe.architecture, probe.inputs)
        self._checked = True
