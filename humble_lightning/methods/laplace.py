"""A Kronecker-factored Laplace approximation of the last layer (Ritter et al., 2018; Daxberger et al., 2021).

The weights' precision is ``G ⊗ A + prior`` and the bias's ``G + prior``, where ``A`` is the mean outer product of the
layer's inputs and ``G`` the loss's curvature in its outputs, summed over the training rows. In ``G``'s eigenbasis the
outputs are then independent Gaussians, so a draw is one fixed noise vector there, and never a weight matrix. A
convolution has few weights and many outputs, so there a draw is a sample of its weights.
"""

from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from humble_lightning.core.architecture import Architecture
from humble_lightning.core.batch import Batch
from humble_lightning.core.draws import NetworkDraws, Noise, fastest_layout
from humble_lightning.core.gradients import differentiating
from humble_lightning.core.network import Network
from humble_lightning.core.randomness import in_opposite_pairs
from humble_lightning.core.task import Task
from humble_lightning.core.trees import Inputs, tensors_in

# The last leaves the plain network, so the chosen prior never does worse on the tuning rows.
PRIORS = (*(10 ** (exponent / 2) for exponent in range(-4, 11)), 1e10)


def laplace_draws(
    head: Head,
    training: Iterable[Batch],
    training_rows: int,
    samples: int,
    generator: torch.Generator,
    prior: float | Callable[[], Iterable[Batch]],
) -> NetworkDraws:
    """Draws from the posterior of the last layer.

    Args:
        head: The layer, from ``find_head``.
        training: A sample of the training rows, from which the curvature is estimated.
        training_rows: How many there are in all.
        samples: The number of draws.
        generator: Their source.
        prior: The prior's precision, or what gives the held-out rows to choose it on.

    Returns:
        Draws that differ in that layer alone.
    """
    moments, curvature = head.factors(training)
    moments, input_basis = torch.linalg.eigh(moments)
    output_basis = None
    if curvature.ndim == 2:
        curvature, output_basis = torch.linalg.eigh(curvature)
    normals = in_opposite_pairs(samples, (len(curvature),), generator)
    noise = LastLayerNoise(
        head.name,
        prior=1.0,
        bias=head.layer.bias is not None,
        normals=normals * head.varied(curvature),
        curvature=curvature.clamp(min=0) * training_rows,
        moments=moments.clamp(min=0),
        input_basis=input_basis,
        output_basis=output_basis,
    )
    noise = noise.to(dtype=torch.float32).to(head.network.reference.device)
    noise.set_prior(head.best_prior(noise, prior) if callable(prior) else prior)
    if head.layer.weight.ndim > 2:
        return NetworkDraws(head.network, samples, _sampled_weights(head, noise, generator))
    return NetworkDraws(head.network, samples, noise=noise)


def _sampled_weights(head: Head, noise: LastLayerNoise, generator: torch.Generator) -> dict[str, Tensor]:
    samples, outputs = noise.normals.shape
    normals = in_opposite_pairs(samples, (outputs, len(noise.moments)), generator).to(noise.normals)
    offsets = {
        "weight": (normals * noise.weight_variances.T.sqrt()) @ noise.input_basis.T,
        "bias": (noise.normals / (noise.curvature + noise.prior).sqrt())[:, :, None],
    }
    sampled = {}
    for part, _ in head.layer.named_parameters():
        trained = head.network.weights[f"{head.name}.{part}"]
        offset = offsets[part] if noise.output_basis is None else noise.output_basis @ offsets[part]
        sampled[f"{head.name}.{part}"] = trained + offset.reshape(samples, *trained.shape).to(trained)
    return sampled


