"""Image files as people have them."""

import os
import unicodedata
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor

# Pillow reads more, but these are pictures. It reads HEIF only with a plug-in, and says so otherwise.
ENDINGS_BY_FORMAT = {
    "JPEG": (".jpg", ".jpeg", ".jpe", ".jfif"),
    "PNG": (".png",),
    "BMP": (".bmp",),
    "GIF": (".gif",),
    "TIFF": (".tif", ".tiff"),
    "WEBP": (".webp",),
    "PPM": (".ppm", ".pgm", ".pbm"),
    "AVIF": (".avif",),
    "HEIF": (".heic", ".heif"),
}
ENDINGS = tuple(ending for endings in ENDINGS_BY_FORMAT.values() for ending in endings)


def is_stray(name: str) -> bool:
    """Returns whether a file or folder of this name is hidden, or left by an archiver or a file server."""
    return name.startswith(".") or name in ("__MACOSX", "@eaDir")


def has_image_ending(name: str) -> bool:
    """Returns whether a file's name ends as a picture's does, in any letter case."""
    return name.lower().endswith(ENDINGS)


def normalise_name(name: str) -> str:
    """Returns one spelling of a name, since macOS writes an accent as two characters, and others as one."""
    return unicodedata.normalize("NFC", name)


def image_files(folder: Path) -> list[str]:
    """Returns the paths of all images below ``folder``, sorted. They are text, which is far cheaper than ``Path``."""
    found = []
    for parent, folders, files in os.walk(folder, followlinks=True):
        folders[:] = [name for name in folders if not is_stray(name)]
        found += [f"{parent}{os.sep}{name}" for name in files if has_image_ending(name) and not is_stray(name)]
    return sorted(found, key=normalise_name)


def read_photo(path: str, size: Sequence[int], channels: int) -> np.ndarray:
    """Reads an image upright, on white where it is transparent, and resized whole, so that no edge is lost.

    Args:
        path: The file.
        size: The height and width to resize to.
        channels: 3 for colour, 1 for grey.

    Returns:
        uint8 of shape ``(height, width, channels)``.
    """
    height, width = size
    installed = Image.registered_extensions().values()
    formats = [name for name in ENDINGS_BY_FORMAT if name in installed]
    with Image.open(path, formats=formats) as file:
        least_side = 2 * max(size)
        file.draft(None, (least_side, least_side))  # JPEG decodes much faster at a reduced size
        image = _in_eight_bits(ImageOps.exif_transpose(file))
        if image.has_transparency_data:
            white = Image.new("RGBA", image.size, "white")
            image = Image.alpha_composite(white, image.convert("RGBA"))
        image = image.convert("L" if channels == 1 else "RGB")
        image = image.resize((width, height), Image.Resampling.BILINEAR)
    return np.asarray(image).reshape(height, width, channels)


def read_photos(paths: Sequence[str], size: Sequence[int], channels: int) -> tuple[Tensor, list[str]]:
    """Reads images in threads, as ``read_photo`` does.

    Returns:
        uint8 of shape ``(rows, height, width, channels)``, and for each row why it could not be read, or an empty
        text. A row that could not be read is black.
    """
    images = np.zeros((len(paths), *size, channels), dtype=np.uint8)

    def read(row: int) -> str:
        try:
            images[row] = read_photo(paths[row], size, channels)
        except Image.UnidentifiedImageError:
            return "not an image in a known format"
        except Exception as error:  # a damaged file fails with whichever error its bytes happen to cause
            return str(error) or type(error).__name__
        return ""

    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        problems = list(pool.map(read, range(len(paths))))
    return torch.from_numpy(images), problems


def _in_eight_bits(image: Image.Image) -> Image.Image:
    """Pillow's own conversion clips 16-bit and floating-point values, and does not scale them."""
    if image.mode == "F":
        white = 1
    elif image.mode.startswith("I"):
        white = 65535
    else:
        return image
    values = np.asarray(image)
    if not (values.min() >= 0 and values.max() <= white):  # NaN fails too
        raise ValueError(f"its values lie outside 0 to {white}")
    return Image.fromarray((values * (255 / white)).round().astype(np.uint8))
