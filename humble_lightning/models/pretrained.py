"""timm's networks as backbones.

Files name a module's arguments, so building one fetches nothing and reads no weights. Those come when a fit starts,
from a safetensors file, and only if no checkpoint has supplied them.
"""

import json
import re
from dataclasses import dataclass, replace
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from humble_lightning.errors import HumbleError, check_count
from humble_lightning.files import local

HUB_PREFIX = "timm/"
CONFIG = "config.json"
WEIGHTS = "model.safetensors"

# Arguments with which timm would read or fetch something, or return other than one vector for each image.
_REFUSED_ARGUMENT = re.compile(r"pretrained|checkpoint|cache|file|features_only|device|dtype")


@dataclass(frozen=True)
class Layout:
    """All that builds a timm network without its folder, as plain values.

    Attributes:
        source: The hub name or the folder that this describes.
        name: Of the architecture, in timm's own list.
        arguments: What differs from that architecture's defaults.
        classes: The outputs of the classifier in the file of weights, which is left out.
        input_size: The channels, height and width of pretraining.
        fixed_size: Whether it takes no other height and width, as most transformers do.
        mean: With ``std``, the normalisation of pretraining.
        std: See ``mean``.
    """

    source: str
    name: str
    arguments: dict[str, Any]
    classes: int
    input_size: list[int]
    fixed_size: bool
    mean: list[float]
    std: list[float]

    def at_size(self, side: int) -> Layout:
        """Returns the same network of a fixed size, built for squares of this ``side``."""
        if not self.fixed_size:
            raise HumbleError(f"{self.source} takes images of any size, so it has no fixed_size. Set min_size.")
        side = check_count("fixed_size", side)
        arguments = {name: value for name, value in self.arguments.items() if name != "img_size"}
        return replace(self, arguments=arguments, input_size=[self.input_size[0], side, side])


def find_layout(source: str, stored: dict[str, Any] | None) -> Layout:
    """Describes a backbone, with no download.

    Args:
        source: A hub name such as ``timm/resnet18.a1_in1k``, or a folder with ``config.json`` and its weights.
        stored: A ``Layout`` as a file holds it. It stands in for the folder, unless it describes another source.

    Returns:
        The layout.
    """
    if stored is not None and str(stored.get("source")) == source:
        try:
            return Layout(**stored)
        except TypeError as error:
            raise HumbleError(f"The layout of the backbone {source} is damaged ({error}).") from error
    if local(source).is_dir():
        return _from_folder(source)
    if source.startswith(HUB_PREFIX):
        return _from_registry(source)
    raise HumbleError(
        f"backbone must be 'plain', 'residual', a hub name such as 'timm/resnet18.a1_in1k', or a folder with {CONFIG} "
        f"and {WEIGHTS}, not {source!r}. Download another publisher's timm model into a folder first."
    )


class Pretrained(nn.Module):
    """Resizes normalised images, and maps them to the features that a timm network's classifier would get.

    Args:
        layout: From ``find_layout``.
        min_size: Images whose shorter side is less are enlarged to it. A network of a fixed size gets that size.
    """

    def __init__(self, layout: Layout, min_size: int) -> None:
        super().__init__()
        self.layout = layout
        self.min_size = min_size
        #: Whether the weights are still random.
        self.is_bare = True
        try:
            self.network = _create(layout, num_classes=0)
            with torch.no_grad():
                outputs = self.network.eval()(torch.zeros(1, *layout.input_size))
            _, self.features = outputs.shape
        except HumbleError:
            raise
        except Exception as error:  # timm fails with whichever error a wrong argument happens to cause
            raise HumbleError(f"Cannot build the backbone {layout.source} ({_cause(error)}).") from error
        self.network.train()

    def forward(self, images: Tensor) -> Tensor:
        """Returns ``(rows, features)`` for images of shape ``(rows, channels, height, width)``."""
        height, width = images.shape[2:]
        size = self._size_for(height, width)
        if size != (height, width):
            shrinks = size[0] < height or size[1] < width
            images = F.interpolate(images, size, mode="bilinear", antialias=shrinks)
        return self.network(images)

    def load_weights(self) -> None:
        """Reads or downloads the pretrained weights, unless some weights have been loaded before."""
        if not self.is_bare:
            return
        file = _weights_file(self.layout.source)
        overlay = {"file": str(file), "custom_load": False, "num_classes": self.layout.classes}
        try:
            # With its classifier, since timm checks a file's keys only then. It also renames those of older files.
            with torch.random.fork_rng(devices=[]):
                whole = _create(self.layout, overlay, num_classes=self.layout.classes)
        except Exception as error:  # safetensors and timm have errors of their own
            raise HumbleError(f"{file} is damaged, or is no {self.layout.name} ({_cause(error)}).") from error
        # Not strict: the classifier is gone, and a method may have added weights of its own.
        self.network.load_state_dict(whole.state_dict(), strict=False)
        self.is_bare = False

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any) -> None:
        if any(name.startswith(prefix) for name in state_dict):
            self.is_bare = False
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)

    def _size_for(self, height: int, width: int) -> tuple[int, int]:
        if self.layout.fixed_size:
            return self.layout.input_size[1], self.layout.input_size[2]
        shorter = min(height, width)
        if shorter >= self.min_size:
            return height, width
        return height * self.min_size // shorter, width * self.min_size // shorter


