"""A user's module used for its code alone: run with given weights, and left exactly as it was."""

import dataclasses
import functools
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import functional_call

from humble_lightning.core import isolation
from humble_lightning.core.adapter import Adapter
from humble_lightning.core.batch import Batch, shared_length
from humble_lightning.core.padding import Padding, find_padding
from humble_lightning.core.tags import Tags
from humble_lightning.core.tensors import nearly_equal
from humble_lightning.core.trees import Inputs, map_tensors, take_rows, tensors_in
from humble_lightning.errors import HumbleError

#: What a user's code raises when it is called in a way that it does not expect.
CALL_ERRORS = (RuntimeError, TypeError, ValueError, LookupError, AttributeError, AssertionError)

OUTPUT_LIMIT = 2**23

# Weights and modes are swapped in place for the length of a call, so two threads must not overlap.
_SWAP_LOCK = threading.RLock()


def plain_name(name: str) -> str:
    """The name that a tensor or layer has without ``torch.compile``."""
    return name.replace("_orig_mod.", "")


@dataclass(frozen=True)
class Traits:
    """What ``Architecture.inspect`` found out.

    Attributes:
        cuttable: Whether the network runs on some of a batch's rows, cut from the first axis of its inputs.
        needs_two_rows: Whether it fails on one row or loses that axis, as with a bare ``squeeze()``.
        rank: The number of axes of its outputs.
        padding: What marks the padding of its sequences, if it has any.
        growth: How many outputs it gives for each number of its first input.
        writes_weights: Whether a call changes weights in place, as when it merges an adapter. It then gets copies.
    """

    cuttable: bool = True
    needs_two_rows: bool = False
    rank: int | None = None
    padding: Padding | None = None
    growth: float = 0.0
    writes_weights: bool = False

    def __post_init__(self) -> None:
        object.__setattr__(self, "padding", self.padding and Padding(*self.padding))


class _Caller(nn.Module):
    def __init__(self, module: nn.Module, adapter: Adapter, paired: bool) -> None:
        super().__init__()
        self.module = module
        self.adapter = adapter
        self.paired = paired

    def forward(self, inputs: Inputs) -> Tensor:
        return self.adapter.call(self.module, inputs, self.paired)


