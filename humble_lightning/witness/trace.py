"""Records where each tensor of a step came from, which layers it called, and what it compared with a target."""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary
from torchmetrics import Metric

from humble_lightning.core import isolation
from humble_lightning.core.architecture import plain_name
from humble_lightning.core.network import sampled_entries
from humble_lightning.core.task import Scored
from humble_lightning.core.trees import Path, fields_of, tensors_in, walk
from humble_lightning.core.twins import values_read
from humble_lightning.witness.origins import (
    Attribute,
    Call,
    Field,
    Operation,
    Origin,
    Returned,
    Sample,
    Scoring,
    Selection,
)

#: What each loss takes its first argument for.
LOSSES: dict[Any, str | None] = {
    F.cross_entropy: "logits",
    F.binary_cross_entropy_with_logits: "logits",
    F.nll_loss: "log_probs",
    F.binary_cross_entropy: "probs",
    F.multi_margin_loss: None,
    F.mse_loss: "mean",
    F.l1_loss: "mean",
    F.smooth_l1_loss: "mean",
    F.huber_loss: "mean",
    F.gaussian_nll_loss: "mean",
}
#: The operations of an accuracy or an error that is written out by hand.
COMPARISONS = {"eq": None, "__eq__": None, "ne": None, "__ne__": None, "sub": "mean", "__rsub__": "mean"}
BINARY_LOSSES = (F.binary_cross_entropy_with_logits, F.binary_cross_entropy)
#: The operations by which a mask chooses among losses that are not yet reduced.
MASKINGS = ("mul", "mul_", "__mul__", "__rmul__", "where", "masked_fill", "masked_select", "__getitem__")
_ROUNDINGS = ("round", "floor", "ceil", "sign")


