"""Image sets as bytes, augmented a batch at a time on the Trainer's device."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.data import Dataset, get_worker_info

from humble_lightning.data.splits import Batches, Splits
from humble_lightning.errors import check_count

# Larger sets stay in host memory, and move a batch at a time.
DEVICE_LIMIT = 2**30


class Images(Splits):
    """``content.inputs`` gives uint8 images of shape ``(rows, height, width, channels)`` when indexed with rows.

    Args:
        flip: Whether training images are mirrored at random.
        shift: By up to how many pixels training images are moved, with black filling in.
    """

    def __init__(self, flip: bool = False, shift: int = 0, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.flip, self.shift = flip, check_count("shift", shift, 0)
        self._on_device: Tensor | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_on_device": None}

    def dataset(self, rows: Tensor, split: str) -> Dataset:
        return _ImageBatches(rows, self, split == "train")

    def model_arguments(self) -> dict[str, Any]:
        layout = self.input_format
        return {"num_classes": len(self.target_names), "in_channels": layout["channels"], "image_size": layout["size"]}

    def pixels(self, rows: Tensor) -> Tensor:
        images = self.content.inputs
        device = self.trainer.strategy.root_device if self.trainer and not get_worker_info() else torch.device("cpu")
        if device.type == "cpu" or not isinstance(images, Tensor) or images.nbytes > DEVICE_LIMIT:
            return (images.index_select(0, rows) if isinstance(images, Tensor) else images[rows]).to(device)
        if self._on_device is None or self._on_device.device != device:
            self._on_device = images.to(device)
        return self._on_device[rows.to(device, non_blocking=True)]


class _ImageBatches(Batches):
    def __init__(self, rows: Tensor, owner: Images, augmented: bool) -> None:
        super().__init__(rows)
        self.owner, self.augmented = owner, augmented and (owner.flip or owner.shift > 0)

    def batch(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        images = self.owner.pixels(rows)
        if self.augmented:
            images = augment(images, self.owner.flip, self.owner.shift)
        return as_floats(images), self.owner.content.targets[rows]


def image_format(height: int, width: int, channels: int) -> dict[str, Any]:
    return {"kind": "images", "size": [height, width], "channels": channels}


def as_floats(images: Tensor) -> Tensor:
    """From bytes with channels last to ``(rows, channels, height, width)`` in [0, 1]."""
    return images.to(torch.get_default_dtype()).div_(255).permute(0, 3, 1, 2)


def augment(images: Tensor, flip: bool, shift: int) -> Tensor:
    count, height, width, _ = images.shape
    choices = torch.randint(2 * (2 * shift + 1), (3, count)).to(images.device, non_blocking=True)
    # Every possible crop, as a view.
    crops = F.pad(images, (0, 0, *[shift] * 4)).unfold(1, height, 1).unfold(2, width, 1).permute(0, 1, 2, 4, 5, 3)
    images = crops[torch.arange(count, device=images.device), choices[0] // 2, choices[1] // 2]
    return torch.where((choices[2] % 2 == 1)[:, None, None, None], images.flip(2), images) if flip else images
