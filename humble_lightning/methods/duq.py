"""The uncertainty of a network that predicts a kernel value for each class."""

from torch import Tensor

from humble_lightning.core.draws import NetworkDraws


class KernelDraws(NetworkDraws):
    """The draws of a network whose outputs are the logarithms of kernel values (van Amersfoort et al., 2020)."""

    kind = "kernel_draws"
    own_names = ("centroid_distance",)

    def own(self, outputs: Tensor) -> dict[str, Tensor]:
        """Minus the logarithm of the largest kernel value, so that larger means less familiar: ``(draws, rows)``."""
        return {"centroid_distance": -outputs.amax(2)}
