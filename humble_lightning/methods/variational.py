"""Mean-field Gaussian layers (Blundell et al., 2015). They sample while training and use their means otherwise."""

import functools
import math
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.modules.lazy import LazyModuleMixin

from humble_lightning.core.architecture import plain_name
from humble_lightning.core.draws import NetworkDraws
from humble_lightning.core.network import Network
from humble_lightning.core.twins import matching
from humble_lightning.errors import HumbleError, check_positive

INITIAL_STD = math.exp(-5)
DEFAULT_SAMPLES = 30
SILENT_LOG_STD = -30.0


class VariationalLayer(nn.Module):
    """``weight`` and ``bias`` are the means; ``weight_log_std`` and ``bias_log_std`` stand beside them."""

    weight: Any
    bias: Any
    weight_log_std: Any
    bias_log_std: Any
    prior_std: float
    initial_std: float
    #: Whether it is kept without noise, since other code reads its weights in place of calling it.
    silenced = False

    def reset_parameters(self) -> None:
        super().reset_parameters()  # type: ignore[misc]
        for _, log_std in self.gaussians():
            nn.init.constant_(log_std, math.log(self.initial_std))

    def gaussians(self) -> Iterator[tuple[Tensor, Tensor]]:
        """The means and the log standard deviations: of the weight, then of any bias."""
        yield self.weight, self.weight_log_std
        if self.bias is not None:
            yield self.bias, self.bias_log_std

    def _noisy(self, mean: Tensor | None, log_std: Tensor) -> Tensor | None:
        return mean if mean is None or not self.training else mean + log_std.exp() * torch.randn_like(mean)


class VariationalLinear(VariationalLayer, nn.Linear):
    """A Linear layer with Gaussian weights."""

    def forward(self, input: Tensor) -> Tensor:
        mean = F.linear(input, self.weight, self.bias)
        if not self.training:
            return mean
        # Sampling outputs, not weights, gives each row its own noise (Kingma et al., 2015).
        with torch.autocast(input.device.type, enabled=False):  # small variances underflow in half precision
            bias = None if self.bias is None else (2 * self.bias_log_std.float()).exp()
            variance = F.linear(input.float().square(), (2 * self.weight_log_std.float()).exp(), bias)
        return mean + ((variance + 1e-16).sqrt() * torch.randn_like(variance)).to(mean.dtype)


class _VariationalConv(VariationalLayer):
    def forward(self, input: Tensor) -> Tensor:
        weight = self._noisy(self.weight, self.weight_log_std)
        bias = self._noisy(self.bias, self.bias_log_std)
        return self._conv_forward(input, weight, bias)  # type: ignore[operator]


class VariationalConv1d(_VariationalConv, nn.Conv1d):
    """A 1D convolution with Gaussian weights."""


class VariationalConv2d(_VariationalConv, nn.Conv2d):
    """A 2D convolution with Gaussian weights."""


class VariationalConv3d(_VariationalConv, nn.Conv3d):
    """A 3D convolution with Gaussian weights."""


_COUNTERPARTS: dict[type, type] = {
    nn.Linear: VariationalLinear,
    nn.Conv1d: VariationalConv1d,
    nn.Conv2d: VariationalConv2d,
    nn.Conv3d: VariationalConv3d,
}


class Conversion(NamedTuple):
    """The names of the layers that are variational now, and for each other one the reason."""

    converted: list[str]
    skipped: dict[str, str]


def make_variational(
    module: nn.Module,
    layers: Sequence[str] | None = None,
    prior_std: float | None = None,
    initial_std: float = INITIAL_STD,
) -> Conversion:
    """Converts Linear and Conv layers in place, keeping their weights as the means.

    Args:
        module: The module to change.
        layers: Names or patterns of layers or of their containers. All by default.
        prior_std: Of the zero-mean Gaussian prior on each weight. By default ``2 / sqrt(fan-in)`` and at least 0.1,
            since narrow layers need large weights.
        initial_std: Of each weight.

    Returns:
        Which of the chosen layers were converted, and which skipped.
    """
    if prior_std is not None:
        check_positive("prior_std", prior_std)
    check_positive("initial_std", initial_std)
    candidates: dict[str, Any] = {
        plain_name(name): layer
        for name, layer in module.named_modules()
        if isinstance(layer, nn.Linear | nn.modules.conv._ConvNd)
    }
    chosen: dict[str, Any] = {}
    patterns = [layers] if isinstance(layers, str) else layers
    for pattern in ["*"] if patterns is None else patterns:
        matches = matching(candidates, pattern)
        if not matches:
            raise HumbleError(f"No Linear or Conv layer matches {pattern!r}. The module has {list(candidates)}.")
        chosen |= {name: candidates[name] for name in matches}
    owners = Counter(id(weight) for layer in module.modules() for weight in layer.parameters(recurse=False))
    skipped = {name: reason for name, layer in chosen.items() if (reason := _obstacle(layer, owners))}
    if len(skipped) == len(chosen):
        raise HumbleError(f"None of the chosen layers can be made variational: {skipped}.")
    for name, layer in chosen.items():
        if name not in skipped and not hasattr(layer, "weight_log_std"):
            _convert(layer, prior_std, initial_std)
    return Conversion([name for name in chosen if name not in skipped], skipped)


