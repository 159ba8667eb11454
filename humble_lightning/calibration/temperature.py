"""Temperature scaling (Guo et al., 2017) of log-probabilities, so that it serves mixtures too."""

import math

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

MIN_ROWS = 20
LIMITS = (0.01, 100.0)
#: Of a Gaussian prior on each offset, which keeps that of a class without rows finite.
OFFSET_STD = 3.0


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


def fit_offsets(log_probs: Tensor, target: Tensor) -> tuple[float, Tensor]:
    """Finds the ``T`` and ``b`` that minimise the NLL of ``softmax(log_probs / T + b)`` (Alexandari et al., 2020).

    The mean probability of each class is then its share of the rows, whatever its share was in training.

    Args:
        log_probs: ``(rows, classes)``.
        target: ``(rows,)`` class indices.
    """
    from scipy.optimize import minimize

    log_probs = log_probs.double().clamp(min=-1e4)
    counts = target.bincount(minlength=log_probs.shape[1])
    of_target = log_probs.gather(1, target[:, None]).sum()
    # Where every row is right, the best temperature would be 0.
    is_bounded = len(target) >= MIN_ROWS and bool((log_probs.argmax(1) != target).any())
    limits = (1 / LIMITS[1], 1 / LIMITS[0]) if is_bounded else (1.0, 1.0)

    def nll_and_gradient(parameters: np.ndarray) -> tuple[float, np.ndarray]:
        scale = float(parameters[0])
        offsets = torch.from_numpy(parameters[1:])
        logits = scale * log_probs + offsets
        probs = logits.softmax(1)
        prior = offsets / OFFSET_STD**2
        nll = logits.logsumexp(1).sum() - scale * of_target - offsets @ (counts - prior / 2)
        gradient = torch.cat([((probs * log_probs).sum() - of_target)[None], probs.sum(0) - counts + prior])
        return float(nll), gradient.numpy()

    start = np.concatenate([[1.0], np.zeros(len(counts))])
    best = minimize(
        nll_and_gradient, start, jac=True, method="L-BFGS-B", bounds=[limits, *[(None, None)] * len(counts)]
    )
    return 1 / float(best.x[0]), torch.from_numpy(best.x[1:]).float()
