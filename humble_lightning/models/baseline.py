"""An ordinary convolutional classifier, on which the other image modules build."""

import dataclasses
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from humble_lightning.core.plain import plain
from humble_lightning.errors import HumbleError, check_count, check_fraction, check_sides
from humble_lightning.models.backbones import BACKBONES, Normalise
from humble_lightning.models.learner import Learner
from humble_lightning.models.pretrained import Pretrained, find_layout


class BaselineCNN(Learner):
    """Maps pixels in [0, 1] to logits. The defaults give the published CIFAR-10 network.

    Args:
        num_classes: The number of classes.
        in_channels: The images' channels.
        image_size: The images' side, or their height and width.
        backbone: ``plain`` has one convolution a stage. ``residual`` has two with BatchNorm, and takes any size.
            Or a pretrained timm network: a hub name such as ``timm/resnet18.a1_in1k``, or a folder with its
            ``config.json`` and ``model.safetensors``. Its weights are loaded when a fit starts.
        widths: The channels of each stage, which halves the image. A pretrained backbone has its own.
        hidden: The width of the hidden linear layer, or 0 for none.
        dropout: The rate before the last layer.
        mean: With ``std``, what each channel is normalised by. By default CIFAR-10's, or a pretrained backbone's.
        std: See ``mean``.
        min_size: A pretrained backbone gets smaller images enlarged until their shorter side is this. One that has a
            fixed size, such as a ViT, gets all images at that size.
        fixed_size: That size, in place of the one of pretraining. Its position embeddings are resampled.
        layout: Leave it unset. Saved files describe a pretrained backbone in it, and so open without its folder.
        mirror: Whether, outside training, to average each image's features with its mirror image's. It doubles the
            cost of prediction, and suits networks that were trained with ``flip``.
    """

    def __init__(
        self,
        num_classes: int = 10,
        in_channels: int = 3,
        image_size: int | list[int] = 32,
        backbone: str = "plain",
        widths: tuple[int, ...] = (32, 64, 128),
        hidden: int = 256,
        dropout: float = 0.3,
        mean: list[float] | None = None,
        std: list[float] | None = None,
        min_size: int = 128,
        layout: dict[str, Any] | None = None,
        mirror: bool = False,
        fixed_size: int | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.save_hyperparameters()
        size = check_sides("image_size", image_size)
        stages = [check_count("widths", width) for width in widths or [0]]  # no stage at all is refused too
        check_count("in_channels", in_channels)
        check_count("min_size", min_size)
        check_fraction("dropout", dropout, ends=True)
        hidden_width = check_count("hidden", hidden, 0)
        classes = check_count("num_classes", num_classes, 2)

        self.mirror = mirror
        #: The only height and width that the network takes, or ``None`` for any.
        self.size = size if backbone == "plain" else None
        self.backbone: nn.Module
        if backbone in BACKBONES:
            self.normalise = Normalise(in_channels, mean, std)
            self.backbone, features = BACKBONES[backbone](in_channels, stages, size)
        else:
            found = find_layout(str(backbone), plain(layout))
            pretrained = Pretrained(found if fixed_size is None else found.at_size(fixed_size), min_size)
            self.normalise = Normalise(in_channels, mean or found.mean, std or found.std, found.input_size[0])
            self.backbone = pretrained
            features = pretrained.features
            self.hparams.update(backbone=str(backbone), layout=dataclasses.asdict(found))
        self.head = self.make_head(features, hidden_width, dropout, classes)

    def make_head(self, features: int, hidden: int, dropout: float, classes: int) -> nn.Module:
        """Returns the layers that map so many ``features`` to the logits of so many ``classes``."""
        layers = hidden_layer(features, hidden)
        return nn.Sequential(*layers, nn.Dropout(dropout), nn.Linear(hidden or features, classes))

    def features(self, images: Tensor) -> Tensor:
        """Returns ``(rows, features)`` for ``images`` of shape ``(rows, channels, height, width)``."""
        images = self.normalise(images)
        if self.size is not None and self.size != images.shape[2:]:
            raise HumbleError(f"The model's image_size is {self.size}, and the images are {tuple(images.shape[2:])}.")
        if self.training or not self.mirror:
            return self.backbone(images)
        return (self.backbone(images) + self.backbone(images.flip(3))) / 2

    def forward(self, images: Tensor) -> Tensor:
        """Returns logits of shape ``(rows, classes)`` for pixels of shape ``(rows, channels, height, width)``."""
        return self.head(self.features(images))

    def loss(self, outputs: Tensor, target: Tensor) -> Tensor:
        """Returns the mean cross-entropy."""
        return F.cross_entropy(outputs, self.labels(target, outputs))

    def load_pretrained(self) -> None:
        """Gives a pretrained backbone its weights, unless it has some. A fit calls it; a loop of your own must."""
        if isinstance(self.backbone, Pretrained):
            self.backbone.load_weights()

    def configure_optimizers(self) -> Any:
        """Calls ``load_pretrained``: this is the one hook after a checkpoint is read and before ensembles start."""
        self.load_pretrained()
        return super().configure_optimizers()

    def on_fit_start(self) -> None:
        """Calls ``load_pretrained``, in case ``configure_optimizers`` has been replaced."""
        self.load_pretrained()


def hidden_layer(features: int, hidden: int) -> list[nn.Module]:
    """Returns a linear layer of width ``hidden`` and its ReLU, or nothing for a width of 0."""
    if not hidden:
        return []
    return [nn.Linear(features, hidden), nn.ReLU()]
