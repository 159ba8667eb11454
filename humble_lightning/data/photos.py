"""Image files as people have them."""

import os
import unicodedata
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import torch
from PIL import ExifTags, Image
from torch import Tensor

from humble_lightning.errors import HumbleError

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
#: What turns a picture upright, by its EXIF orientation.
TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


def is_stray(name: str) -> bool:
    """Returns whether a file or folder of this name is hidden, or left by an archiver or a file server."""
    return name.startswith(".") or name in ("__MACOSX", "@eaDir")


def has_image_ending(name: str) -> bool:
    """Returns whether a file's name ends as a picture's does, in any letter case."""
    return name.lower().endswith(ENDINGS)


def normalise_name(name: str) -> str:
    """Returns one spelling of a name, since macOS writes an accent as two characters, and others as one."""
    return unicodedata.normalize("NFC", name)


def leads_back(folder: Path) -> bool:
    """Returns whether ``folder`` is a link to a folder that it lies in."""
    if not folder.is_symlink():
        return False
    target = folder.resolve()
    places = [folder.parent.resolve(), Path(os.path.normpath(folder.parent.absolute()))]
    return any(place.is_relative_to(target) for place in places)


def image_files(folder: Path) -> list[str]:
    """Returns the paths of all images below ``folder``, sorted. They are text, which is far cheaper than ``Path``.

    Links are followed, and a folder that several paths lead to is listed once.
    """

    def refuse(error: OSError) -> None:
        raise HumbleError(f"Cannot list the folder {error.filename}: {error.strerror}.") from error

    found = []
    visited = set()
    for parent, folders, files in os.walk(folder, onerror=refuse, followlinks=True):
        real_parent = os.path.realpath(parent)
        if real_parent in visited:
            folders.clear()
            continue
        visited.add(real_parent)
        kept = [Path(parent, name) for name in sorted(folders) if not is_stray(name)]
        folders[:] = [path.name for path in sorted(kept, key=Path.is_symlink) if not leads_back(path)]
        found += [f"{parent}{os.sep}{name}" for name in files if has_image_ending(name) and not is_stray(name)]
    return sorted(found, key=normalise_name)


def read_photo(path: str, size: Sequence[int], channels: int, white: int | None = None) -> np.ndarray:
    """Reads an image upright, on white where it is transparent, and resized whole, so that no edge is lost.

    Args:
        path: The file.
        size: The height and width to resize to.
        channels: 3 for colour, 1 for grey.
        white: The value of white in a file of more than 8 bits.

    Returns:
        uint8 of shape ``(height, width, channels)``.
    """
    height, width = size
    installed = Image.registered_extensions().values()
    formats = [name for name in ENDINGS_BY_FORMAT if name in installed]
    with Image.open(path, formats=formats) as file:
        least_side = 2 * max(size)
        file.draft(None, (least_side, least_side))  # JPEG decodes much faster at a reduced size
        image = _in_eight_bits(_upright(file), white)
        if image.has_transparency_data:
            background = Image.new("RGBA", image.size, "white")
            image = Image.alpha_composite(background, image.convert("RGBA"))
        image = image.convert("L" if channels == 1 else "RGB")
        image = image.resize((width, height), Image.Resampling.BILINEAR)
    return np.asarray(image).reshape(height, width, channels)


def read_photos(
    paths: Sequence[str], size: Sequence[int], channels: int, white: int | None = None
) -> tuple[Tensor, list[str]]:
    """Reads images in threads, as ``read_photo`` does.

    Returns:
        uint8 of shape ``(rows, height, width, channels)``, and for each row why it could not be read, or an empty
        text. A row that could not be read is black.
    """
    images = np.zeros((len(paths), *size, channels), dtype=np.uint8)

    def read(row: int) -> str:
        try:
            images[row] = read_photo(paths[row], size, channels, white)
        except Image.UnidentifiedImageError:
            return "not an image in a known format"
        except Image.DecompressionBombError:
            return f"it has more than the limit of {2 * (Image.MAX_IMAGE_PIXELS or 0):,} pixels: save a smaller copy"
        except Exception as error:  # a damaged file fails with whichever error its bytes happen to cause
            return str(error) or type(error).__name__
        return ""

    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        problems = list(pool.map(read, range(len(paths))))
    return torch.from_numpy(images), problems


def _upright(image: Image.Image) -> Image.Image:
    """Pillow's ``exif_transpose`` also writes the other tags back, and fails on a malformed one."""
    image.load()  # which turns a TIFF, and removes its tag
    try:
        turn = TURNS.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    except Exception:  # damaged tags fail with whichever error their bytes happen to cause
        return image
    if turn is None:
        return image
    return image.transpose(turn)


def _in_eight_bits(image: Image.Image, white: int | None) -> Image.Image:
    """Pillow's own conversion clips 16-bit and floating-point values, and does not scale them."""
    if image.mode != "F" and not image.mode.startswith("I"):
        return image
    values = np.asarray(image)
    if white is None:
        white = 1 if image.mode == "F" else 65535
        if image.mode != "F" and 0 < values.max() <= 255:
            raise ValueError(
                "it is a 16-bit file with only 8-bit values, which would read as black: save it with 8 bits, "
                "or train with white=255, or with white=65535 if it is that dark"
            )
    if not (values.min() >= 0 and values.max() <= white):  # NaN fails too
        raise ValueError(f"its values lie outside 0 to {white}")
    return Image.fromarray((values * (255 / white)).round().astype(np.uint8))