def _convert(layer: Any, prior_std: float | None, initial_std: float) -> None:
    layer.prior_std = prior_std
    layer.initial_std = initial_std
    layer.register_parameter("weight_log_std", nn.UninitializedParameter())
    layer.register_parameter("bias_log_std", None if layer.bias is None else nn.UninitializedParameter())
    if _final_class(layer) is not type(layer):  # it is lazy
        layer.cls_to_become = _COUNTERPARTS[_final_class(layer)]
        layer.initialize_parameters = functools.partial(_initialise_lazy, layer)
    else:
        layer.__class__ = _COUNTERPARTS[type(layer)]
        _initialise_spreads(layer)


def _initialise_lazy(layer: Any, *args: Any, **kwargs: Any) -> None:
    loaded = not nn.parameter.is_lazy(layer.weight)
    type(layer).initialize_parameters(layer, *args, **kwargs)
    _initialise_spreads(layer)
    if not loaded:
        layer.reset_parameters()  # torch puts that off for as long as any parameter has no shape
    del layer.initialize_parameters


def _initialise_spreads(layer: Any) -> None:
    """When the weights have their shape. A checkpoint may have filled the spreads already."""
    layer.prior_std = layer.prior_std or max(0.1, 2 / layer.weight[0].numel() ** 0.5)
    for mean, log_std in VariationalLayer.gaussians(layer):
        if isinstance(log_std, nn.UninitializedParameter):
            log_std.materialize(mean.shape, mean.device, mean.dtype)
            nn.init.constant_(log_std, math.log(layer.initial_std))


def _final_class(layer: nn.Module) -> Any:
    return type(layer).cls_to_become if isinstance(layer, LazyModuleMixin) else type(layer)


def make_deterministic(layer: Any) -> None:
    """Turns a variational layer back into the plain one that has its means as weights."""
    layer.__class__ = next(plain for plain, variational in _COUNTERPARTS.items() if variational is type(layer))
    del layer.weight_log_std, layer.bias_log_std, layer.prior_std, layer.initial_std


@torch.no_grad()
def silence(layer: VariationalLayer) -> None:
    """Takes a layer's noise and its KL term away. Its spreads stay as parameters, so that checkpoints keep one form."""
    layer.silenced = True
    for _, log_std in layer.gaussians():
        log_std.fill_(SILENT_LOG_STD)


def _obstacle(layer: nn.Module, owners: Counter[int]) -> str | None:
    if hasattr(layer, "weight_log_std"):
        return None
    if _final_class(layer) not in _COUNTERPARTS or not isinstance(layer.weight, nn.Parameter):
        return f"a {type(layer).__name__} uses its weight in its own way"
    if any(owners[id(weight)] > 1 for weight in layer.parameters()):
        return "its weights are tied to another layer's"
    return None if layer.weight.requires_grad else "it is frozen"


def variational_layers(module: nn.Module) -> dict[str, VariationalLayer]:
    """The module's variational layers by name."""
    return {plain_name(name): layer for name, layer in module.named_modules() if isinstance(layer, VariationalLayer)}


def kl_divergence(module: nn.Module) -> Tensor:
    """The KL divergence of all variational layers of ``module`` from their zero-mean Gaussian priors.

    Each weight with mean ``m``, deviation ``s`` and prior deviation ``p`` adds ``log(p / s) + (s² + m²) / 2p² - 1/2``.

    Returns:
        A scalar, in nats.
    """
    terms = []
    for layer in variational_layers(module).values():
        for mean, log_std in layer.gaussians():
            if layer.silenced:
                terms.append(0 * log_std.float().sum())  # DDP wants a gradient for every parameter
                continue
            mean = mean.float()
            log_std = log_std.float()
            second_moment = mean.square().sum() + (2 * log_std).exp().sum()
            constant = mean.numel() * (math.log(layer.prior_std) - 0.5)
            terms.append(second_moment / (2 * layer.prior_std**2) - log_std.sum() + constant)
    return torch.stack(terms).sum()


def variational_draws(network: Network, samples: int, generator: torch.Generator) -> NetworkDraws:
    """The network under ``samples`` sets of weights, drawn from its variational layers."""
    weights = network.weights
    names = [
        name
        for layer in variational_layers(network.architecture.module)
        for part in ("weight", "bias")
        if (name := f"{layer}.{part}".lstrip(".")) in weights
    ]
    gaussians = {name: (weights[name].cpu(), weights[f"{name}_log_std"].cpu().exp()) for name in names}
    drawn = (
        {name: mean + std * torch.randn(mean.shape, generator=generator) for name, (mean, std) in gaussians.items()}
        for _ in range(samples)
    )
    # Without the spreads, the saved Predictor fits the user's unconverted module too.
    plain = Network(network.architecture, weights, [f"{name}_log_std" for name in names], network.derived)
    return NetworkDraws.from_weights(plain, samples, drawn)
