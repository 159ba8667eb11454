"""Image sets as bytes, augmented a batch at a time on the Trainer's device."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.data import Dataset, get_worker_info

from humble_lightning.core.devices import sent
from humble_lightning.data.batches import Batches
from humble_lightning.data.splits import Splits
from humble_lightning.errors import check_count, check_positive

# Larger sets stay in host memory, and move a batch at a time.
MOST_BYTES_ON_DEVICE = 2**30
#: How far each entry of an affine map moves, and each of a few points besides, in halves of the image.
WARP_RANGES = ((0.25, 0.3, 0.15), (0.2, 0.2, 0.15))
BEND = 0.08


class Images(Splits):
    """``content.inputs`` gives uint8 images of shape ``(rows, height, width, channels)`` when indexed with rows.

    Args:
        flip: Whether training images are mirrored at random.
        shift: By up to how many pixels training images are moved, with black filling in.
        warp: How strongly they are turned, scaled, sheared and bent, as suits handwriting. 1 is about 15 degrees.
    """

    def __init__(self, flip: bool = False, shift: int = 0, warp: float = 0.0, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.flip = flip
        self.shift = check_count("shift", shift, 0)
        self.warp = check_positive("warp", warp, zero=True)
        self._on_device: Tensor | None = None

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_on_device": None}

    def dataset(self, rows: Tensor, split: str) -> Dataset:
        """Returns batches of images in [0, 1], of shape ``(rows, channels, height, width)``, and their labels."""
        return _ImageBatches(rows, self, augmented=split == "train")

    def model_arguments(self) -> dict[str, Any]:
        """Returns ``num_classes``, ``in_channels`` and ``image_size``."""
        return {
            "num_classes": len(self.target_names),
            "in_channels": self.input_format["channels"],
            "image_size": self.input_format["size"],
        }

    def pixels(self, rows: Tensor) -> Tensor:
        """Returns those rows as uint8 of shape ``(rows, height, width, channels)``, on the Trainer's device if any."""
        images = self.content.inputs
        device = self._device()
        if not isinstance(images, Tensor):
            return images[rows].to(device)
        if device.type == "cpu" or images.nbytes > MOST_BYTES_ON_DEVICE:
            return images.index_select(0, rows).to(device)
        if self._on_device is None or self._on_device.device != device:
            self._on_device = images.to(device)
        return self._on_device[sent(rows, device)]

    def _device(self) -> torch.device:
        in_loader_worker = get_worker_info() is not None
        if self.trainer is None or in_loader_worker:
            return torch.device("cpu")
        return self.trainer.strategy.root_device


class _ImageBatches(Batches):
    def __init__(self, rows: Tensor, datamodule: Images, augmented: bool) -> None:
        super().__init__(rows)
        self.datamodule = datamodule
        self.augmented = augmented

    def batch(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        data = self.datamodule
        images = data.pixels(rows)
        if self.augmented and (data.flip or data.shift):
            images = augment(images, data.flip, data.shift)
        images = as_floats(images)
        if self.augmented and data.warp:
            images = warped(images, data.warp)
        return images, data.content.targets[rows]


def image_format(height: int, width: int, channels: int) -> dict[str, Any]:
    """Returns the ``input_format`` of images of this shape."""
    return {"kind": "images", "size": [height, width], "channels": channels}


def as_floats(images: Tensor) -> Tensor:
    """Turns bytes into a network's input.

    Args:
        images: uint8 of shape ``(rows, height, width, channels)``.

    Returns:
        Floats in [0, 1] of shape ``(rows, channels, height, width)``.
    """
    return images.to(torch.get_default_dtype()).div_(255).permute(0, 3, 1, 2)


def augment(images: Tensor, flip: bool, shift: int) -> Tensor:
    """Moves and mirrors each image at random.

    Args:
        images: Of shape ``(rows, height, width, channels)``.
        flip: Whether to mirror half of them, left to right.
        shift: By up to how many pixels to move each along each axis. Zeros fill in.

    Returns:
        New images of the same shape.
    """
    count, height, width, _ = images.shape
    offsets = 2 * shift + 1
    # One draw and one transfer serve all three choices. Its range is even, so that the mirror's parity is fair.
    choices = sent(torch.randint(2 * offsets, (3, count)), images.device)
    top = choices[0] // 2
    left = choices[1] // 2

    padded = F.pad(images, (0, 0, shift, shift, shift, shift))
    # Every possible crop, as a view of shape (rows, offsets, offsets, height, width, channels).
    crops = padded.unfold(1, height, 1).unfold(2, width, 1).permute(0, 1, 2, 4, 5, 3)
    moved = crops[torch.arange(count, device=images.device), top, left]
    if not flip:
        return moved
    mirrored = choices[2] % 2 == 1
    return torch.where(mirrored[:, None, None, None], moved.flip(2), moved)


def warped(images: Tensor, strength: float) -> Tensor:
    """Gives each of ``(rows, channels, height, width)`` an affine map and a distortion (Simard et al., 2003)."""
    count = len(images)
    maps = torch.eye(2, 3) + strength * (2 * torch.rand(count, 2, 3) - 1) * torch.tensor(WARP_RANGES)
    bends = strength * BEND * torch.randn(count, 2, 4, 4)
    grid = F.affine_grid(sent(maps, images.device), list(images.shape), align_corners=False)
    grid = grid + F.interpolate(sent(bends, images.device), images.shape[2:], mode="bicubic").permute(0, 2, 3, 1)
    return F.grid_sample(images, grid.to(images), align_corners=False)
