"""Convolutional feature extractors. Pooling comes before ReLU, which gives the same result at a quarter of the work."""

import itertools
import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from humble_lightning.core.tensors import channels_last
from humble_lightning.errors import HumbleError, check_positive

CIFAR_MEAN = (0.4914, 0.4822, 0.4465)
CIFAR_STD = (0.2023, 0.1994, 0.2010)


class Normalise(nn.Module):
    """Computes ``(images - mean) / std``, and turns the result channels-last, in which convolutions run fastest.

    Args:
        channels: The images' channels.
        mean: One entry for each channel. CIFAR-10's by default, or their average with other than three channels.
        std: The same.
        outputs: The channels of the result, and so of ``mean`` and ``std``, where grey images are to be repeated.
    """

    mean: Tensor
    std: Tensor

    def __init__(
        self, channels: int, mean: Sequence[float] | None, std: Sequence[float] | None, outputs: int | None = None
    ) -> None:
        super().__init__()
        self.channels = channels
        outputs = outputs or channels
        if channels not in (1, outputs):
            raise HumbleError(f"The backbone takes grey images or {outputs} channels, and in_channels is {channels}.")
        self.register_buffer("mean", _per_channel("mean", mean or _default(CIFAR_MEAN, outputs), outputs))
        self.register_buffer("std", _per_channel("std", std or _default(CIFAR_STD, outputs), outputs))
        check_positive("std", float(self.std.min()))

    def forward(self, images: Tensor) -> Tensor:
        """Takes and returns images of shape ``(rows, channels, height, width)``."""
        if images.ndim != 4 or images.shape[1] != self.channels or not images.is_floating_point():
            raise HumbleError(
                f"The model takes floating-point images of shape (rows, {self.channels}, height, width), not "
                f"{images.dtype} of shape {tuple(images.shape)}. Is in_channels right?"
            )
        return channels_last((images - self.mean) / self.std)


def _default(rgb: Sequence[float], channels: int) -> Sequence[float]:
    if channels == 3:
        return rgb
    return [sum(rgb) / 3] * channels


def _per_channel(name: str, values: Sequence[float], channels: int) -> Tensor:
    if len(values) != channels:
        raise HumbleError(f"{name} needs one entry for each of {channels} channels, and has {len(values)}.")
    return torch.tensor(values, dtype=torch.get_default_dtype()).reshape(-1, 1, 1)


class Residual(nn.Sequential):
    """Layers with a skip connection around them (He et al., 2016)."""

    def forward(self, input: Tensor) -> Tensor:
        """Returns ``input + layers(input)``."""
        return input + super().forward(input)


def plain(channels: int, widths: Sequence[int], size: tuple[int, int]) -> tuple[nn.Sequential, int]:
    """A convolution and a 2×2 pool for each stage.

    Args:
        channels: The images' channels.
        widths: The channels of each stage.
        size: The images' height and width.

    Returns:
        Layers that map ``(rows, channels, height, width)`` to ``(rows, features)``, and the number of features.
    """
    height, width = size
    layers: list[nn.Module] = []
    for before, after in itertools.pairwise([channels, *widths]):
        layers += [nn.Conv2d(before, after, 3, padding=1), nn.MaxPool2d(2, ceil_mode=True), nn.ReLU()]
        height = math.ceil(height / 2)
        width = math.ceil(width / 2)
    return nn.Sequential(*layers, nn.Flatten()), widths[-1] * height * width


def residual(channels: int, widths: Sequence[int], size: tuple[int, int]) -> tuple[nn.Sequential, int]:
    """For each stage a pooled convolution and a residual one, with BatchNorm; then each channel's maximum.

    Takes and returns what ``plain`` does. Its layers suit images of any ``size``.
    """
    layers: list[nn.Module] = []
    for before, after in itertools.pairwise([channels, *widths]):
        layers += [_conv(before, after), nn.MaxPool2d(2, ceil_mode=True), nn.BatchNorm2d(after), nn.ReLU()]
        layers.append(Residual(_conv(after, after), nn.BatchNorm2d(after), nn.ReLU()))
    return nn.Sequential(*layers, _ScaledMax()), widths[-1]


def _conv(before: int, after: int) -> nn.Conv2d:
    return nn.Conv2d(before, after, 3, padding=1, bias=False)


class _ScaledMax(nn.Module):
    """Maxima of normalised features are large, and would make the last layer's steps unstable."""

    def forward(self, features: Tensor) -> Tensor:
        return features.flatten(2).max(2).values / 8


BACKBONES = {"plain": plain, "residual": residual}
