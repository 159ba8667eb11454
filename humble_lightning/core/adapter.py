"""How a batch becomes inputs and a target, how the module is called, and which part of its answer counts."""

import functools
import inspect
import operator
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from humble_lightning.core.inputs import Inputs, named_tensors
from humble_lightning.errors import HumbleError

Key = str | int

TARGET_KEYS = ("label", "labels", "target", "targets", "y", "class")
INPUT_KEYS = ("image", "images", "img", "pixel_values", "x", "input", "inputs", "features", "data")
OUTPUT_KEYS = ("logits", "probs", "mean", "out", "output", "pred", "preds")


@dataclass(frozen=True)
class Adapter:
    """Describes a project whose batches or outputs are unusual. What is left unset is worked out.

    Args:
        inputs: The batch's key or position that holds the input, a list of several, or a function of the batch.
        target: The batch's key or position that holds the target, or a function of the batch.
        forward: The name of the submodule or method to call, or a function of ``(module, inputs)``.
        output: The key, position or attribute of the result to use, or a function of the result.
        check: Whether to confirm that the module's own step feeds the network what this adapter does.
    """

    inputs: Key | list[Key] | Callable[[Any], Inputs] | None = None
    target: Key | Callable[[Any], Tensor] | None = None
    forward: str | Callable[[nn.Module, Inputs], Any] | None = None
    output: Key | Callable[[Any], Any] | None = None
    check: bool = True

    def split(self, batch: Any, module: nn.Module) -> tuple[Inputs, Tensor | None]:
        """The target is ``None`` where the batch has none, as in prediction."""
        if isinstance(batch, Tensor):
            inputs = self.inputs(batch) if callable(self.inputs) else batch
            return inputs, self.target(batch) if callable(self.target) else None
        if not callable(self.inputs) and not isinstance(batch, Mapping | tuple | list):
            raise HumbleError(
                f"A batch of type {type(batch).__name__} needs `adapter=Adapter(inputs=..., target=...)`."
            )
        signature = _Signature(("x",), ("x",), False) if callable(self.forward) else _signature(self._callee(module))
        target_key = self._target_key(batch, signature)
        target: Tensor | None
        if callable(self.target):
            target = self.target(batch)
        else:
            present = target_key in batch if isinstance(batch, Mapping) else _has_position(batch, target_key)
            target = batch[target_key] if present else None
        return self._inputs(batch, signature, target_key), target

    def call(self, module: nn.Module, inputs: Inputs, paired: bool = False) -> Tensor:
        """``paired`` outputs are a mean and a spread, which come back side by side in one tensor."""
        result = self.forward(module, inputs) if callable(self.forward) else _invoke(self._callee(module), inputs)
        if callable(self.output):
            result = self.output(result)
        elif self.output is not None:
            indexed = isinstance(result, Mapping) or isinstance(self.output, int)
            result = result[self.output] if indexed else getattr(result, str(self.output))
        if paired and isinstance(result, tuple | list) and len(result) == 2:
            return torch.cat([part.reshape(part.shape[0], -1) for part in result], dim=1)
        return _main_output(result)

    def _callee(self, module: nn.Module) -> Any:
        if isinstance(self.forward, str):
            try:
                return operator.attrgetter(self.forward)(module)
            except AttributeError:
                raise HumbleError(f"The adapter calls {self.forward!r}, which {type(module).__name__} lacks.") from None
        if not type(module).forward.__module__.endswith(("pytorch.core.module", "nn.modules.module")):
            return module
        networks = [child for child in module.children() if next(child.parameters(), None) is not None]
        if len(networks) != 1:
            raise HumbleError(
                f"{type(module).__name__} has no forward(). Name what to call with `adapter=Adapter(forward=...)`."
            )
        return networks[0]

    def _target_key(self, batch: Any, signature: "_Signature") -> Any:
        if self.target is not None:
            return self.target
        if isinstance(batch, Mapping):
            found = [key for key in TARGET_KEYS if isinstance(batch.get(key), Tensor)]
            if len(found) > 1:
                raise HumbleError(f"The target could be any of {found}. Name it with `adapter=Adapter(target=...)`.")
            return found[0] if found else None
        if not isinstance(batch, tuple | list):
            return None
        positions = self.inputs if isinstance(self.inputs, list) else [self.inputs]
        if all(isinstance(position, int) for position in positions):
            return next((position for position in range(len(batch)) if position not in positions), None)
        return max(1, len(signature.required)) if isinstance(batch[0], Tensor) else 1

    def _inputs(self, batch: Any, signature: "_Signature", target_key: Any) -> Inputs:
        if callable(self.inputs):
            return self.inputs(batch)
        if self.inputs is not None:
            try:
                if isinstance(self.inputs, list):
                    return tuple(batch[key] for key in self.inputs)
                return batch[self.inputs]
            except (KeyError, IndexError, TypeError):
                raise HumbleError(f"The adapter asks for {self.inputs!r}, which the batch lacks.") from None
        if not isinstance(batch, Mapping):
            several = len(signature.required) > 1 and isinstance(batch[0], Tensor)
            return tuple(batch[: len(signature.required)]) if several else batch[0]
        rest = {key: value for key, value in batch.items() if key != target_key and named_tensors(value)}
        named = {key: value for key, value in rest.items() if key in signature.names}
        if signature.names[:1] == ("batch",) or (signature.open_ended and set(signature.required) <= named.keys()):
            return rest
        if named and set(signature.required) <= named.keys():
            return named[signature.names[0]] if list(named) == [signature.names[0]] else named
        candidates = [key for key in INPUT_KEYS if key in rest] or list(rest)
        if len(candidates) != 1 or len(signature.required) > 1:
            raise HumbleError(
                f"Cannot tell which of the batch's entries {list(batch)} are the inputs. Name them with "
                "`adapter=Adapter(inputs=..., target=...)`."
            )
        return rest[candidates[0]]


