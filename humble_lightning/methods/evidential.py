"""The uncertainty of a network that predicts a Dirichlet over the classes."""

from torch import Tensor

from humble_lightning.core.draws import NetworkDraws


class DirichletDraws(NetworkDraws):
    kind = "dirichlet_draws"
    own_names = ("aleatoric", "vacuity")

    def own(self, outputs: Tensor) -> dict[str, Tensor]:
        alpha = outputs.exp()
        total = alpha.sum(2)
        expected_entropy = _digamma(total + 1) - (alpha * _digamma(alpha + 1)).sum(2) / total
        return {"aleatoric": expected_entropy, "vacuity": alpha.shape[2] / total}


def _digamma(x: Tensor) -> Tensor:
    """ONNX has none. From 2 upwards, this series is exact in single precision."""
    y = x + 2
    return y.log() - 1 / (2 * y) - 1 / (12 * y**2) + 1 / (120 * y**4) - 1 / (252 * y**6) - 1 / x - 1 / (x + 1)
