"""Records where each tensor of a step came from, which layers it called, and what it compared with a target."""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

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
_ROUNDINGS = ("round", "floor", "ceil", "sign")


@dataclass(frozen=True, eq=False)
class Origin:
    """Where a tensor came from. The three sets are bit masks, since each operation joins them.

    Attributes:
        fields: The batch's tensors that it was computed from.
        weights: The parameters that it was computed from.
        given: The batch's tensors that were handed to the calls behind it, whether or not those read them.
        recipe: The last step that made it.
        basis: For a decision such as an ``argmax``, the values that it was taken from.
    """

    fields: int = 0
    weights: int = 0
    given: int = 0
    recipe: Field | Attribute | Operation | Returned | Tensor | None = None
    basis: tuple[Tensor, Origin] | None = None


@dataclass(frozen=True)
class Field:
    """A part of the batch."""

    path: Path


@dataclass(frozen=True)
class Attribute:
    """A tensor that the module holds."""

    name: str


@dataclass(frozen=True, eq=False)
class Operation:
    """A torch function. Each tensor among its arguments is replaced by its ``Origin``."""

    function: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    part: Path
    shape: torch.Size


@dataclass(frozen=True, eq=False)
class Call:
    """A call of one of the module's layers, or with the name ``""``, of the module. Arguments as in ``Operation``."""

    name: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    depth: int


@dataclass(frozen=True, eq=False)
class Returned:
    """A part of a call's result."""

    call: Call
    part: Path
    #: The step inside the call that made it.
    inner: Any = None


@dataclass(frozen=True, eq=False)
class Scoring:
    """One comparison of a prediction with a target: by a loss, or else by a metric."""

    is_loss: bool
    scored: Scored
    prediction: Origin
    target: Origin
    variance: Origin | None = None
    ignore_index: int | None = None


class Sample(NamedTuple):
    """A few of the outputs of a layer with weights of its own, and the step that made them."""

    layer: nn.Module
    values: Tensor
    recipe: Any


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
                    isolation.patch(undo, layer, "update", self._watched_update(layer.update))
                else:
                    isolation.patch(undo, layer, "forward", self._watched_forward(plain_name(name), layer))
            with self:
                yield

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = getattr(func, "__name__", "")
        arguments = _flat([*args, *kwargs.values()])
        if func in LOSSES:
            variance = func is F.gaussian_nll_loss
            self._score(arguments, True, LOSSES[func], variance=variance, ignore_index=kwargs.get("ignore_index"))
        elif name in COMPARISONS and not self._depth:
            self._score(arguments, False, COMPARISONS[name])
        result = func(*args, **kwargs)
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
        return dataclasses.replace(_joined(origins), basis=basis)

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
        variance: bool = False,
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
        spreads = [pair for pair in pairs if variance and pair[1].weights][1:]
        spread, spread_origin = spreads[0] if spreads else (None, None)
        copies = [tensor if tensor is None else tensor.detach().clone() for tensor in (values, target, spread)]
        scored = Scored(copies[0], copies[1], expects, copies[2])  # type: ignore[arg-type]
        origin = dataclasses.replace(origin, given=origin.given | self._given)
        self.scorings.append(Scoring(is_loss, scored, origin, target_origin, spread_origin, ignore_index))

    def _watched_update(self, update: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(update)
        def watched(*args: Any, **kwargs: Any) -> Any:
            with torch._C.DisableTorchFunction():
                self._score(_flat([*args, *kwargs.values()]), False, None)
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
                    self._note_loss_module(arguments, earlier)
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

    def _note_loss_module(self, arguments: list[Tensor], earlier: int) -> None:
        """What it was given is what was scored. A known loss inside tells more, if it got the same values."""
        inner = self.scorings[earlier:]
        del self.scorings[earlier:]
        self._score(arguments, True, None)
        if len(self.scorings) == earlier:
            self.scorings += inner
            return
        outer = self.scorings[-1].scored.values.flatten()
        if same := [scoring for scoring in inner if torch.equal(scoring.scored.values.flatten(), outer)]:
            target = self.scorings[-1].scored.target
            scored = dataclasses.replace(same[0].scored, target=target)
            self.scorings[-1] = dataclasses.replace(same[0], scored=scored, target=self.scorings[-1].target)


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
