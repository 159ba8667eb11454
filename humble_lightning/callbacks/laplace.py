"""A Kronecker-factored Laplace approximation of the last layer (Ritter et al., 2018; Daxberger et al., 2021).

The weights' precision is ``G ⊗ A + prior`` and the bias's ``G + prior``, where ``A`` is the mean outer product of the
layer's inputs and ``G`` the loss's curvature in its outputs, summed over the training rows. In ``G``'s eigenbasis the
outputs are then independent Gaussians, so a draw is one fixed noise vector there, and never a weight matrix.
"""

from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor, nn

from humble_lightning.callbacks.method import Context, Method
from humble_lightning.core.draws import Draws, NetworkDraws, Noise, fastest_layout, nearly_equal
from humble_lightning.core.gradients import differentiating
from humble_lightning.core.inputs import Inputs, take_rows
from humble_lightning.core.network import Architecture, Network, layers_in_call_order
from humble_lightning.errors import HumbleError, check_count, check_positive
from humble_lightning.tasks.classification import Classification

# With more outputs than this, only the diagonal of G is kept.
FULL_CURVATURE_LIMIT = 256
TUNING_ROWS = 2000
# The last leaves the plain network, so the chosen prior never does worse on the tuning rows.
PRIORS = (*(10 ** (exponent / 2) for exponent in range(-4, 11)), 1e10)


class LastLayerNoise(Noise):
    """``curvature`` and ``moments`` are the eigenvalues of ``G`` and ``A``; the bases hold their eigenvectors."""

    kind = "last_layer_noise"
    normals: Tensor
    curvature: Tensor
    moments: Tensor
    input_basis: Tensor
    weight_variances: Tensor
    output_basis: Tensor | None

    def __init__(self, layer: str, prior: float, bias: bool, **tensors: Tensor | None) -> None:
        super().__init__()
        self.layer, self.bias, self.stored = layer, bias, list(tensors)
        for name, tensor in tensors.items():
            self.register_buffer(name, tensor)
        self.set_prior(prior)

    def set_prior(self, prior: float) -> None:
        self.prior = prior
        self.register_buffer("weight_variances", 1 / (self.moments[:, None] * self.curvature + prior))

    def variances(self, features: Tensor) -> Tensor:
        """Of each row's outputs, along ``G``'s eigenvectors."""
        variances = (features.to(self.moments) @ self.input_basis).square() @ self.weight_variances
        return variances + 1 / (self.curvature + self.prior) if self.bias else variances

    def offsets(self, variances: Tensor, normals: Tensor) -> Tensor:
        offsets = (variances + 1e-30).sqrt() * normals
        return offsets if self.output_basis is None else offsets @ self.output_basis.T

    def applied(self, architecture: Architecture, draw: Tensor, touched: Callable[[], None]) -> AbstractContextManager:
        def disturb(layer: nn.Module, inputs: tuple[Tensor, ...], outputs: Tensor) -> Tensor:
            variances = self.variances(inputs[0])
            touched()
            return outputs + self.offsets(variances, self.normals.index_select(0, draw.reshape(1))).to(outputs.dtype)

        return architecture.layers()[self.layer].register_forward_hook(disturb)

    def arguments(self) -> dict[str, Any]:
        tensors = {name: getattr(self, name) for name in self.stored}
        return {"layer": self.layer, "prior": self.prior, "bias": self.bias, **tensors}


