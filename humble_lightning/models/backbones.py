"""Convolutional feature extractors. Pooling comes before ReLU, which gives the same result at a quarter of the work."""

import itertools
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from humble_lightning.core.inputs import channels_last
from humble_lightning.errors import HumbleError, check_positive

CIFAR_MEAN, CIFAR_STD = (0.4914, 0.4822, 0.4465), (0.2023, 0.1994, 0.2010)


class Normalise(nn.Module):
    """Also turns images channels-last, in which convolutions run fastest."""

    mean: Tensor
    std: Tensor

    def __init__(self, channels: int, mean: Sequence[float] | None, std: Sequence[float] | None) -> None:
        super().__init__()
        for name, given, colour in (("mean", mean, CIFAR_MEAN), ("std", std, CIFAR_STD)):
            values = given or (colour if channels == 3 else [sum(colour) / 3] * channels)
            if len(values) != channels:
                raise HumbleError(f"{name} needs one entry for each of {channels} channels, and has {len(values)}.")
            self.register_buffer(name, torch.tensor(values, dtype=torch.get_default_dtype()).reshape(-1, 1, 1))
        check_positive("std", float(self.std.min()))

    def forward(self, images: Tensor) -> Tensor:
        if images.ndim != 4 or images.shape[1] != len(self.mean) or not images.is_floating_point():
            raise HumbleError(
                f"The model takes floating-point images of shape (rows, {len(self.mean)}, height, width), not "
                f"{images.dtype} of shape {tuple(images.shape)}. Is in_channels right?"
            )
        return channels_last((images - self.mean) / self.std)


class Residual(nn.Sequential):
    def forward(self, input: Tensor) -> Tensor:
        return input + super().forward(input)


def plain(channels: int, widths: Sequence[int], size: tuple[int, int]) -> tuple[nn.Sequential, int]:
    """A convolution and a 2×2 pool for each width. Returns the layers and their number of features."""
    layers: list[nn.Module] = []
    for before, after in itertools.pairwise([channels, *widths]):
        layers += [nn.Conv2d(before, after, 3, padding=1), nn.MaxPool2d(2, ceil_mode=True), nn.ReLU()]
        size = (-(-size[0] // 2), -(-size[1] // 2))
    return nn.Sequential(*layers, nn.Flatten()), widths[-1] * size[0] * size[1]


def residual(channels: int, widths: Sequence[int], size: tuple[int, int]) -> tuple[nn.Sequential, int]:
    """For each width a pooled convolution and a residual one, with BatchNorm; then each channel's maximum."""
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
