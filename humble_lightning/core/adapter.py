"""How a batch becomes inputs and a target, what is called on them, and which part of its result counts."""

import dataclasses
import functools
import operator
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from humble_lightning.core import conventions
from humble_lightning.core.plain import plain
from humble_lightning.core.signatures import Signature, signature_of
from humble_lightning.core.trees import Inputs, pick
from humble_lightning.errors import HumbleError

#: A key, position or attribute, or a tuple of them for a nested part. ``()`` is the whole.
type Key = str | int | tuple[str | int, ...]

STAGES = ("train", "val", "test")

#: The settings that say how batches are taken apart, which may change with the data. What is called may not.
DATA_SETTINGS = ("inputs", "target", "mask", "groups", "slices")

_ONE_INPUT = Signature(names=("x",), required=("x",), open_ended=False)


@dataclass(frozen=True)
class Adapter:
    """What a project predicts, from what. What is left unset comes from watching its validation or test step.

    In its methods:

    - ``batch`` is one of the project's own, and ``module`` its LightningModule.
    - ``result`` is all that the network returns. ``paired`` outputs are a mean and a spread.

    Args:
        inputs: Where the batch holds the input: a key, a list of keys for positional arguments, a dictionary from
            keywords to keys, or a function of the batch.
        target: Where the batch holds the target: a key, or a function of the batch.
        forward: The name of the submodule or method to call, or a function of ``(module, inputs)``.
        output: The key of the result's part to use, two keys for a mean and a spread, or a function of the result.
        check: Whether to watch the step. If not, what is unset follows the usual conventions.
        options: Further keywords for the call, the same for every batch.
        task: The kind of prediction, such as ``classification``.
        output_kind: What the result's values are, such as ``logits``.
        ignore_index: The target of rows or positions that have no label.
        mask: Where the batch says which rows or positions count, as booleans, as indices of rows, or as the number of
            first rows: a key or a function of the batch. A dictionary gives one for ``train``, ``val`` and ``test``.
        groups: Where the batch says which rows are one sample, such as a patient's: a key or a function of the batch.
        slices: The same, for the parts that get figures of their own, such as sites.
    """

    inputs: Key | list[Key] | dict[str, Key] | Callable[[Any], Any] | None = None
    target: Key | Callable[[Any], Tensor] | None = None
    forward: str | Callable[[nn.Module, Any], Any] | None = None
    output: Key | list[Key] | Callable[[Any], Any] | None = None
    check: bool = True
    options: dict[str, Any] | None = None
    task: str | None = None
    output_kind: str | None = None
    ignore_index: int | None = None
    mask: Key | Callable[[Any], Any] | dict[str, Any] | None = None
    groups: Key | Callable[[Any], Any] | None = None
    slices: Key | Callable[[Any], Any] | None = None

    def __post_init__(self) -> None:
        for name, value in list(vars(self).items()):
            object.__setattr__(self, name, plain(value))
        if isinstance(self.mask, dict) and self.mask.keys() != set(STAGES):
            raise HumbleError(f"The adapter's masks need the keys {list(STAGES)}, and have {list(self.mask)}.")

    def settings(self) -> dict[str, Any]:
        """The fields that are set, by name."""
        return {name: value for name, value in vars(self).items() if value is not None and name != "check"}

    def filled(self, **found: Any) -> Adapter:
        """This adapter, with ``found`` for the fields that it leaves unset."""
        return dataclasses.replace(self, **found | self.settings())

    def split(self, batch: Any, module: nn.Module) -> tuple[Inputs, Tensor | None]:
        """The network's inputs and the target, which is ``None`` where the batch has none."""
        if callable(self.target):
            return self.inputs_of(batch, module), self.target(batch)
        if isinstance(batch, Tensor):
            return self.inputs_of(batch, module), None
        key = self.target_key(batch, module)
        try:
            target = None if key is None else pick(batch, key)
        except LookupError:
            target = None
        return self.inputs_of(batch, module), target

    def at(self, stage: str) -> Adapter:
        """With the mask of ``stage``, one of ``STAGES``, where each has its own."""
        return dataclasses.replace(self, mask=self.mask[stage]) if isinstance(self.mask, dict) else self

    def mask_of(self, batch: Any) -> Tensor | int | None:
        """The value of one stage's mask."""
        return self.value_of("mask", batch)

    def value_of(self, setting: str, batch: Any) -> Any:
        """What ``setting`` (mask, groups or slices) names in a batch; by default a named tuple's field of that name."""
        key = getattr(self, setting)
        if key is None:
            return getattr(batch, setting, None) if setting != "mask" and isinstance(batch, tuple) else None
        try:
            return key(batch) if callable(key) else pick(batch, key)
        except LookupError:
            raise HumbleError(f"{setting}={key!r} names nothing in the batch.") from None

    def target_key(self, batch: Any, module: nn.Module) -> Any:
        """``target``, or else where batches like this one usually hold it."""
        if self.target is not None:
            return self.target
        input_keys = self.inputs if isinstance(self.inputs, list) else [self.inputs]
        return conventions.usual_target_key(batch, self.signature(module), input_keys)

    def inputs_of(self, batch: Any, module: nn.Module) -> Inputs:
        """The network's inputs. The batch need not hold a target."""
        if callable(self.inputs):
            return self.inputs(batch)
        if isinstance(batch, Tensor):
            return batch
        if self.inputs is None:
            return conventions.usual_inputs(batch, self.signature(module), self.target_key(batch, module))
        try:
            if isinstance(self.inputs, list):
                return tuple(pick(batch, key) for key in self.inputs)
            if isinstance(self.inputs, dict):
                return {name: pick(batch, key) for name, key in self.inputs.items()}
            return pick(batch, self.inputs)
        except LookupError:
            raise HumbleError(f"The adapter asks for {self.inputs!r}, which the batch lacks.") from None

    def call(self, module: nn.Module, inputs: Inputs, paired: bool = False) -> Tensor:
        """The network's outputs. ``paired`` ones are a mean and a spread, which come side by side in one tensor."""
        return self.part_of(self.run(module, inputs), paired)

    def run(self, module: nn.Module, inputs: Inputs) -> Any:
        """The network's whole result."""
        if callable(self.forward):
            return self.forward(module, inputs)
        callee = self.callee(module)
        options = self.options or {}
        if isinstance(inputs, Mapping):
            signature = signature_of(callee)
            by_name = signature.open_ended or inputs.keys() <= set(signature.names)
            if by_name and set(signature.required) <= inputs.keys() | options.keys():
                return callee(**inputs, **options)
        elif isinstance(inputs, tuple | list):
            one_argument = len(signature_of(callee).names) == 1 < len(inputs)
            if not one_argument:
                return callee(*inputs, **options)
        return callee(inputs, **options)

    def part_of(self, result: Any, paired: bool = False) -> Tensor:
        """The part of a result that is the prediction."""
        try:
            if callable(self.output):
                result = self.output(result)
            elif isinstance(self.output, list):
                result = [pick(result, key) for key in self.output]
            elif self.output is not None:
                result = pick(result, self.output)
        except LookupError:
            raise HumbleError(f"The adapter asks for {self.output!r}, which the module's result lacks.") from None
        if paired and isinstance(result, tuple | list) and len(result) == 2:
            return _side_by_side(*result)
        return conventions.usual_output(result)

    def callee(self, module: nn.Module) -> Any:
        """The submodule or method that is called, unless ``forward`` is a function."""
        if not isinstance(self.forward, str):
            return conventions.usual_callee(module)
        try:
            return operator.attrgetter(self.forward)(module)
        except AttributeError:
            raise HumbleError(f"The adapter calls {self.forward!r}, which {type(module).__name__} lacks.") from None

    def signature(self, module: nn.Module) -> Signature:
        """The parameters that the inputs go to."""
        return _ONE_INPUT if callable(self.forward) else signature_of(self.callee(module))


