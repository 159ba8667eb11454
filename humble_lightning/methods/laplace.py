"""A Kronecker-factored Laplace approximation of the last layer (Ritter et al., 2018; Daxberger et al., 2021).

The weights' precision is ``G ⊗ A + prior`` and the bias's ``G + prior``, where ``A`` is the mean outer product of the
layer's inputs and ``G`` the loss's curvature in its outputs, summed over the training rows. In ``G``'s eigenbasis the
outputs are then independent Gaussians, so a draw is one fixed noise vector there, and never a weight matrix.
"""

from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from humble_lightning.core.architecture import Architecture
from humble_lightning.core.batch import Batch
from humble_lightning.core.devices import in_float64
from humble_lightning.core.draws import NetworkDraws, Noise, fastest_layout
from humble_lightning.core.gradients import differentiating
from humble_lightning.core.network import Network
from humble_lightning.core.task import Task
from humble_lightning.core.tensors import nearly_equal
from humble_lightning.core.trees import Inputs, tensors_in
from humble_lightning.errors import HumbleError
from humble_lightning.tasks.classification import draw_log_probs

# With more outputs than this, only the diagonal of G is kept.
FULL_CURVATURE_LIMIT = 256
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
        Draws that differ in a noise on the layer's outputs.
    """
    moments, curvature = head.factors(training)
    moments, input_basis = torch.linalg.eigh(moments)
    output_basis = None
    if curvature.ndim == 2:
        curvature, output_basis = torch.linalg.eigh(curvature)
    # Opposite pairs, so that the draws' mean is the trained network.
    normals = torch.randn(samples // 2, len(curvature), generator=generator)
    normals = torch.cat([normals, -normals, torch.zeros(samples % 2, len(curvature))])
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
    return NetworkDraws(head.network, samples, noise=noise)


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


class _Pass(NamedTuple):
    features: Tensor
    layer_outputs: Tensor
    #: The module's, which are differentiable in the layer's.
    outputs: Tensor


class Head:
    """A Linear layer that gives a network's prediction. There is a subclass for each likelihood."""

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

    def _run(self, inputs: Inputs) -> _Pass:
        seen = []

        def record(layer: nn.Module, args: Any, kwargs: Any, outputs: Tensor) -> Tensor:
            tracked = outputs.detach().requires_grad_()
            seen.append((tensors_in((args, kwargs))[0].detach().float(), tracked))
            return tracked.clone()

        with differentiating(), self.layer.register_forward_hook(record, with_kwargs=True):
            outputs = self.network(self._laid_out(inputs))
        features, layer_outputs = seen[-1]
        return _Pass(features[: len(outputs)], layer_outputs, outputs)  # a single row may have run twice


class _LogitHead(Head):
    def gives_prediction(self, inputs: Inputs) -> bool:
        _, logits, outputs = self._run(inputs)
        if logits.ndim != 2:
            return False
        own = draw_log_probs(logits[None, : len(outputs)])
        return nearly_equal(own.exp(), draw_log_probs(outputs[None], self.task.output).exp())

    @torch.no_grad()
    def factors(self, batches: Iterable[Batch]) -> tuple[Tensor, Tensor]:
        moments = curvature = torch.zeros((), dtype=torch.float64)
        rows = 0
        for batch in batches:
            features, logits = self._features_and_logits(batch)
            probs = in_float64(draw_log_probs(logits[None])[0, :, -logits.shape[1] :]).exp()
            if probs.shape[1] > FULL_CURVATURE_LIMIT:
                curvature = curvature + (probs * (1 - probs)).sum(0)
            else:
                curvature = curvature + probs.sum(0).diag() - probs.T @ probs
            moments = moments + in_float64(features.T @ features)
            rows += len(features)
        return moments.cpu() / rows, curvature.cpu() / rows

    @torch.no_grad()
    def best_prior(self, noise: LastLayerNoise, tuning: Callable[[], Iterable[Batch]]) -> float:
        """The one with the least NLL on the tuning rows; among equals, the strongest."""
        losses = dict.fromkeys(reversed(PRIORS), 0.0)
        for batch in tuning():
            features, logits = self._features_and_logits(batch)
            target = self.task.targets(batch.select(batch.target), {"log_probs": draw_log_probs(logits[None])[0]})
            for prior in losses:
                noise.set_prior(prior)
                logs = draw_log_probs(logits + noise.offsets(noise.variances(features), noise.normals[:, None]))
                losses[prior] -= float(logs[:, torch.arange(len(target)), target].logsumexp(0).nansum())
        return min(losses, key=losses.__getitem__)

    def _features_and_logits(self, batch: Batch) -> tuple[Tensor, Tensor]:
        features, logits, _ = self._run(batch.inputs)
        return batch.select((features, logits[: len(features)]))


