"""An ordinary convolutional classifier, on which the other image modules build."""

from typing import Any, Literal

import torch.nn.functional as F
from torch import Tensor, nn

from humble_lightning.core.labels import class_indices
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
        height, width = [image_size] * 2 if isinstance(image_size, int) else image_size
        size = (check_count("image_size", height), check_count("image_size", width))
        self.size = size if backbone == "plain" else None
        self.normalise = Normalise(check_count("in_channels", in_channels), mean, std)
        stages = [check_count("widths", stage) for stage in widths or [0]]
        self.backbone, features = BACKBONES[check_choice("backbone", backbone, BACKBONES)](in_channels, stages, size)
        check_fraction("dropout", dropout, ends=True)
        self.head = self.make_head(
            features, check_count("hidden", hidden, 0), dropout, check_count("num_classes", num_classes, 2)
        )

    def make_head(self, features: int, hidden: int, dropout: float, classes: int) -> nn.Module:
        layers = [nn.Linear(features, hidden), nn.ReLU()] if hidden else []
        return nn.Sequential(*layers, nn.Dropout(dropout), nn.Linear(hidden or features, classes))

    def features(self, images: Tensor) -> Tensor:
        images = self.normalise(images)
        if self.size not in (None, images.shape[2:]):
            raise HumbleError(f"The model's image_size is {self.size}, and the images are {tuple(images.shape[2:])}.")
        return self.backbone(images)

    def forward(self, images: Tensor) -> Tensor:
        return self.head(self.features(images))

    def loss(self, outputs: Tensor, target: Tensor) -> Tensor:
        return F.cross_entropy(outputs, class_indices(target, outputs))
