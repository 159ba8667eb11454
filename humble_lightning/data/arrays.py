"""Image sets that come as arrays."""

from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
from torch import Tensor

from humble_lightning.core.tags import hashes
from humble_lightning.data.images import Images, image_format
from humble_lightning.data.splits import Content, consecutive
from humble_lightning.errors import HumbleError
from humble_lightning.files import existing

MOST_CLASSES = 100_000


class _Part(NamedTuple):
    images: np.ndarray
    labels: np.ndarray


class Digits(Images):
    """scikit-learn's 1,797 handwritten digits of 8×8 pixels (Alpaydin and Kaynak, 1998). Needs no download."""

    def read(self) -> Content:
        """Returns the digits, with their values of 0 to 16 scaled to bytes."""
        from sklearn.datasets import load_digits

        digits = load_digits()
        images = (digits.images * 255 / 16).round().astype(np.uint8)
        return _content({"train": _Part(images, digits.target)}, names=None, source="digits")


class Scraps(Images):
    """Grey 8×8 scraps of scikit-learn's two sample photos: inputs that are no digits, with no download."""

    def read(self) -> Content:
        """Returns 240 scraps of each photo, labelled by their photo."""
        from sklearn.datasets import load_sample_images

        photos = np.stack(load_sample_images().images)
        grey = photos[:, :384, :640].mean(3)
        # Each photo is 12 by 20 scraps, and each pixel of a scrap is the mean of 4 by 4 of the photo's.
        grid = grey.reshape(2, 12, 8, 4, 20, 8, 4).mean((3, 6))
        scraps = grid.transpose(0, 1, 3, 2, 4).reshape(-1, 8, 8).astype(np.uint8)
        labels = np.arange(2).repeat(12 * 20)
        return _content({"train": _Part(scraps, labels)}, names=["china", "flower"], source="scraps")


