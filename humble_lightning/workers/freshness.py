"""Tells weights that are still as their constructor drew them from weights that were trained."""

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

# How far a random matrix's largest singular value may lie above its limit, sqrt(rows) + sqrt(columns).
SPECTRAL_SLACK = 1.1
# Of a larger matrix, a corner with this side is looked at.
LARGEST_SIDE = 512
# A Gaussian's kurtosis is 3, and a uniform's less. An identity or sparse scheme has far more.
HIGHEST_KURTOSIS = 5.0


def fresh_layers(layers: dict[str, nn.Module]) -> list[str]:
    """The names of the trainable layers whose weights show no trace of training.

    A layer shows that it is fresh by a bias that is one constant, or by staying within the bounds of torch's default
    scheme, which training soon crosses. One that can show neither is fresh if no layer of the module looks trained.
    In any case its matrices must look like noise.
    """
    verdicts = {name: _verdict(layer) for name, layer in layers.items() if _trainable(layer)}
    nothing_trained = False not in verdicts.values()
    return [name for name, verdict in verdicts.items() if verdict or (verdict is None and nothing_trained)]


@torch.no_grad()
def shuffle(layer: nn.Module) -> None:
    """Permutes each trainable weight: another draw from the constructor's own scheme. Zeros keep their places."""
    for weight in _trainable(layer):
        drawn = weight != 0
        values = weight[drawn]
        weight[drawn] = values[torch.randperm(len(values))]


def _trainable(layer: nn.Module) -> list[Tensor]:
    return [weight for weight in layer.parameters(recurse=False) if weight.requires_grad and not is_lazy(weight)]


@torch.no_grad()
def _verdict(layer: nn.Module) -> bool | None:
    weights = [weight.float() for weight in _trainable(layer)]
    matrices = [weight.flatten(1) for weight in weights if weight.ndim > 1 and not _is_constant(weight)]
    vectors = [weight for weight in weights if weight.ndim <= 1]
    if not all(map(_looks_like_noise, matrices)):
        return False
    if not matrices:
        return all(map(_is_constant, vectors))
    bound = getattr(layer, "hidden_size", matrices[0].shape[1]) ** -0.5
    if all(weight.abs().amax() <= bound * 1.004 for weight in weights):  # the slack is for half precision
        return True
    if any(vector.numel() > 1 for vector in vectors):
        return all(map(_is_constant, vectors))
    return None


def _is_constant(weight: Tensor) -> bool:
    return bool((weight == weight.flatten()[:1]).all())


def _looks_like_noise(matrix: Tensor) -> bool:
    corner = matrix[:LARGEST_SIDE, :LARGEST_SIDE].cpu()
    scaled = corner / corner.square().mean().sqrt()
    limit = sum(side**0.5 for side in scaled.shape)
    flat = scaled.pow(4).mean() <= HIGHEST_KURTOSIS
    return bool(flat and torch.linalg.matrix_norm(scaled, 2) <= SPECTRAL_SLACK * limit)