class Architecture:
    """A module and the way to call it. It is not an ``nn.Module``, so ``.to()`` and ``.train()`` never reach it.

    Args:
        module: The user's module.
        adapter: What to call, and which part of the result counts.
        paired: Whether the outputs are a mean and a spread.
        traits: What an earlier ``inspect`` found out.
    """

    def __init__(
        self, module: nn.Module, adapter: Adapter | None = None, paired: bool = False, traits: Traits | None = None
    ) -> None:
        self.module = getattr(module, "_orig_mod", module)
        self.adapter = adapter or Adapter()
        self.paired = paired
        self.traits = traits or Traits()
        self._caller = _Caller(self.module, self.adapter, paired)
        self._layers = list(self.module.modules())
        self._state = isolation.mutable_state(self._layers)
        self._recurrent = [layer for layer in self._layers if isinstance(layer, nn.RNNBase)]
        # A LightningModule's ``device`` does not follow the weights that are swapped in.
        self._placed = [layer for layer in self._layers if isinstance(vars(layer).get("_device"), torch.device)]
        # PyTorch Geometric's layers can cache the first graph that they meet, and then use it for every other.
        self._caching = [layer for layer in self._layers if vars(layer).get("cached") is True]
        self._overrules_no_grad = True
        # Tied weights have one name and several places.
        self._places: dict[str, list[str]] = {}
        names: dict[int, str] = {}
        for place, tensor in self._live_tensors():
            name = names.setdefault(id(tensor), plain_name(place))
            self._places.setdefault(name, []).append(f"module.{place}")

    def layers(self) -> dict[str, nn.Module]:
        """The module and its submodules, by name."""
        return {plain_name(name): layer for name, layer in self.module.named_modules()}

    def live_weights(self) -> dict[str, Tensor]:
        """The module's own parameters and buffers by name, not copied."""
        return {name: tensor for place, tensor in self._live_tensors() if (name := plain_name(place)) in self._places}

    def evaluation_weights(self) -> dict[str, Tensor]:
        """The live weights as they are after ``eval()``. Only those that it may change are copies."""
        with self._switched_to_evaluation():
            return self.live_weights()

    def batch(self, inputs: Inputs, target: Any = None, size: int | None = None) -> Batch:
        """A batch of this network's. ``size`` is the number of rows in its outputs, where that is known."""
        return Batch.of(inputs, target, cuttable=self.traits.cuttable, size=size, padding=self.traits.padding)

    def split(self, batch: Any, adapter: Adapter | None = None) -> Batch:
        """A batch as a loader gives it, taken apart. One stage's ``adapter`` adds its groups, slices and mask."""
        if isinstance(batch, Batch):
            return batch
        if adapter is None:
            return self.batch(*self.adapter.split(batch, self.module))
        return self.tagged(batch, adapter).masked(adapter.mask_of(batch))[0]

    def tagged(self, batch: Any, adapter: Adapter) -> Batch:
        """All rows of a loader's batch, with their groups and slices."""
        whole = self.batch(*adapter.split(batch, self.module))
        if whole.size is None:
            return whole
        tags = Tags.of(adapter.value_of("groups", batch), adapter.value_of("slices", batch), whole.size)
        return dataclasses.replace(whole, tags=tags)

    def inputs_in(self, batch: Any) -> Inputs:
        """A batch without labels may hold its inputs elsewhere than those with labels: then, where they usually are."""
        try:
            return self.adapter.inputs_of(batch, self.module)
        except HumbleError:
            return dataclasses.replace(self.adapter, inputs=None).inputs_of(batch, self.module)

    def spans(self, batch: Batch) -> list[slice]:
        """Runs of a batch's rows whose outputs are small enough to be pooled and measured at once."""
        numbers = self.traits.growth * sum(tensor.numel() for tensor in tensors_in(batch.inputs)[:1])
        return batch.spans(max(1, int(OUTPUT_LIMIT * len(batch) / max(1, numbers))))

    @contextmanager
    def evaluating(self, keep_modes: bool = False, exact: bool = False) -> Iterator[None]:
        """What every ``call`` must run in.

        Args:
            keep_modes: Whether layers that are in training mode stay so.
            exact: Whether to forbid the kernels that round float32 for speed.
        """
        with _SWAP_LOCK, ExitStack() as undo:
            isolation.run_plainly(undo)
            if exact and not torch.compiler.is_exporting():
                isolation.run_in_full_precision(undo)
            training = [] if keep_modes else [layer for layer in self._layers if layer.training]
            undo.callback(_set_training, training, True)
            _set_training(training, False)
            yield

    def call(self, weights: Mapping[str, Tensor], inputs: Inputs) -> Tensor:
        """The outputs with ``weights``, which are all in evaluation form; or with none, the module's own."""
        exporting = torch.compiler.is_exporting()
        if self.traits.needs_two_rows and not exporting and shared_length(inputs) == 1:
            return self.call(weights, take_rows(inputs, [0, 0]))[:1]
        if self.traits.writes_weights:
            weights = {name: tensor.clone() for name, tensor in weights.items()}
        placed = {place: tensor for name, tensor in weights.items() for place in self._places[name]}
        flags = self._evaluation_flags if weights else []
        with isolation.preserved(self._state), ExitStack() as undo:
            for layer, values in flags:
                vars(layer).update(values)
            for layer in self._placed if weights else ():
                vars(layer)["_device"] = next(iter(weights.values())).device
            for layer in self._caching:
                vars(layer).update({name: None for name in vars(layer) if name.startswith("_cached_")})
            for layer in self._recurrent if torch.is_grad_enabled() else ():
                isolation.run_without_cudnn(undo, layer)
            # Copied, because a forward() that normalises in place would otherwise spoil the next draw's inputs.
            outputs = functional_call(self._caller, placed, (map_tensors(Tensor.clone, inputs),), tie_weights=False)
        lost_row_axis = outputs.ndim + 1 == self.traits.rank
        return outputs.unsqueeze(0) if lost_row_axis else outputs

    def differentiate[T](self, run: Callable[[], T], inputs: Inputs) -> T:
        """Calls ``run``. If ``inputs`` want a gradient, it reaches them through the module's ``no_grad`` blocks too."""
        if not (self._overrules_no_grad and torch.is_grad_enabled()):
            return run()
        if not any(tensor.requires_grad for tensor in tensors_in(inputs)):
            return run()
        try:
            with isolation.KeepGradients() as mode:
                result = run()
        except RuntimeError:  # such a block may rely on having no gradient, as to call numpy()
            self._overrules_no_grad = False
            return run()
        self._overrules_no_grad = mode.needed
        return result

    @torch.no_grad()
    def inspect(self, inputs: Inputs, weights: Mapping[str, Tensor] | None = None) -> None:
        """Finds the traits by running parts of a real batch."""

        def attempt(rows: list[int] | None) -> Tensor | None:
            try:
                return self.call(weights or {}, inputs if rows is None else take_rows(inputs, rows))
            except CALL_ERRORS:
                return None

        self.traits = Traits()
        length = shared_length(inputs)
        with self.evaluating():
            if weights:
                with isolation.SkipWrites(weights.values()) as writes:
                    if not length or attempt([0, 0]) is None:
                        attempt(None)
                self.traits = Traits(writes_weights=writes.found)
            # The last row too: cut from the nodes of several graphs, it gives more rows than were asked for.
            three = attempt([0, length - 1, length - 1]) if length else None
            two = attempt([0, 0]) if _has_rows(three, 3) else None
            if two is not None and _has_rows(two, 2):
                one = attempt([0])
                single_works = one is not None and nearly_equal(one, two[:1])
                padding = find_padding(self.module, inputs, self.adapter.signature(self.module).names)
                growth = two[0].numel() * length / max(1, tensors_in(inputs)[0].numel())  # type: ignore[operator]
                found = {"needs_two_rows": not single_works, "rank": two.ndim, "padding": padding, "growth": growth}
            else:
                found = {"cuttable": False, "rank": max(1, self.first_call(weights or {}, inputs).ndim)}
        self.traits = dataclasses.replace(self.traits, **found)  # type: ignore[arg-type]

    def first_call(self, weights: Mapping[str, Tensor], inputs: Inputs) -> Tensor:
        """A ``call`` whose failure is put down to the way of calling."""
        try:
            return self.call(weights, inputs)
        except HumbleError, torch.OutOfMemoryError:
            raise
        except CALL_ERRORS as error:
            raise HumbleError(
                f"Calling {type(self.module).__name__} on a batch's inputs failed ({str(error)[:300]}). Describe the "
                "call with `adapter=Adapter(inputs=..., forward=lambda module, x: ...)`."
            ) from error

    @torch.no_grad()
    def layers_in_call_order(self, inputs: Inputs) -> list[str]:
        """The names of the layers with parameters of their own, once for each call, as they finish."""
        order: list[str] = []
        with ExitStack() as hooks, self.evaluating():
            for name, layer in self.layers().items():
                has_weights = next(layer.parameters(recurse=False), None) is not None
                if name and (has_weights or hasattr(layer, "parametrizations")):
                    hooks.enter_context(layer.register_forward_hook(lambda *_, name=name: order.append(name)))  # type: ignore[misc]
            self.first_call({}, inputs)
        return order

    @functools.cached_property
    def _switching(self) -> list[nn.Module]:
        return isolation.switching_layers(self.module)

    @functools.cached_property
    def _evaluation_flags(self) -> list[tuple[nn.Module, dict[str, bool]]]:
        """What such layers note of their weights' form, such as ``merged``."""
        with self._switched_to_evaluation():
            return [
                (layer, {name: value for name, value in vars(layer).items() if isinstance(value, bool)})
                for layer in self._switching
            ]

    @contextmanager
    def _switched_to_evaluation(self) -> Iterator[None]:
        layers = [layer for outer in self._switching for layer in outer.modules()]
        tensor_slots = [slots for layer in layers for slots in (layer._parameters, layer._buffers)]
        with _SWAP_LOCK, isolation.preserved([*isolation.mutable_state(layers), *tensor_slots]):
            for slots in tensor_slots:
                slots.update({name: _copy(tensor) for name, tensor in slots.items() if tensor is not None})
            for layer in self._switching:
                layer.eval()
            yield

    def _live_tensors(self) -> Iterator[tuple[str, Tensor]]:
        for prefix, layer in self.module.named_modules():
            yield from layer.named_parameters(prefix, recurse=False, remove_duplicate=False)
            yield from layer.named_buffers(prefix, recurse=False, remove_duplicate=False)


def _set_training(layers: list[nn.Module], training: bool) -> None:
    for layer in layers:
        layer.training = training


def _has_rows(outputs: Tensor | None, rows: int) -> bool:
    return outputs is not None and outputs.shape[:1] == (rows,)


def _copy(tensor: Tensor) -> Any:
    copy = tensor.detach().clone()
    return nn.Parameter(copy, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else copy
