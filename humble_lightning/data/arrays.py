"""Image sets that come as arrays."""

import zipfile
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from humble_lightning.data.images import Images, image_format
from humble_lightning.data.splits import Content, consecutive
from humble_lightning.errors import HumbleError
from humble_lightning.files import existing

MOST_CLASSES = 100_000


class Digits(Images):
    """scikit-learn's 1,797 handwritten digits of 8×8 pixels (Alpaydin and Kaynak, 1998). Needs no download."""

    def read(self) -> Content:
        from sklearn.datasets import load_digits

        digits = load_digits()
        return _content({"train": ((digits.images * 255 / 16).round().astype(np.uint8), digits.target)}, None, "digits")


class Scraps(Images):
    """Grey 8×8 scraps of scikit-learn's two sample photos: inputs that are no digits, with no download."""

    def read(self) -> Content:
        from sklearn.datasets import load_sample_images

        photos = np.stack(load_sample_images().images)[:, :384, :640].mean(3)
        scraps = photos.reshape(2, 12, 8, 4, 20, 8, 4).mean((3, 6)).transpose(0, 1, 3, 2, 4).reshape(-1, 8, 8)
        labels = np.arange(len(scraps)) // (len(scraps) // 2)
        return _content({"train": (scraps.astype(np.uint8), labels)}, ["china", "flower"], "scraps")


class NPZ(Images):
    """An ``.npz`` file with MedMNIST's keys.

    Args:
        path: It holds uint8 ``train_images`` and ``train_labels``, perhaps the same for ``val`` and ``test``, and
            perhaps ``class_names``.
    """

    def __init__(self, path: str | Path, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.path = existing(path, "data file")

    def read(self) -> Content:
        arrays = read_npz(self.path)
        parts = [part for part in ("train", "val", "test") if part == "train" or f"{part}_images" in arrays]
        for key in (f"{part}_{kind}" for part in parts for kind in ("images", "labels")):
            if key not in arrays:
                raise HumbleError(f"{self.path} lacks the array {key}. It has {list(arrays)}.")
        names = arrays["class_names"].astype(str).tolist() if "class_names" in arrays else None
        pairs = {part: (arrays[f"{part}_images"], arrays[f"{part}_labels"]) for part in parts}
        return _content(pairs, names, str(self.path.resolve()))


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
        self.content  # noqa: B018

    def read(self) -> Content:
        from torchvision import datasets

        fetch = getattr(datasets, self.torchvision_name)
        try:
            parts = {part: fetch(self.download_to, part == "train", download=True) for part in ("train", "test")}
        except (OSError, RuntimeError) as error:
            raise HumbleError(
                f"{self.torchvision_name} is not in {self.download_to}, and downloading failed: {error}"
            ) from error
        pairs = {part: (np.asarray(each.data), np.asarray(each.targets)) for part, each in parts.items()}
        return _content(pairs, list(parts["train"].classes), self.torchvision_name)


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
    try:
        with np.load(path, allow_pickle=False) as arrays:
            return dict(arrays)
    except (ValueError, OSError, EOFError, TypeError, zipfile.BadZipFile) as error:
        raise HumbleError(
            f"{path} is not a readable .npz file of plain arrays. Python objects are never loaded."
        ) from error


def byte_images(images: np.ndarray, what: str) -> Tensor:
    if images.dtype != np.uint8 or images.ndim not in (3, 4) or (images.ndim == 4 and images.shape[3] > 4):
        raise HumbleError(
            f"{what} must be uint8 of shape (rows, height, width) or (rows, height, width, channels), not "
            f"{images.dtype} of shape {images.shape}."
        )
    return torch.from_numpy(np.ascontiguousarray(images if images.ndim == 4 else images[..., None]))


def _content(pairs: dict[str, tuple[np.ndarray, np.ndarray]], names: list[str] | None, source: str) -> Content:
    images = [byte_images(array, f"{part}_images") for part, (array, _) in pairs.items()]
    if len({part.shape[1:] for part in images}) > 1:
        raise HumbleError(f"The images of {source} differ in shape: {[tuple(part.shape[1:]) for part in images]}.")
    for part, (array, labels) in pairs.items():
        if labels.size != len(array) or labels.dtype.kind not in "iubf" or (labels != labels.astype(np.int64)).any():
            raise HumbleError(f"{part}_labels needs one whole number for each of {len(array)} images.")
    targets = torch.from_numpy(np.concatenate([labels.reshape(-1) for _, labels in pairs.values()]).astype(np.int64))
    classes = len(names) if names else min(int(targets.max()) + 1, MOST_CLASSES)
    if (outside := targets[(targets < 0) | (targets >= classes)]).numel():
        raise HumbleError(f"{source} has the label {int(outside[0])}, outside its classes 0 to {classes - 1}.")
    parts = consecutive({part: len(array) for part, (array, _) in pairs.items()})
    names = names or [str(label) for label in range(classes)]
    return Content(targets, parts, names, image_format(*images[0].shape[1:]), source, torch.cat(images))