def _timm() -> ModuleType:
    try:
        import timm
    except ImportError as error:
        raise HumbleError("A pretrained backbone needs timm: pip install 'humble-lightning[pretrained]'.") from error
    return timm


def _create(layout: Layout, overlay: dict[str, Any] | None = None, *, num_classes: int) -> nn.Module:
    """One of the architectures that timm itself lists. With an ``overlay`` it has the weights of that one's file."""
    timm = _timm()
    if not (layout.name.isidentifier() and timm.is_model(layout.name)):
        raise HumbleError(f"{layout.source} is a {layout.name!r}, which timm {timm.__version__} does not have.")
    for name, value in layout.arguments.items():
        if _REFUSED_ARGUMENT.search(name) or not _is_simple(value):
            raise HumbleError(f"{layout.source} sets {name}={value!r}, which no backbone may.")
    arguments = layout.arguments | {"num_classes": num_classes, "in_chans": layout.input_size[0]}
    inputs = {"input_size": tuple(layout.input_size), "fixed_input_size": layout.fixed_size}
    return timm.create_model(
        layout.name, pretrained=overlay is not None, pretrained_cfg_overlay=inputs | (overlay or {}), **arguments
    )


def _is_simple(value: Any) -> bool:
    """A text may be a word such as ``gelu``, and so no path, address or dotted name."""
    if isinstance(value, list | tuple):
        return all(map(_is_simple, value))
    if isinstance(value, str):
        return not value or value.isidentifier()
    return value is None or isinstance(value, int | float)


def _from_registry(source: str) -> Layout:
    timm = _timm()
    name = source.removeprefix(HUB_PREFIX)
    architecture = name.partition(".")[0]
    known = timm.list_pretrained()
    if name not in known:
        message = f"timm {timm.__version__} has no pretrained {name!r}, and there is no folder {source}."
        if similar := [HUB_PREFIX + each for each in known if each.startswith(f"{architecture}.")]:
            message += f" It has {', '.join(similar)}."
        raise HumbleError(message)
    return _layout(source, {"architecture": architecture, "pretrained_cfg": vars(timm.get_pretrained_cfg(name))})


def _from_folder(source: str) -> Layout:
    folder = local(source)
    for name in (CONFIG, WEIGHTS):
        if not (folder / name).is_file():
            raise HumbleError(f"The backbone's folder {folder} has no {name}. It needs {CONFIG} and {WEIGHTS}.")
    try:
        return _layout(source, json.loads((folder / CONFIG).read_bytes()))
    except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
        raise HumbleError(f"{folder / CONFIG} is not the config of a timm model ({_cause(error)}).") from error


def _layout(source: str, config: dict[str, Any]) -> Layout:
    pretraining = config.get("pretrained_cfg", config)  # older configs are flat
    return Layout(
        source=source,
        name=str(config["architecture"]),
        arguments=dict(config.get("model_args") or {}),
        classes=int((pretraining | config)["num_classes"]),
        input_size=[int(length) for length in pretraining["input_size"]],
        fixed_size=bool(pretraining.get("fixed_input_size")),
        mean=[float(value) for value in pretraining["mean"]],
        std=[float(value) for value in pretraining["std"]],
    )


def _weights_file(source: str) -> Path:
    if local(source).is_dir():
        _from_folder(source)  # refuses one without the weights
        return local(source) / WEIGHTS
    if not source.startswith(HUB_PREFIX):
        raise HumbleError(f"The backbone's folder {source} does not exist, and a new fit needs its weights.")
    _from_registry(source)  # a stored layout has not been through this check
    import huggingface_hub  # timm brings it

    try:
        return Path(huggingface_hub.hf_hub_download(source, WEIGHTS))
    except Exception as error:  # the hub's client passes on those of its HTTP library too
        raise HumbleError(
            f"Cannot download {source} ({_cause(error)}). Put its {CONFIG} and {WEIGHTS} in a folder, and name that."
        ) from error


def _cause(error: Exception) -> str:
    """A mismatch of weights lists every key."""
    return f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"
