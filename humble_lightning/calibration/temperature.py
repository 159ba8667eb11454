"""Temperature scaling (Guo et al., 2017) of log-probabilities, so that it serves mixtures too."""

import math

import torch.nn.functional as F
from torch import Tensor

MIN_ROWS = 20
LIMITS = (0.01, 100.0)


def fit_temperature(log_probs: Tensor, target: Tensor, weights: Tensor | None = None) -> tuple[float, str | None]:
    """Finds the ``T`` that minimises the NLL of ``softmax(log_probs / T)``.

    Args:
        log_probs: ``(rows, classes)``.
        target: ``(rows,)`` class indices.
        weights: How much each row counts. All alike by default.

    Returns:
        The temperature and ``None``; or 1 and the reason why these rows cannot tell.
    """
    from scipy.optimize import minimize_scalar

    if len(target) < MIN_ROWS:
        return 1.0, f"it needs at least {MIN_ROWS} calibration rows, and has {len(target)}"
    right = log_probs.argmax(1) == target
    if right.all() or not right.any():
        return 1.0, f"every calibration row is {'right' if right.all() else 'wrong'}, so the best value is unbounded"
    log_probs = log_probs.double()

    def nll(log_temperature: float) -> float:
        losses = F.cross_entropy(log_probs / math.exp(log_temperature), target, reduction="none")
        return float(losses.mean() if weights is None else (losses * weights).sum() / weights.sum())

    best = minimize_scalar(nll, bounds=tuple(map(math.log, LIMITS)), method="bounded")
    temperature = math.exp(best.x) if best.fun < nll(0.0) else 1.0
    return temperature, None
