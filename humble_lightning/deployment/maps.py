"""Masks and maps as image files."""

from pathlib import Path

import numpy as np
from torch import Tensor

from humble_lightning.files import atomic

#: Far apart, and black for class 0.
PALETTE = bytes(factor * label % 256 for label in range(256) for factor in (211, 151, 67))


def write_map(values: Tensor, stem: Path) -> Path:
    """Writes a 2D mask as a PNG whose palette indices are its classes, and all else as a 32-bit TIFF, a page a slice.

    Returns:
        ``stem`` with the format's ending.
    """
    from PIL import Image

    is_small_mask = not values.is_floating_point() and values.ndim == 2 and 0 <= values.min() <= values.max() < 256
    if is_small_mask:
        image = Image.fromarray(values.numpy().astype(np.uint8))
        image.putpalette(PALETTE)
        path = stem.with_suffix(".png")
        with atomic(path) as scratch:
            image.save(scratch, "PNG")
        return path
    slices = (values.float() if values.is_floating_point() else values.int()).reshape(-1, *values.shape[-2:])
    first, *others = map(Image.fromarray, slices.numpy())
    path = stem.with_suffix(".tif")
    with atomic(path) as scratch:
        first.save(scratch, "TIFF", save_all=True, append_images=others)
    return path