class Trace(TorchFunctionMode):
    """What happened inside ``watching``, which may be entered several times.

    Attributes:
        calls: Each call of a layer, in the order that they finished, with the origin of its whole result.
        scorings: Each comparison with a target.
        last_result: The origin of the first tensor that the latest outermost call of a network gave.
        samples: One for each call of a layer with weights of its own.
    """

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module
        self.calls: list[tuple[Call, Origin]] = []
        self.scorings: list[Scoring] = []
        self.samples: list[Sample] = []
        self.last_result = Origin()
        self.paths: list[Path] = []
        self._origins = WeakIdKeyDictionary()
        self._containers: dict[int, tuple[Any, Origin]] = {}
        #: For each tensor of losses that are not yet reduced, the number of its scoring.
        self._losses = WeakIdKeyDictionary()
        self._depth = 0
        self._given = 0
        for prefix, layer in module.named_modules():
            for name, value in (vars(layer) | layer._buffers).items():
                if isinstance(value, Tensor):
                    self._origins[value] = Origin(recipe=Attribute(plain_name(f"{prefix}.{name}".lstrip("."))))
        for number, (name, weight) in enumerate(module.named_parameters()):
            self._origins[weight] = Origin(weights=1 << number, recipe=Attribute(plain_name(name)))

    def add_batch(self, batch: Any) -> None:
        """Notes a batch's parts. A copy of the batch may be added too."""
        for path, part in walk(batch):
            if path not in self.paths:
                self.paths.append(path)
            if isinstance(part, Tensor):
                bit = 1 << self.paths.index(path)
                self._origins.setdefault(part, Origin(fields=bit, recipe=Field(path)))
            elif not isinstance(part, bool | int | float | str | None):
                self._containers[id(part)] = (part, Origin(recipe=Field(path)))

    def origin(self, value: Any) -> Origin:
        """Of a tensor, or joined over all tensors of a nested value."""
        if not isinstance(value, Tensor):
            return _joined([self.origin(tensor) for tensor in tensors_in(value)])
        return self._origins.get(value) or Origin(recipe=value if value.numel() <= 16 else None)

    def paths_of(self, fields: int) -> list[Path]:
        """Where the fields of a bit mask are in the batch."""
        return [path for number, path in enumerate(self.paths) if fields >> number & 1]

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Records what runs inside. Methods are wrapped, since a hook misses a direct call of ``forward``."""
        with ExitStack() as undo:
            isolation.run_plainly(undo)
            for name, layer in self.module.named_modules():
                if isinstance(layer, Metric):
                    isolation.patch(undo, layer, "update", self._watched_update(layer))
                else:
                    isolation.patch(undo, layer, "forward", self._watched_forward(plain_name(name), layer))
            with self:
                yield

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = getattr(func, "__name__", "")
        arguments = _flat([*args, *kwargs.values()])
        earlier = len(self.scorings)
        if func in LOSSES:
            self._score(arguments, True, LOSSES[func], func, kwargs.get("ignore_index"))
        elif name in COMPARISONS and not self._depth:
            self._score(arguments, False, COMPARISONS[name])
        result = func(*args, **kwargs)
        if func in LOSSES and len(self.scorings) > earlier:
            self._losses[result] = earlier
            self._note_mask(earlier, _flat([kwargs.get("weight")]))
        elif losses := [self._losses[tensor] for tensor in arguments if tensor in self._losses]:
            if isinstance(result, Tensor) and result.ndim:
                self._losses[result] = losses[0]
            if name in MASKINGS:
                self._note_mask(losses[0], arguments, inverted=name == "masked_fill")
        in_place = name == "__setitem__" or (name.endswith("_") and not name.endswith("__"))
        changed = args[0] if name == "__setitem__" else result
        parts = enumerate(changed) if isinstance(changed, tuple | list) else [(None, changed)]
        for position, tensor in parts:
            if (
                isinstance(tensor, Tensor)
                and not is_lazy(tensor)
                and (in_place or not any(tensor is each for each in arguments))
            ):
                origin = self._derived(name, arguments, tensor)
                if name in ("__getitem__", "masked_select") and (selection := self._selection(*args[:2])):
                    origin = dataclasses.replace(origin, selection=selection)
                part = () if position is None else (position,)
                recipe = Operation(func, self._described(args), self._described(kwargs), part, tensor.shape)
                self._origins[tensor] = dataclasses.replace(origin, recipe=recipe)
        return result

    def _derived(self, name: str, arguments: list[Tensor], result: Tensor) -> Origin:
        arguments = values_read(name, arguments)
        origins = [self.origin(tensor) for tensor in arguments]
        predicted = [(tensor, origin) for tensor, origin in zip(arguments, origins, strict=True) if origin.weights]
        basis = None
        if len(predicted) == 1:
            tensor, origin = predicted[0]
            decides = tensor.is_floating_point() and (not result.is_floating_point() or name in _ROUNDINGS)
            basis = origin.basis or ((tensor, origin) if decides else None)
        selection = None if predicted else next(filter(None, (origin.selection for origin in origins)), None)
        return dataclasses.replace(_joined(origins), basis=basis, selection=selection)

    def _selection(self, source: Tensor, index: Any = None) -> Selection | None:
        if not self._is_data(source):
            return None
        if isinstance(index, slice) and index.start is index.step is None and isinstance(index.stop, int):
            return Selection(index.stop, Origin())
        if isinstance(index, Tensor) and index.ndim and not self.origin(index).weights:
            return Selection(index.clone(), self.origin(index))
        return None

    def _is_data(self, tensor: Tensor) -> bool:
        origin = self.origin(tensor)
        return bool(origin.fields and not origin.weights)

    def _note_mask(self, number: int, tensors: list[Tensor], inverted: bool = False) -> None:
        """Weights of rows are no mask unless they leave some out."""
        for mask in filter(self._is_data, tensors if number < len(self.scorings) else ()):
            scoring = self.scorings[number]
            is_on_positions = mask.numel() == scoring.scored.target.numel() and mask.shape[1:].numel() > 1
            telling = mask.dtype == torch.bool or is_on_positions or not mask.all()
            if scoring.selection is None and telling and ((mask == 0) | (mask == 1)).all():
                selection = Selection((mask == 0) if inverted else (mask != 0), self.origin(mask), applied=False)
                self.scorings[number] = dataclasses.replace(scoring, selection=selection)

    def _described(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            return self.origin(value)
        if id(value) in self._containers:
            return self._containers[id(value)][1]
        if type(value) in (tuple, list):
            return type(value)(map(self._described, value))
        if type(value) is dict:
            return {key: self._described(part) for key, part in value.items()}
        return value

    def _score(
        self,
        arguments: list[Tensor],
        is_loss: bool,
        expects: str | None,
        loss: Any = None,
        ignore_index: int | None = None,
    ) -> None:
        pairs = [(tensor, self.origin(tensor)) for tensor in arguments]
        predictions = [pair for pair in pairs if pair[1].weights and pair[1].fields]
        targets = [pair for pair in pairs if pair[1].fields and not pair[1].weights]
        if not predictions or not targets:
            return
        values, origin = predictions[0]
        if origin.basis is not None:
            values, origin = origin.basis
            expects = "ranks"
        target, target_origin = targets[0]
        spreads = [pair for pair in pairs if loss is F.gaussian_nll_loss and pair[1].weights][1:]
        spread, spread_origin = spreads[0] if spreads else (None, None)
        copies = [tensor if tensor is None else tensor.detach().clone() for tensor in (values, target, spread)]
        scored = Scored(copies[0], copies[1], expects, copies[2], loss in BINARY_LOSSES)  # type: ignore[arg-type]
        origin = dataclasses.replace(origin, given=origin.given | self._given)
        if (selection := target_origin.selection) is not None:  # a mask is no part of what it picks from
            mask = selection.origin.fields
            origin = dataclasses.replace(origin, fields=origin.fields & ~mask or origin.fields)
            target_origin = dataclasses.replace(target_origin, fields=target_origin.fields & ~mask or mask)
        self.scorings.append(Scoring(is_loss, scored, origin, target_origin, spread_origin, ignore_index, selection))

    def _watched_update(self, metric: Metric) -> Callable[..., Any]:
        update = metric.update

        @functools.wraps(update)
        def watched(*args: Any, **kwargs: Any) -> Any:
            with torch._C.DisableTorchFunction():
                self._score(_flat([*args, *kwargs.values()]), False, None, ignore_index=_ignored_by(metric))
                return update(*args, **kwargs)

        return watched

    def _watched_forward(self, name: str, layer: nn.Module) -> Callable[..., Any]:
        forward = layer.forward

        @functools.wraps(forward)
        def watched(*args: Any, **kwargs: Any) -> Any:
            with torch._C.DisableTorchFunction():
                call = Call(name, self._described(args), self._described(kwargs), self._depth)
                arguments = _flat([*args, *kwargs.values()])
                handed = _joined([self.origin(tensor) for tensor in arguments])
            earlier = len(self.scorings)
            if not self._depth:
                self._given = handed.fields
            self._depth += 1
            try:
                result = forward(*args, **kwargs)
            finally:
                self._depth -= 1
                if not self._depth:
                    self._given = 0
            with torch._C.DisableTorchFunction():
                self._note_result(call, layer, handed, result)
                is_scalar = isinstance(result, Tensor) and not result.ndim
                if is_scalar and not self._depth and next(layer.parameters(), None) is None:
                    self._note_loss_module(layer, arguments, earlier)
            return result

        return watched

    def _note_result(self, call: Call, layer: nn.Module, handed: Origin, result: Any) -> None:
        for part, tensor in walk(result):
            if not isinstance(tensor, Tensor):
                continue
            origin = self.origin(tensor)
            if not call.depth and not isinstance(origin.recipe, Field | Attribute):
                given = origin.given | handed.fields
                origin = dataclasses.replace(origin, given=given, recipe=Returned(call, part, origin.recipe))
            self._origins[tensor] = origin
        self.calls.append((call, self.origin(result)))
        if not call.depth and self.origin(result).weights:
            self.last_result = next(
                (self.origin(tensor) for tensor in tensors_in(result) if tensor.ndim), self.last_result
            )
        if next(layer.parameters(recurse=False), None) is not None or hasattr(layer, "parametrizations"):
            self.samples.append(Sample(layer, sampled_entries(tensors_in(result)[:1]), self.origin(result).recipe))

    def _note_loss_module(self, layer: nn.Module, arguments: list[Tensor], earlier: int) -> None:
        """What it was given is what was scored. A known loss inside tells more, if it got the same values."""
        inner = self.scorings[earlier:]
        del self.scorings[earlier:]
        self._score(arguments, True, None, ignore_index=_ignored_by(layer))
        if len(self.scorings) == earlier:
            self.scorings += inner
            return
        outer = self.scorings[-1].scored.values.flatten()
        if same := [scoring for scoring in inner if torch.equal(scoring.scored.values.flatten(), outer)]:
            target = self.scorings[-1].scored.target
            scored = dataclasses.replace(same[0].scored, target=target)
            selection = self.scorings[-1].selection or same[0].selection
            origin = self.scorings[-1].target
            self.scorings[-1] = dataclasses.replace(same[0], scored=scored, target=origin, selection=selection)
        elif selection := next(filter(None, (scoring.selection for scoring in inner)), None):
            own = self.scorings[-1].selection or dataclasses.replace(selection, applied=False)
            self.scorings[-1] = dataclasses.replace(self.scorings[-1], selection=own)


def _ignored_by(layer: nn.Module) -> int | None:
    label = getattr(layer, "ignore_index", None)
    return label if isinstance(label, int) else None


def _joined(origins: list[Origin]) -> Origin:
    fields = weights = given = 0
    for origin in origins:
        fields |= origin.fields
        weights |= origin.weights
        given |= origin.given
    return Origin(fields, weights, given)


def _flat(values: Any) -> list[Tensor]:
    """The tensors among some arguments, and in their tuples and lists."""
    if isinstance(values, Tensor):
        return [values]
    if not isinstance(values, tuple | list):
        return []
    return [tensor for part in fields_of(values).values() for tensor in _flat(part)]