class NPZ(Images):
    """An ``.npz`` file with MedMNIST's keys.

    Args:
        path: It holds uint8 ``train_images`` and ``train_labels``, perhaps the same for ``val`` and ``test``, and
            perhaps ``class_names``. ``train_groups`` and so on mark the rows of one sample, which share a split, and
            ``train_slices`` those that get figures of their own.
    """

    def __init__(self, path: str | Path, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.path = existing(path, "data file")

    def read(self) -> Content:
        """Returns the file's images, with its own ``val`` and ``test`` parts kept apart."""
        arrays = read_npz(self.path)
        parts = {}
        for part in ("train", "val", "test"):
            if part != "train" and f"{part}_images" not in arrays:
                continue
            for key in (f"{part}_images", f"{part}_labels"):
                if key not in arrays:
                    raise HumbleError(f"{self.path} lacks the array {key}. It has {list(arrays)}.")
            parts[part] = _Part(arrays[f"{part}_images"], arrays[f"{part}_labels"])
        names = None
        if "class_names" in arrays:
            names = arrays["class_names"].astype(str).tolist()
        content = _content(parts, names, source=str(self.path.resolve()))
        content.keys = hashes(image.tobytes() for image in content.inputs.numpy())[:, None]
        for tag in ("groups", "slices"):
            if any(f"{part}_{tag}" in arrays for part in parts):
                columns = [arrays.get(f"{part}_{tag}", np.empty(0)).reshape(-1) for part in parts]
                if list(map(len, columns)) != [len(part.labels) for part in parts.values()]:
                    raise HumbleError(f"{self.path} needs an entry of {tag} for each image of each part, or none.")
                content.tags[tag] = np.concatenate(columns)
        # A file with its own test part, split by numbers of rows, is a standard set such as CIFAR-10.
        counts_rows = any(isinstance(size, int) and size > 0 for size in self.sizes.values())
        content.is_fixed = "test" in parts and counts_rows
        return content


class Downloaded(Images):
    """A data set that torchvision fetches.

    Args:
        download_to: The folder that keeps it.
    """

    torchvision_name: ClassVar[str]

    def __init__(self, download_to: str | Path = "data", **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.download_to = Path(download_to).expanduser()

    def prepare_data(self) -> None:
        """Downloads the data. Lightning calls this in one process of each machine."""
        self.content  # noqa: B018

    def read(self) -> Content:
        """Returns the standard training and test parts, downloading them if need be."""
        from torchvision import datasets

        fetch = getattr(datasets, self.torchvision_name)
        try:
            train = fetch(self.download_to, train=True, download=True)
            test = fetch(self.download_to, train=False, download=True)
        except (OSError, RuntimeError) as error:
            raise HumbleError(
                f"{self.torchvision_name} is not in {self.download_to}, and downloading failed: {error}"
            ) from error
        parts = {
            "train": _Part(np.asarray(train.data), np.asarray(train.targets)),
            "test": _Part(np.asarray(test.data), np.asarray(test.targets)),
        }
        return _content(parts, list(train.classes), source=self.torchvision_name)


class CIFAR10(Downloaded):
    """CIFAR-10 (Krizhevsky, 2009)."""

    torchvision_name = "CIFAR10"


class CIFAR100(Downloaded):
    """CIFAR-100 (Krizhevsky, 2009), whose images are unfamiliar to a CIFAR-10 model."""

    torchvision_name = "CIFAR100"


class FashionMNIST(Downloaded):
    """Fashion-MNIST (Xiao et al., 2017)."""

    torchvision_name = "FashionMNIST"


def read_npz(path: Path) -> dict[str, np.ndarray]:
    """Returns an ``.npz`` file's arrays by name. It never unpickles."""
    try:
        with np.load(path, allow_pickle=False) as arrays:
            return dict(arrays)
    except Exception as error:  # a damaged file fails with whichever error its bytes happen to cause
        raise HumbleError(
            f"{path} is not a readable .npz file of plain arrays. Python objects are never loaded."
        ) from error


def byte_images(images: np.ndarray, what: str) -> Tensor:
    """Checks an array of images.

    Args:
        images: uint8 of shape ``(rows, height, width)``, or with a last axis of at most four channels.
        what: Names the array in the error.

    Returns:
        uint8 of shape ``(rows, height, width, channels)``.
    """
    is_grey = images.ndim == 3
    has_channels_last = images.ndim == 4 and images.shape[3] <= 4
    if images.dtype != np.uint8 or not (is_grey or has_channels_last):
        raise HumbleError(
            f"{what} must be uint8 of shape (rows, height, width) or (rows, height, width, channels), not "
            f"{images.dtype} of shape {images.shape}."
        )
    if is_grey:
        images = images[..., None]
    return torch.from_numpy(np.ascontiguousarray(images))


def _content(parts: dict[str, _Part], names: list[str] | None, source: str) -> Content:
    images = [byte_images(part.images, f"{name}_images") for name, part in parts.items()]
    shapes = [tuple(part.shape[1:]) for part in images]
    if len(set(shapes)) > 1:
        raise HumbleError(f"The images of {source} differ in shape: {shapes}.")

    targets = torch.cat([_labels(part, f"{name}_labels") for name, part in parts.items()])
    if not len(targets):
        raise HumbleError(f"{source} holds no images.")
    if not names:
        classes = min(int(targets.max()) + 1, MOST_CLASSES)
        names = [str(label) for label in range(classes)]
    outside = targets[(targets < 0) | (targets >= len(names))]
    if len(outside):
        raise HumbleError(f"{source} has the label {int(outside[0])}, outside its classes 0 to {len(names) - 1}.")

    return Content(
        targets=targets,
        parts=consecutive({name: len(part.images) for name, part in parts.items()}),
        names=names,
        input_format=image_format(*shapes[0]),
        source=source,
        inputs=torch.cat(images),
    )


def _labels(part: _Part, what: str) -> Tensor:
    labels = part.labels.reshape(-1)
    are_whole = labels.dtype.kind in "iubf" and (labels == labels.astype(np.int64)).all()
    if len(labels) != len(part.images) or not are_whole:
        raise HumbleError(f"{what} needs one whole number for each of {len(part.images)} images.")
    return torch.from_numpy(labels.astype(np.int64))