class _MeanHead(Head):
    def gives_prediction(self, inputs: Inputs) -> bool:
        run = self._run(inputs)
        return run.layer_outputs.ndim == 2 and run.outputs.requires_grad and bool(self._jacobian(run).any())

    @torch.no_grad()
    def factors(self, batches: Iterable[Batch]) -> tuple[Tensor, Tensor]:
        moments = curvature = squares = torch.zeros((), dtype=torch.float64)
        rows = 0
        for batch in batches:
            run = self._run(batch.inputs)
            mean, variance = (part[0] for part in self.task.gaussians(run.outputs[None]))
            errors = self.task.targets(batch.target, {"mean": mean}) - mean
            precision = 1 / in_float64(variance if self.task.paired else torch.ones_like(mean))
            parts = (run.features, in_float64(self._jacobian(run)), precision, in_float64(errors))
            features, jacobian, precision, errors = batch.select(parts)
            curvature = curvature + torch.einsum("rti,rt,rtj->tij", jacobian, precision, jacobian)
            squares = squares + errors.square().sum(0)
            moments = moments + in_float64(features.T @ features)
            rows += len(features)
        if not self.task.paired:
            curvature = curvature / (squares / rows).clamp(min=1e-12)[:, None, None]
        return moments.cpu() / rows, curvature.sum(0).cpu() / rows

    def varied(self, curvature: Tensor) -> Tensor:
        """An output that the likelihood of the mean does not constrain, such as a variance, stays as trained."""
        return curvature > 1e-9 * curvature.max()

    def best_prior(self, noise: LastLayerNoise, tuning: Callable[[], Iterable[Batch]]) -> float:
        """The one with the greatest marginal likelihood, which needs no held-out rows."""
        active = noise.normals.any(0)
        moments = torch.cat([noise.moments, noise.moments.new_ones(int(noise.bias))])
        eigenvalues = in_float64(noise.curvature[active, None] * moments)
        trained = [self.network.weights[f"{self.name}.{part}"] for part, _ in self.layer.named_parameters()]
        weights = torch.cat([weight.reshape(len(active), -1) for weight in trained], dim=1).float()
        assert noise.output_basis is not None
        length = float((noise.output_basis.T @ weights)[active].square().sum())
        return max(PRIORS, key=lambda prior: -prior * length - float((eigenvalues / prior).log1p().sum()))

    def _jacobian(self, run: _Pass) -> Tensor:
        """Of the means in the layer's outputs: ``(rows, targets, outputs)``."""
        with differentiating():
            means = self.task.gaussians(run.outputs[None])[0][0].sum(0)
            gradients = [
                torch.autograd.grad(mean, run.layer_outputs, retain_graph=True, materialize_grads=True)[0]
                for mean in means
            ]
        return torch.stack(gradients, dim=1)[: len(run.outputs)]


_HEADS: dict[str, type[Head]] = {"categorical": _LogitHead, "gaussian": _MeanHead}


def _is_linear(layer: nn.Module) -> bool:
    """By name, since PyTorch Geometric's Linear does not derive from torch's."""
    return any(kind.__name__ == "Linear" for kind in type(layer).__mro__) and hasattr(layer, "bias")


def find_head(network: Network, task: Task, inputs: Inputs, name: str | None = None) -> Head:
    """The layer called ``name``, or else the last Linear layer to run that gives the prediction."""
    if task.likelihood not in _HEADS:
        raise HumbleError(f"Laplace has no curvature for the task {task.kind}. Use another method.")
    architecture = network.architecture
    inputs = architecture.batch(inputs).sample(8)
    layers = architecture.layers()
    order = architecture.layers_in_call_order(inputs)
    linear = [each for each in order if _is_linear(layers[each]) and order.count(each) == 1]
    for candidate in reversed(linear):
        if name in (None, candidate):
            head = _HEADS[task.likelihood](network, task, candidate, inputs)
            if head.gives_prediction(inputs):
                return head
    outcome = "and found none" if name is None else f"which {name} is not"
    raise HumbleError(
        f"Laplace needs a Linear layer that runs once and gives the prediction, {outcome}. Name it with "
        f"Laplace(layer=...), or use another method. The Linear layers are {linear}."
    )
