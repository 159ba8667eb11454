"""What batches and results usually look like. These apply where neither the user nor the step says otherwise."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from humble_lightning.core.signatures import Signature
from humble_lightning.core.trees import Inputs, fields_of, tensors_in
from humble_lightning.errors import HumbleError

TARGET_KEYS = ("label", "labels", "target", "targets", "y", "Y", "class")
INPUT_KEYS = ("image", "images", "img", "pixel_values", "x", "input", "inputs", "features", "data")
OUTPUT_KEYS = ("logits", "probs", "mean", "out", "output", "pred", "preds")


def has_forward(module: nn.Module) -> bool:
    """Whether the module's class defines ``forward``, which torch and Lightning leave to it."""
    return not type(module).forward.__module__.endswith((".core.module", "nn.modules.module"))


def usual_callee(module: nn.Module) -> nn.Module:
    """The module itself, or without a ``forward`` its one child network."""
    if has_forward(module):
        return module
    networks = [child for child in module.children() if next(child.parameters(), None) is not None]
    if len(networks) != 1:
        raise HumbleError(
            f"{type(module).__name__} has no forward(). Name what to call with `adapter=Adapter(forward=...)`."
        )
    return networks[0]


def usual_target_key(batch: Any, signature: Signature, input_keys: list[Any]) -> Any:
    """A field with a usual name; in a tuple, the first position after the inputs. ``None`` if there is neither."""
    fields = fields_of(batch)
    named = [key for key in TARGET_KEYS if isinstance(fields.get(key), Tensor)]
    if len(named) == 1:
        return named[0]
    if not isinstance(batch, tuple | list):
        if named:
            raise HumbleError(f"The target could be any of {named}. Name it with `adapter=Adapter(target=...)`.")
        return None
    if input_keys and all(isinstance(key, int) for key in input_keys):
        return next((position for position in range(len(batch)) if position not in input_keys), None)
    return max(1, len(signature.required)) if isinstance(batch[0], Tensor) else 1


def usual_inputs(batch: Any, signature: Signature, target_key: Any) -> Inputs:
    """A tuple's first entries, or the fields that the network's parameters are named after."""
    if isinstance(batch, tuple | list):
        several = len(signature.required) > 1 and isinstance(batch[0], Tensor)
        return tuple(batch[: len(signature.required)]) if several else batch[0]
    rest = {key: value for key, value in fields_of(batch).items() if key != target_key and tensors_in(value)}
    named = {key: value for key, value in rest.items() if key in signature.names}
    complete = set(signature.required) <= named.keys()
    is_mapping = isinstance(batch, Mapping)
    if len(signature.required) == 1 and signature.required[0] in ("batch", "data", "graph") and not is_mapping:
        return batch
    if signature.names[:1] == ("batch",) or (signature.open_ended and complete):
        return rest
    if named and complete:
        only_first = list(named) == [signature.names[0]]
        return named[signature.names[0]] if only_first else named
    candidates = [key for key in INPUT_KEYS if key in rest] or list(rest)
    if len(candidates) != 1 or len(signature.required) > 1:
        raise HumbleError(
            f"Cannot tell which of the entries {list(fields_of(batch))} of the batch, a {type(batch).__name__}, are "
            "the inputs. Name them with `adapter=Adapter(inputs=..., target=...)`."
        )
    return rest[candidates[0]]


def usual_output(result: Any) -> Tensor:
    """The result itself, its part with a usual name, or a tuple's first part."""
    if isinstance(result, Tensor):
        return result
    for key in OUTPUT_KEYS:
        value = result.get(key) if isinstance(result, Mapping) else getattr(result, key, None)
        if isinstance(value, Tensor):
            return value
    if isinstance(result, tuple | list):
        parts = [part for part in result if isinstance(part, Tensor) and part.ndim]
        widths = [part.shape[1] for part in parts if part.ndim == 2]
        # Features are wider than logits, so a wide first part may well not be the prediction.
        if parts and all(parts[0].shape[1:].numel() <= width for width in widths):
            return parts[0]
    raise HumbleError(
        f"Cannot tell which part of the module's {type(result).__name__} result is its prediction. Name it with "
        "`adapter=Adapter(output=...)`."
    )


def unread_rows(batch: Any) -> Tensor | None:
    """Which rows of a batch from a user's file stand for an image or a cell that could not be read."""
    if not (isinstance(batch, Mapping) and "problem" in batch):
        return None
    has_problem = torch.tensor(list(map(bool, batch["problem"])))
    return has_problem & ~batch["far"].cpu() if "far" in batch else has_problem
