"""A spectral-normalised neural Gaussian process (Liu et al., 2020).

Hidden layers that cannot stretch their inputs by much keep distant inputs distant. The last layer reads random Fourier
features ``f`` of unit length, and so is a Gaussian process with an RBF kernel. Under a Gaussian likelihood, an input
keeps the share ``ridge * f' (ridge * I + sum_i f_i f_i')^-1 f`` of the prior's variance, with ``i`` over training rows.
"""

import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from humble_lightning.core.architecture import Architecture, plain_name
from humble_lightning.core.batch import Batch
from humble_lightning.core.devices import in_float64
from humble_lightning.core.draws import NetworkDraws, Noise
from humble_lightning.core.isolation import patch
from humble_lightning.core.network import Network
from humble_lightning.core.randomness import in_opposite_pairs
from humble_lightning.core.trees import Inputs, tensors_in
from humble_lightning.errors import HumbleError

#: What a converted layer has besides its own weights.
PARTS = ("gp_weight", "gp_frequencies", "gp_phases", "gp_centre", "gp_spread")
MOMENTUM = 0.1
#: The weights are this much smaller than what they stand for, so that plain SGD moves them as it would a Linear's.
GAIN = 4.0
#: The most pixels or tokens of a batch that enter the precision matrix. Together they weigh as their rows do.
BATCH_POSITIONS = 2048


class GaussianProcessLayer(nn.Module):
    """Takes a last layer's place. Its inputs are standardised as a whole, so that no scale saturates the kernel."""

    weight: Any
    bias: Any
    gp_weight: Any
    gp_frequencies: Tensor
    gp_phases: Tensor
    gp_centre: Tensor
    gp_spread: Tensor
    length_scale: float

    @torch.no_grad()
    def reset_parameters(self) -> None:
        if not nn.parameter.is_lazy(self.gp_weight):
            self.gp_weight.normal_(0, 1 / GAIN)
            self.gp_frequencies.normal_(0, 1 / (self.length_scale * math.sqrt(self.weight.shape[1])))
            self.gp_phases.uniform_(0, 2 * math.pi)
            self.gp_centre.zero_()
            self.gp_spread.fill_(1)

    def forward(self, input: Tensor) -> Tensor:
        return _on_last_axis(self, input, self._outputs)

    def _outputs(self, inputs: Tensor) -> Tensor:
        centre = self.gp_centre
        spread = self.gp_spread
        if self.training and len(rows := inputs.flatten(0, -2).float()) > 1:
            variances, centre = torch.var_mean(rows, dim=0)
            spread = (variances.mean() + 1e-20).sqrt()
            with torch.no_grad():
                self.gp_centre.lerp_(centre.to(self.gp_centre), MOMENTUM)
                self.gp_spread.lerp_(spread.to(self.gp_spread), MOMENTUM)
        features = fourier_features((inputs - centre) / spread, self.gp_frequencies, self.gp_phases)
        return F.linear(GAIN * features, self.gp_weight, self.bias)


class GaussianProcessLinear(GaussianProcessLayer, nn.Linear):
    """In place of a Linear layer."""


class GaussianProcessConv2d(GaussianProcessLayer, nn.Conv2d):
    """In place of a 1x1 convolution."""


class GaussianProcessConv3d(GaussianProcessLayer, nn.Conv3d):
    """In place of a 1x1x1 convolution."""


_COUNTERPARTS: dict[type, type] = {
    nn.Linear: GaussianProcessLinear,
    nn.Conv2d: GaussianProcessConv2d,
    nn.Conv3d: GaussianProcessConv3d,
}


def fourier_features(inputs: Tensor, frequencies: Tensor, phases: Tensor) -> Tensor:
    """Features whose inner products are those of an RBF kernel, on average (Rahimi and Recht, 2007)."""
    return F.linear(inputs.to(frequencies.dtype), frequencies, phases).cos() * math.sqrt(2 / len(phases))


