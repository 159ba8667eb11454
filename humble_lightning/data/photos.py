"""Image files as people have them."""

import os
import unicodedata
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor

# Pillow reads more, but these are the endings of pictures. It reads HEIC only with a plug-in, and says so otherwise.
ENDINGS = frozenset(".jpg .jpeg .jpe .jfif .png .bmp .gif .tif .tiff .webp .ppm .pgm .pbm .avif .heic .heif".split())  # noqa: SIM905
FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "PPM", "AVIF", "HEIF")


def is_stray(name: str) -> bool:
    return name.startswith(".") or name in ("__MACOSX", "@eaDir")


def normal(name: str) -> str:
    """macOS spells an accent as two characters, and others as one."""
    return unicodedata.normalize("NFC", name)


def image_files(folder: Path) -> list[str]:
    """The paths of all images below ``folder``, sorted."""
    found = []
    for parent, folders, files in os.walk(folder, followlinks=True):
        folders[:] = [name for name in folders if not is_stray(name)]
        wanted = (name for name in files if not is_stray(name) and name[name.rfind(".") :].lower() in ENDINGS)
        found += [f"{parent}{os.sep}{name}" for name in wanted]
    return sorted(found, key=normal)


def read_photo(path: str, size: Sequence[int], channels: int) -> np.ndarray:
    """Upright, on white where it is transparent, and resized whole, so that nothing at the edges is lost."""
    with Image.open(path, formats=[name for name in FORMATS if name in Image.registered_extensions().values()]) as file:
        file.draft(None, (2 * max(size),) * 2)  # JPEG decodes much faster at a reduced size
        image: Any = ImageOps.exif_transpose(file)
        if image.mode.startswith("I") or image.mode == "F":
            values, top = np.asarray(image), 1 if image.mode == "F" else 65535
            if not (values.min() >= 0 and values.max() <= top):
                raise ValueError(f"its values lie outside 0 to {top}")
            image = Image.fromarray((values * (255 / top)).round().astype(np.uint8))
        if image.has_transparency_data:
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
        image = image.convert("L" if channels == 1 else "RGB").resize((size[1], size[0]), Image.Resampling.BILINEAR)
    return np.asarray(image).reshape(*size, channels)


def read_photos(paths: Sequence[str], size: Sequence[int], channels: int) -> tuple[Tensor, list[str]]:
    """The images as bytes, and for each why it could not be read, if so."""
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
        return torch.from_numpy(images), list(pool.map(read, range(len(paths))))
