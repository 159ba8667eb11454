"""MC dropout (Gal and Ghahramani, 2016)."""

from typing import Any

from lightning.pytorch import LightningModule, Trainer

from humble_lightning.callbacks.method import Context, Method
from humble_lightning.core.draws import Draws
from humble_lightning.core.network import Architecture, Network
from humble_lightning.core.randomness import own_randomness
from humble_lightning.errors import check_count
from humble_lightning.methods.mc_dropout import dropout_draws, dropout_row_axes
from humble_lightning.trainer.callback import adapter_of, task_of
from humble_lightning.trainer.spy import layers_run


class MCDropout(Method):
    """Keeps the network's own dropout on, with fixed masks. It only observes training, and needs none.

    Args:
        samples: The number of masks.
    """

    def __init__(self, samples: int = 50) -> None:
        super().__init__()
        self.samples, self._checked = check_count("samples", samples, 2), False

    def draws(self, network: Network, context: Context) -> Draws:
        return dropout_draws(network, context.inputs, self.samples, context.generator)

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        """A network without dropout is refused before its first step, not after its last."""
        if not self._checked:
            architecture = Architecture(pl_module, adapter_of(trainer), task_of(trainer).paired)
            inputs = architecture.adapter.split(batch, pl_module)[0]
            with own_randomness(pl_module.device):
                layers_run(architecture, inputs)
                dropout_row_axes(architecture, inputs)
            self._checked = True
