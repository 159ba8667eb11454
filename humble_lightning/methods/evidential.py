"""The uncertainty of a network that predicts a Dirichlet over the classes."""

from torch import Tensor

from humble_lightning.core.draws import NetworkDraws


class DirichletDraws(NetworkDraws):
    """The draws of a network whose outputs are a Dirichlet's ``log(alpha)`` (Sensoy et al., 2018)."""

    kind = "dirichlet_draws"
    own_names = ("aleatoric", "vacuity")

    def own(self, outputs: Tensor) -> dict[str, Tensor]:
        """Reads the uncertainty from outputs of shape ``(draws, rows, classes)``.

        Returns:
            Two tensors of shape ``(draws, rows)``, where ``S = sum(alpha)``. ``aleatoric`` is the expected entropy,
            ``digamma(S + 1) - sum(alpha * digamma(alpha + 1)) / S``, and ``vacuity`` is ``classes / S``.
        """
        alpha = outputs.exp()
        classes = alpha.shape[2]
        total = alpha.sum(2)
        expected_entropy = _digamma(total + 1) - (alpha * _digamma(alpha + 1)).sum(2) / total
        return {"aleatoric": expected_entropy, "vacuity": classes / total}


def _digamma(x: Tensor) -> Tensor:
    """ONNX has none. From 2 upwards, this is exact in single precision."""
    y = x + 2
    asymptotic = y.log() - 1 / (2 * y) - 1 / (12 * y**2) + 1 / (120 * y**4) - 1 / (252 * y**6)
    return asymptotic - 1 / x - 1 / (x + 1)  # two steps back, by digamma(x + 1) = digamma(x) + 1 / x
