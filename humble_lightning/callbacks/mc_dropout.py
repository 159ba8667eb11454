"""MC dropout (Gal and Ghahramani, 2016)."""

from humble_lightning.callbacks.method import Context, Method
from humble_lightning.core.draws import Draws
from humble_lightning.core.network import Network
from humble_lightning.errors import check_count
from humble_lightning.methods.mc_dropout import dropout_draws, find_dropout
from humble_lightning.trainer.witnessing import Probe


class MCDropout(Method):
    """Keeps the network's own dropout on, with fixed masks. It only observes training, and needs none.

    Args:
        samples: The number of masks.
    """

    def __init__(self, samples: int = 50) -> None:
        super().__init__()
        self.samples = check_count("samples", samples, 2)

    def draws(self, network: Network, context: Context) -> Draws:
        return dropout_draws(network, context.inputs, self.samples, context.generator, context.notes)

    def check_before_training(self, probe: Probe) -> None:
        find_dropout(probe.architecture, probe.inputs)