def last_layer(module: nn.Module, name: str | None) -> tuple[str, Any]:
    """The layer of that name, or else the last trainable Linear layer or convolution that the module defines."""
    layers = {
        plain_name(place): layer
        for place, layer in module.named_modules()
        if any(weight.requires_grad for weight in layer.parameters()) and isinstance(layer, tuple(_COUNTERPARTS))
    }
    if name is None and layers:
        name = list(layers)[-1]
    if name not in layers:
        raise HumbleError(f"SNGP needs a trainable last layer. Name one of {list(layers)[-10:]} with SNGP(layer=...).")
    return name, layers[name]


def make_gaussian_process(layer: Any, features: int, length_scale: float) -> None:
    """Converts a layer in place. Its bias goes on training, and its weight is no longer used."""
    if isinstance(layer, GaussianProcessLayer):
        return
    pointwise = isinstance(layer, nn.Linear) or (layer.weight[0, 0].numel() == 1 == layer.groups == max(layer.stride))
    if type(layer) not in _COUNTERPARTS or not pointwise:
        raise HumbleError(
            f"SNGP takes the place of a plain Linear layer or 1x1 convolution of a known size, not {layer}. "
            "Give it its size, name another with SNGP(layer=...), or use another method."
        )
    outputs, width = layer.weight.shape[:2]
    like = layer.weight.detach()
    layer.weight.requires_grad_(False)
    layer.gp_weight = nn.Parameter(like.new_empty(outputs, features))
    shapes = {"gp_frequencies": (features, width), "gp_phases": (features,), "gp_centre": (width,), "gp_spread": ()}
    for name, shape in shapes.items():
        layer.register_buffer(name, like.new_empty(shape))
    layer.length_scale = length_scale
    layer.__class__ = _COUNTERPARTS[type(layer)]
    layer.reset_parameters()


class Posterior(Noise):
    """Computes the last layer from tensors of its own, so that it serves a module that was never converted too.

    Args:
        layer: Its name.
        frequencies: With ``phases``, of the Fourier features of its raw inputs.
        phases: See ``frequencies``.
        weight: With ``bias``, of the mean.
        bias: See ``weight``.
        root: ``R``, where ``|f R|²`` is the share of the prior's variance that is left.
        deviations: Each draw's offset of each output, where all is left.
    """

    kind = "sngp_posterior"
    frequencies: Tensor
    phases: Tensor
    weight: Tensor
    bias: Tensor | None
    root: Tensor
    deviations: Tensor

    def __init__(
        self,
        layer: str,
        frequencies: Tensor,
        phases: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        root: Tensor,
        deviations: Tensor,
    ) -> None:
        super().__init__()
        self.layer = layer
        self.register_buffer("frequencies", frequencies)
        self.register_buffer("phases", phases)
        self.register_buffer("weight", weight)
        self.register_buffer("bias", bias)
        self.register_buffer("root", root)
        self.register_buffer("deviations", deviations)

    def features(self, inputs: Tensor) -> Tensor:
        """Of the layer's inputs, along their last axis."""
        return fourier_features(inputs, self.frequencies, self.phases)

    def variance(self, features: Tensor) -> Tensor:
        """The share of the prior's that is left, with a last axis of one."""
        return (features @ self.root).square().sum(-1, keepdim=True)

    def applied(self, architecture: Architecture, draw: Tensor, touched: Callable[[], None]) -> AbstractContextManager:
        def disturb(features: Tensor) -> Tensor:
            deviation = (self.variance(features) + 1e-30).sqrt()
            touched()
            return deviation * self.deviations.index_select(0, draw.reshape(1))[0]

        return self.in_place(architecture, disturb)

    @contextmanager
    def in_place(self, architecture: Architecture, offset: Callable[[Tensor], Any] = lambda _: 0) -> Iterator[None]:
        """Makes the layer give the mean, plus ``offset`` of the features."""
        layer = architecture.layers()[self.layer]

        def outputs(inputs: Tensor) -> Tensor:
            features = self.features(inputs)
            return F.linear(features, self.weight, self.bias) + offset(features)

        with ExitStack() as undo:
            patch(
                undo,
                layer,
                "forward",
                lambda *args, **kwargs: _on_last_axis(layer, tensors_in((args, kwargs))[0], outputs),
            )
            yield