def as_adapter(adapter: Adapter | Callable[[Any], tuple[Inputs, Tensor]] | None) -> Adapter:
    """Takes a plain function as one from a batch to ``(inputs, target)``."""
    if adapter is None or isinstance(adapter, Adapter):
        return adapter or Adapter()
    return Adapter(inputs=functools.partial(_part, adapter, 0), target=functools.partial(_part, adapter, 1))


def _part(function: Callable[[Any], Any], index: int, batch: Any) -> Any:
    return function(batch)[index]


def _has_position(batch: Any, position: Any) -> bool:
    return isinstance(position, int) and -len(batch) <= position < len(batch)


@dataclass(frozen=True)
class _Signature:
    names: tuple[str, ...]
    required: tuple[str, ...]
    open_ended: bool


def _signature(callee: Any) -> _Signature:
    callee = getattr(callee, "_orig_mod", callee)
    return _read_signature(type(callee).forward if isinstance(callee, nn.Module) else callee.__func__)


@functools.lru_cache(maxsize=64)
def _read_signature(method: Callable[..., Any]) -> _Signature:
    parameters = list(inspect.signature(method).parameters.values())[1:]
    plain = [p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    return _Signature(
        names=tuple(p.name for p in plain),
        required=tuple(p.name for p in plain if p.default is p.empty),
        open_ended=any(p.kind is p.VAR_KEYWORD for p in parameters),
    )


def _invoke(callee: Any, inputs: Inputs) -> Any:
    if isinstance(inputs, Tensor):
        return callee(inputs)
    signature = _signature(callee)
    if isinstance(inputs, Mapping):
        by_name = signature.open_ended or inputs.keys() <= set(signature.names)
        return callee(**inputs) if by_name and set(signature.required) <= inputs.keys() else callee(inputs)
    return callee(inputs) if len(signature.names) == 1 < len(inputs) else callee(*inputs)


def _main_output(result: Any) -> Tensor:
    if isinstance(result, Tensor):
        return result
    for key in OUTPUT_KEYS:
        value = result.get(key) if isinstance(result, Mapping) else getattr(result, key, None)
        if isinstance(value, Tensor):
            return value
    if isinstance(result, tuple | list):
        parts = [part for part in result if isinstance(part, Tensor) and part.ndim]
        # Features are wider than logits, so a wide first part may well not be the prediction.
        if parts and all(parts[0].shape[1:].numel() <= part.shape[1:].numel() for part in parts if part.ndim == 2):
            return parts[0]
    raise HumbleError(
        f"Cannot tell which part of the module's {type(result).__name__} result is its prediction. Name it with "
        "`adapter=Adapter(output=...)`."
    )
