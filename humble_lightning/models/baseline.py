"""An ordinary convolutional classifier, on which the other image modules build."""

from typing import Any, Literal

import torch.nn.functional as F
from torch import Tensor, nn

from humble_lightning.errors import HumbleError, check_choice, check_count, check_fraction
from humble_lightning.models.backbones import BACKBONES, Normalise
from humble_lightning.models.learner import Learner


class BaselineCNN(Learner):
    """Maps pixels in [0, 1] to logits. The defaults give the published CIFAR-10 network.

    Args:
        num_classes: The number of classes.
        in_channels: The images' channels.
        image_size: The images' side, or their height and width.
        backbone: ``plain`` has one convolution a stage. ``residual`` has two with BatchNorm, and takes any size.
        widths: The channels of each stage, which halves the image.
        hidden: The width of the hidden linear layer, or 0 for none.
        dropout: The rate before the last layer.
        mean: With ``std``, what each channel is normalised by. CIFAR-10's by default.
        std: See ``mean``.
    """

    def __init__(
        self,
        num_classes: int = 10,
        in_channels: int = 3,
        image_size: int | list[int] = 32,
        backbone: Literal["plain", "residual"] = "plain",
        widths: tuple[int, ...] = (32, 64, 128),
        hidden: int = 256,
        dropout: float = 0.3,
        mean: list[float] | None = None,
        std: list[float] | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.save_hyperparameters()
        size = _height_and_width(image_size)
        stages = [check_count("widths", width) for width in widths or [0]]  # no stage at all is refused too
        check_count("in_channels", in_channels)
        check_choice("backbone", backbone, BACKBONES)
        check_fraction("dropout", dropout, ends=True)
        hidden_width = check_count("hidden", hidden, 0)
        classes = check_count("num_classes", num_classes, 2)

        #: The only height and width that the network takes, or ``None`` for any.
        self.size = size if backbone == "plain" else None
        self.normalise = Normalise(in_channels, mean, std)
        self.backbone, features = BACKBONES[backbone](in_channels, stages, size)
        self.head = self.make_head(features, hidden_width, dropout, classes)

    def make_head(self, features: int, hidden: int, dropout: float, classes: int) -> nn.Module:
        """Returns the layers that map ``(rows, features)`` to logits of shape ``(rows, classes)``."""
        layers = hidden_layer(features, hidden)
        return nn.Sequential(*layers, nn.Dropout(dropout), nn.Linear(hidden or features, classes))

    def features(self, images: Tensor) -> Tensor:
        """Returns ``(rows, features)`` for pixels of shape ``(rows, channels, height, width)``."""
        images = self.normalise(images)
        if self.size is not None and self.size != images.shape[2:]:
            raise HumbleError(f"The model's image_size is {self.size}, and the images are {tuple(images.shape[2:])}.")
        return self.backbone(images)

    def forward(self, images: Tensor) -> Tensor:
        """Returns logits of shape ``(rows, classes)`` for pixels of shape ``(rows, channels, height, width)``."""
        return self.head(self.features(images))

    def loss(self, outputs: Tensor, target: Tensor) -> Tensor:
        """Returns the mean cross-entropy."""
        return F.cross_entropy(outputs, self.labels(target, outputs))


def hidden_layer(features: int, hidden: int) -> list[nn.Module]:
    """Returns a linear layer of width ``hidden`` and its ReLU, or nothing for a width of 0."""
    if not hidden:
        return []
    return [nn.Linear(features, hidden), nn.ReLU()]


def _height_and_width(image_size: int | list[int]) -> tuple[int, int]:
    if isinstance(image_size, int):
        image_size = [image_size, image_size]
    height, width = image_size
    return check_count("image_size", height), check_count("image_size", width)