class LastLayerNoise(Noise):
    """Adds a draw's offset to the outputs of one Linear layer.

    Args:
        layer: Its name.
        prior: The precision of the prior on each weight.
        bias: Whether it has one.
        normals: ``(draws, outputs)`` standard normal numbers.
        curvature: The eigenvalues of ``G``.
        moments: The eigenvalues of ``A``.
        input_basis: The eigenvectors of ``A``.
        output_basis: The eigenvectors of ``G``, or ``None`` where it is taken as diagonal.
    """

    kind = "last_layer_noise"
    normals: Tensor
    curvature: Tensor
    moments: Tensor
    input_basis: Tensor
    output_basis: Tensor | None
    weight_variances: Tensor

    def __init__(
        self,
        layer: str,
        prior: float,
        bias: bool,
        normals: Tensor,
        curvature: Tensor,
        moments: Tensor,
        input_basis: Tensor,
        output_basis: Tensor | None,
    ) -> None:
        super().__init__()
        self.layer = layer
        self.bias = bias
        self.register_buffer("normals", normals)
        self.register_buffer("curvature", curvature)
        self.register_buffer("moments", moments)
        self.register_buffer("input_basis", input_basis)
        self.register_buffer("output_basis", output_basis)
        self.set_prior(prior)

    def set_prior(self, prior: float) -> None:
        """Changes the prior's precision."""
        self.prior = prior
        self.register_buffer("weight_variances", 1 / (self.moments[:, None] * self.curvature + prior))

    def variances(self, features: Tensor) -> Tensor:
        """The ``(rows, outputs)`` variances along ``G``'s eigenvectors, for ``(rows, features)`` inputs."""
        variances = (features.to(self.moments) @ self.input_basis).square() @ self.weight_variances
        return variances + 1 / (self.curvature + self.prior) if self.bias else variances

    def offsets(self, variances: Tensor, normals: Tensor) -> Tensor:
        """What some draws add to the layer's outputs."""
        offsets = (variances + 1e-30).sqrt() * normals
        return offsets if self.output_basis is None else offsets @ self.output_basis.T

    def applied(self, architecture: Architecture, draw: Tensor, touched: Callable[[], None]) -> AbstractContextManager:
        def disturb(layer: nn.Module, args: Any, kwargs: Any, outputs: Tensor) -> Tensor:
            variances = self.variances(tensors_in((args, kwargs))[0])
            touched()
            offsets = self.offsets(variances, self.normals.index_select(0, draw.reshape(1)))
            return outputs + offsets.to(outputs.dtype)

        return architecture.layers()[self.layer].register_forward_hook(disturb, with_kwargs=True)


class Pass(NamedTuple):
    """What went into the layer and came out of it in one call."""

    features: Tensor
    layer_outputs: Tensor
    #: The module's, which are differentiable in the layer's.
    outputs: Tensor


class Head:
    """A layer that gives a network's prediction. There is a subclass for each likelihood."""

    def __init__(self, network: Network, task: Task, name: str, inputs: Inputs) -> None:
        self.network = network
        self.task: Any = task
        self.name = name
        self.layer: Any = network.architecture.layers()[name]
        self._laid_out = fastest_layout(network, inputs)

    def gives_prediction(self, inputs: Inputs) -> bool:
        """Whether the prediction comes from this layer in a way that the likelihood can follow."""
        raise NotImplementedError

    def factors(self, batches: Iterable[Batch]) -> tuple[Tensor, Tensor]:
        """``A``, and ``G`` for one row, on the CPU in double precision."""
        raise NotImplementedError

    def best_prior(self, noise: LastLayerNoise, tuning: Callable[[], Iterable[Batch]]) -> float:
        """The best of ``PRIORS``."""
        raise NotImplementedError

    def varied(self, curvature: Tensor) -> Tensor:
        """Along which of ``G``'s eigenvectors the draws differ."""
        return torch.ones_like(curvature, dtype=torch.bool)

    def run(self, inputs: Inputs, offset: Tensor | float = 0.0) -> Pass:
        """Calls the network, with ``offset`` added to the layer's outputs."""
        seen = []

        def record(layer: nn.Module, args: Any, kwargs: Any, outputs: Tensor) -> Tensor:
            tracked = outputs.detach().requires_grad_()
            seen.append((tensors_in((args, kwargs))[0].detach().float(), tracked))
            return tracked + offset

        with differentiating(), self.layer.register_forward_hook(record, with_kwargs=True):
            outputs = self.network(self._laid_out(inputs))
        features, layer_outputs = seen[-1]
        return Pass(features[: len(outputs)], layer_outputs, outputs)  # a single row may have run twice