def as_adapter(adapter: Adapter | Callable[[Any], tuple[Inputs, Tensor]] | None, **settings: Any) -> Adapter:
    """Takes a plain function as one from a batch to ``(inputs, target)``. ``settings`` that are not ``None`` win."""
    if adapter is None:
        adapter = Adapter()
    elif isinstance(adapter, Mapping):
        adapter = Adapter(**adapter)
    elif not isinstance(adapter, Adapter):
        adapter = Adapter(inputs=functools.partial(_part, adapter, 0), target=functools.partial(_part, adapter, 1))
    return dataclasses.replace(adapter, **{name: value for name, value in settings.items() if value is not None})


def _part(function: Callable[[Any], Any], index: int, batch: Any) -> Any:
    return function(batch)[index]


def _side_by_side(mean: Tensor, spread: Tensor) -> Tensor:
    """One spread may serve all rows or all targets."""
    mean = torch.atleast_1d(mean)
    columns = mean.reshape(mean.shape[0], -1)
    if spread.ndim and spread.shape[0] == mean.shape[0] and (spread.ndim > 1 or mean.ndim == 1):
        spread = spread.reshape(spread.shape[0], -1)
    try:
        return torch.cat([columns, spread.expand_as(columns)], dim=1)
    except RuntimeError:
        shapes = f"{tuple(mean.shape)} and {tuple(spread.shape)}"
        raise HumbleError(f"The module's mean and spread have the shapes {shapes}, which do not match.") from None
