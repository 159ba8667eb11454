"""Which positions of a batch of sequences are padding, so that nothing depends on its side, length or value."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from humble_lightning.core.trees import Inputs, named_tensors


class Padding(NamedTuple):
    """A position is padding where the ``(rows, length)`` input called ``name`` has ``value``."""

    name: str
    value: int

    def real(self, inputs: Inputs) -> Tensor | None:
        """``(rows, length)`` booleans, or ``None`` if the inputs lack that tensor."""
        marks = named_tensors(inputs).get(self.name)
        return None if marks is None or marks.ndim != 2 else marks != self.value


def leading_padding(real: Tensor) -> Tensor:
    """How many positions come before each row's first real one, as ``(rows, 1)``."""
    return (real.long().cumsum(1) == 0).sum(1, keepdim=True)


def without_padding(tensor: Tensor, real: Tensor) -> Tensor:
    """Each row moved to the left, with zeros for its padding. A tensor without positions is returned as it is."""
    if tensor.shape[:2] != real.shape:
        return tensor
    length = real.shape[1]
    trailing = [1] * (tensor.ndim - 2)
    places = (torch.arange(length, device=real.device) + leading_padding(real)) % length
    blanked = tensor.masked_fill(~real.reshape(*real.shape, *trailing), 0)
    return blanked.take_along_dim(places.reshape(*places.shape, *trailing), dim=1)


def find_padding(module: nn.Module, inputs: Inputs, parameters: Sequence[str]) -> Padding | None:
    """From an input that is called a mask, else the embedding's padding index, else runs of one token at an end.

    ``parameters`` are the names of the network's, by which positional inputs go.
    """
    tensors = named_tensors(inputs)
    aliases = {} if isinstance(inputs, Mapping) else {f"input_{place}": name for place, name in enumerate(parameters)}
    grids = {name: tensor for name, tensor in tensors.items() if tensor.ndim == 2}
    masks = [name for name in grids if "mask" in aliases.get(name, name).lower()]
    contents = [tensor for name, tensor in tensors.items() if name not in masks and tensor.ndim >= 2]
    for name in masks:
        alike = [tensor for tensor in contents if tensor.shape[:2] == grids[name].shape]
        for value in (0, 1):
            if alike and _could_be_padding(grids[name] == value, alike[0]):
                return Padding(name, value)
    tokens = next((name for name, grid in grids.items() if name not in masks and _holds_tokens(grid)), None)
    if tokens is None:
        return None
    token = _declared_token(module)
    token = _evident_token(grids[tokens]) if token is None else token
    return None if token is None else Padding(tokens, token)


def _holds_tokens(grid: Tensor) -> bool:
    return grid.dtype in (torch.int32, torch.int64)


def _could_be_padding(marked: Tensor, content: Tensor) -> bool:
    """Padding leaves each row one unbroken run of real positions, and is the same everywhere."""
    real = (~marked).long()
    runs = (real.diff(dim=1, prepend=real.new_zeros(len(real), 1)) == 1).sum(1)
    filling = content[marked]
    return bool((runs == 1).all() and (filling == filling[:1]).all())


def _declared_token(module: nn.Module) -> int | None:
    indices = (layer.padding_idx for layer in module.modules() if isinstance(layer, nn.Embedding | nn.EmbeddingBag))
    return next((index for index in indices if index is not None), None)


def _evident_token(tokens: Tensor) -> int | None:
    """One that occurs at the rows' ends alone, in runs of several lengths."""
    for value in tokens[:, [0, -1]].unique().tolist():
        marked = tokens == value
        if len(marked.sum(1).unique()) > 2 and _could_be_padding(marked, tokens):
            return value
    return None