class SNGPDraws(NetworkDraws):
    """The draws of a ``Posterior``."""

    kind = "sngp_draws"

    def plain(self, inputs: Inputs) -> Tensor:
        assert isinstance(self.noise, Posterior)
        with self.base.architecture.evaluating(), self.noise.in_place(self.base.architecture):
            return super().plain(inputs)


@torch.no_grad()
def sngp_draws(
    network: Network, layer: str, training: Iterable[Batch], ridge: float, samples: int, generator: torch.Generator
) -> SNGPDraws:
    """Draws of the last layer's outputs. Far from all training rows, they vary as much as the outputs do among them.

    Args:
        network: With a converted layer.
        layer: Its name.
        training: The rows, each of which counts once.
        ridge: The noise's variance over the prior's.
        samples: The number of draws.
        generator: Their source.
    """
    weights = network.weights
    names = [f"{layer}.{part}" for part in PARTS]
    weight, frequencies, phases, centre, spread = (weights[name] for name in names)
    frequencies = frequencies / spread
    empty = weight.new_empty(0)
    mean = (frequencies, phases - frequencies @ centre, GAIN * weight, weights.get(f"{layer}.bias"))
    posterior = Posterior(layer, *mean, root=empty, deviations=empty)
    # A module that was never converted lacks these tensors.
    network = Network(network.architecture, weights, network.spare, [*network.derived, *names])
    gram, mean_features, rows = _moments(network, posterior, training)
    coefficients = in_float64(posterior.weight).cpu()
    variances = ((coefficients @ gram) * coefficients).sum(1) / rows - (coefficients @ mean_features).square()
    identity = torch.eye(len(gram), dtype=torch.float64)
    factor = torch.linalg.cholesky(gram / ridge + identity)
    posterior.root = torch.linalg.solve_triangular(factor.T, identity, upper=True).to(weight.dtype).to(weight.device)
    deviations = in_opposite_pairs(samples, (len(weight),), generator) * variances.clamp(min=0).sqrt().float()
    posterior.deviations = deviations.to(weight)
    return SNGPDraws(network, samples, noise=posterior)


def _moments(network: Network, posterior: Posterior, batches: Iterable[Batch]) -> tuple[Tensor, Tensor, int]:
    """The sum of the features' outer products, their mean, and the number of rows."""
    layer = network.architecture.layers()[posterior.layer]
    gram = total = torch.zeros((), dtype=torch.float64)
    rows = 0
    seen: list[Tensor] = []
    for batch in batches:
        with layer.register_forward_pre_hook(lambda _, *call: seen.append(tensors_in(call)[0]), with_kwargs=True):
            count = len(network(batch.inputs))
        inputs = seen.pop() if isinstance(layer, nn.Linear) else seen.pop().movedim(1, -1)
        if len(inputs) == max(2, count) or len(inputs) == count:  # a single row may have run twice
            inputs = batch.select(inputs[:count])
        inputs = inputs.reshape(-1, inputs.shape[-1])
        if len(inputs) > max(len(batch), BATCH_POSITIONS):
            inputs = inputs[torch.linspace(0, len(inputs) - 1, BATCH_POSITIONS).long()]
        features = in_float64(posterior.features(inputs))
        gram = gram + (features.T @ features) * (len(batch) / len(features))
        total = total + features.mean(0) * len(batch)
        rows += len(batch)
    if not gram.isfinite().all():
        raise HumbleError("SNGP's features are not finite on the training rows. Did the training diverge?")
    return gram.cpu(), total.cpu() / rows, rows


def _on_last_axis(layer: nn.Module, inputs: Tensor, function: Callable[[Tensor], Tensor]) -> Tensor:
    return function(inputs) if isinstance(layer, nn.Linear) else function(inputs.movedim(1, -1)).movedim(-1, 1)