class Laplace(Method):
    """Uncertainty in the last layer of a trained module. It only observes training, and needs none.

    Args:
        samples: The number of draws.
        layer: The name of the Linear layer that gives the prediction. Found by running the module, by default.
        prior_precision: By default, the one with the least NLL on calibration rows; in regression, with the
            greatest marginal likelihood.
        rows: How many training rows the curvature is estimated from.
    """

    def __init__(
        self, samples: int = 100, layer: str | None = None, prior_precision: float | None = None, rows: int = 10_000
    ) -> None:
        super().__init__()
        self.samples, self.layer, self.rows = check_count("samples", samples, 2), layer, check_count("rows", rows)
        self.prior_precision = None if prior_precision is None else check_positive("prior_precision", prior_precision)

    def draws(self, network: Network, context: Context) -> Draws:
        head = _head(network, context, self.layer)
        moments, curvature = head.factors(context.sources.training_batches(self.rows))
        moments, input_basis = torch.linalg.eigh(moments)
        curvature, output_basis = torch.linalg.eigh(curvature) if curvature.ndim == 2 else (curvature, None)
        # Opposite pairs, so that the draws' mean is the trained network.
        normals = torch.randn(self.samples // 2, len(curvature), generator=context.generator)
        normals = torch.cat([normals, -normals, torch.zeros(self.samples % 2, len(curvature))])
        noise = LastLayerNoise(
            head.name,
            self.prior_precision or 1.0,
            head.layer.bias is not None,
            # An output that the likelihood of the mean does not constrain, such as a variance, stays as trained.
            normals=normals * (curvature > 1e-9 * curvature.max() if isinstance(head, _MeanHead) else 1),
            curvature=curvature.clamp(min=0) * context.sources.training_rows(),
            moments=moments.clamp(min=0),
            input_basis=input_basis,
            output_basis=output_basis,
        ).to(network.reference.device, torch.float32)
        noise.set_prior(self.prior_precision or head.best_prior(noise, context))
        return NetworkDraws(network, self.samples, noise=noise)


class _Head:
    def __init__(self, network: Network, name: str, context: Context) -> None:
        self.network, self.name, self.laid_out = network, name, fastest_layout(network, context.inputs)
        self.task: Any = context.task
        self.layer: Any = network.architecture.layers()[name]

    def run(self, inputs: Inputs) -> tuple[Tensor, Tensor, Tensor]:
        """The layer's inputs and outputs, and the module's outputs, which are differentiable in the layer's."""
        seen = []

        def record(layer: nn.Module, features: tuple[Tensor, ...], outputs: Tensor) -> Tensor:
            seen.append((features[0].detach().float(), outputs.detach().requires_grad_()))
            return seen[-1][1].clone()

        with differentiating(), self.layer.register_forward_hook(record):
            outputs = self.network(self.laid_out(inputs))
        return *seen[-1], outputs

    def gives_prediction(self, inputs: Inputs) -> bool:
        raise NotImplementedError

    def factors(self, batches: Iterable[tuple[Inputs, Any]]) -> tuple[Tensor, Tensor]:
        """``A``, and ``G`` for one row, on the CPU in double precision."""
        raise NotImplementedError

    def best_prior(self, noise: LastLayerNoise, context: Context) -> float:
        raise NotImplementedError


class _LogitHead(_Head):
    def gives_prediction(self, inputs: Inputs) -> bool:
        _, logits, outputs = self.run(inputs)
        return logits.ndim == 2 and nearly_equal(
            _log_probs(logits[None]).exp(), self.task.draw_log_probs(outputs[None]).exp()
        )

    @torch.no_grad()
    def factors(self, batches: Iterable[tuple[Inputs, Any]]) -> tuple[Tensor, Tensor]:
        moments = curvature = torch.zeros((), dtype=torch.float64)
        rows = 0
        for inputs, _ in batches:
            features, logits, _ = self.run(inputs)
            probs = _log_probs(logits[None])[0, :, -logits.shape[1] :].double().exp()
            if probs.shape[1] > FULL_CURVATURE_LIMIT:
                curvature = curvature + (probs * (1 - probs)).sum(0)
            else:
                curvature = curvature + probs.sum(0).diag() - probs.T @ probs
            moments, rows = moments + (features.T @ features).double(), rows + len(features)
        return moments.cpu() / rows, curvature.cpu() / rows

    @torch.no_grad()
    def best_prior(self, noise: LastLayerNoise, context: Context) -> float:
        losses = dict.fromkeys(reversed(PRIORS), 0.0)
        for inputs, target in context.tuning_batches(TUNING_ROWS):
            features, logits, _ = self.run(inputs)
            target = self.task.targets(target, {"log_probs": _log_probs(logits[None])[0]})
            for prior in losses:
                noise.set_prior(prior)
                logs = _log_probs(logits + noise.offsets(noise.variances(features), noise.normals[:, None]))
                losses[prior] -= float(logs[:, torch.arange(len(target)), target].logsumexp(0).nansum())
        return min(losses, key=losses.__getitem__)


class _MeanHead(_Head):
    def gives_prediction(self, inputs: Inputs) -> bool:
        _, layer_outputs, outputs = self.run(inputs)
        return layer_outputs.ndim == 2 and outputs.requires_grad and bool(self._jacobian(layer_outputs, outputs).any())

    @torch.no_grad()
    def factors(self, batches: Iterable[tuple[Inputs, Any]]) -> tuple[Tensor, Tensor]:
        moments = curvature = squares = torch.zeros((), dtype=torch.float64)
        rows = 0
        for inputs, target in batches:
            features, layer_outputs, outputs = self.run(inputs)
            mean, variance = (part[0] for part in self.task.gaussians(outputs[None]))
            jacobian = self._jacobian(layer_outputs, outputs).double()
            weights = 1 / variance.double() if self.task.paired else torch.ones_like(mean.double())
            curvature = curvature + torch.einsum("tri,rt,trj->tij", jacobian, weights, jacobian)
            squares = squares + (self.task.targets(target, {"mean": mean}) - mean).double().square().sum(0)
            moments, rows = moments + (features.T @ features).double(), rows + len(features)
        if not self.task.paired:
            curvature = curvature / (squares / rows).clamp(min=1e-12)[:, None, None]
        return moments.cpu() / rows, curvature.sum(0).cpu() / rows

    def best_prior(self, noise: LastLayerNoise, context: Context) -> float:
        active, moments = noise.normals.any(0), torch.cat([noise.moments, noise.moments.new_ones(int(noise.bias))])
        eigenvalues = (noise.curvature[active, None] * moments).double()
        trained = [self.network.weights[f"{self.name}.{part}"] for part, _ in self.layer.named_parameters()]
        weights = torch.cat([weight.reshape(len(active), -1) for weight in trained], dim=1).float()
        assert noise.output_basis is not None
        length = float((noise.output_basis.T @ weights)[active].square().sum())
        return max(PRIORS, key=lambda prior: -prior * length - float((eigenvalues / prior).log1p().sum()))

    def _jacobian(self, layer_outputs: Tensor, outputs: Tensor) -> Tensor:
        """Of the means in the layer's outputs: ``(targets, rows, outputs)``."""
        with differentiating():
            means = self.task.gaussians(outputs[None])[0][0].sum(0)
            gradients = (
                torch.autograd.grad(m, layer_outputs, retain_graph=True, materialize_grads=True) for m in means
            )
            return torch.stack([gradient for (gradient,) in gradients])


def _head(network: Network, context: Context, name: str | None) -> _Head:
    inputs, layers = take_rows(context.inputs, slice(8)), network.architecture.layers()
    order = layers_in_call_order(network.architecture, inputs)
    linear = [each for each in reversed(order) if isinstance(layers[each], nn.Linear) and order.count(each) == 1]
    kind = _LogitHead if isinstance(context.task, Classification) else _MeanHead
    for candidate in linear if name is None else [name] * (name in linear):
        if (head := kind(network, candidate, context)).gives_prediction(inputs):
            return head
    raise HumbleError(
        "Laplace needs a Linear layer that runs once and gives the prediction, "
        f"{'and found none' if name is None else f'which {name} is not'}. Name it with Laplace(layer=...), or use "
        f"another method. The Linear layers are {linear[::-1]}."
    )


def _log_probs(logits: Tensor) -> Tensor:
    return Classification().draw_log_probs(logits)
