"""The ways of calling a module that could give its step's prediction, and what each of them gives."""

import itertools
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from humble_lightning.core import isolation
from humble_lightning.core.adapter import Adapter
from humble_lightning.core.architecture import CALL_ERRORS, Architecture
from humble_lightning.core.randomness import random_state, set_random_state
from humble_lightning.core.signatures import signature_of
from humble_lightning.core.trees import Path, map_tensors, tensors_in, walk
from humble_lightning.witness.origins import Call, Field, Operation, Origin, Returned, Sample
from humble_lightning.witness.source import key_of
from humble_lightning.witness.trace import Trace

# A result with more tensors than this holds hidden states, among which no mean and spread are looked for.
MOST_PARTS = 6
_SQUASHES = ("softmax", "sigmoid")
_RESHAPES = ("squeeze", "unsqueeze", "view", "reshape", "flatten", "float", "to", "contiguous", "clone", "clamp")


@dataclass(frozen=True, eq=False)
class Route:
    """One way from a batch to a tensor.

    Attributes:
        adapter: The way.
        paired: Whether it takes two parts of the result, as a mean and a spread.
        outputs: What it gives for the watched batch.
        origin: The fields and weights behind them, and the fields that the call was given.
        squashed: Whether they come straight from a softmax or a sigmoid.
        named: Whether this is the whole result or a part with a usual name, of the call that is declared or usual.
        last_sample: Of the last layer with weights that ran.
    """

    adapter: Adapter
    paired: bool
    outputs: Tensor
    origin: Origin
    squashed: bool
    named: bool
    last_sample: Sample | None

    @property
    def last_layer(self) -> nn.Module | None:
        """That layer, if its result is ``outputs`` itself."""
        recipe = self.origin.recipe
        made_by = [recipe, recipe.inner] if isinstance(recipe, Returned) else [recipe]
        sample = self.last_sample
        is_its_result = (
            sample is not None and sample.recipe is not None and any(sample.recipe is each for each in made_by)
        )
        return sample.layer if sample is not None and is_its_result else None


class Replay:
    """Runs candidates on the batch as it was before the step, with the step's own random numbers.

    Attributes:
        batch: The copy.
        error: Why the declared or usual call failed, if it did.
    """

    def __init__(self, trace: Trace, declared: Adapter, batch: Any) -> None:
        self.trace = trace
        self.declared = declared
        self.batch = map_tensors(Tensor.clone, batch)
        self.keep_modes = False
        self.error: Exception | None = None
        self._architecture = Architecture(trace.module)
        self._device = next(iter(tensors_in(batch)), torch.empty(0)).device
        self._randomness = random_state(self._device)
        trace.add_batch(self.batch)

    def candidates(self, calls: list[Call], target: Path | None) -> Iterator[Adapter]:
        """The declared or usual call, then each of the step's that took nothing but parts of the batch."""
        seen = [self.declared]
        yield self.declared
        for call in calls:
            for settings in self._ways_to_repeat(call, target):
                adapter = self.declared.filled(**settings)
                if adapter not in seen:
                    seen.append(adapter)
                    yield adapter

    def routes(self, adapter: Adapter) -> list[Route]:
        """One for each part of the adapter's result that could be a prediction, the usual one first."""
        try:
            result, given, last_sample = self._run(adapter)
        except torch.OutOfMemoryError:
            raise
        except CALL_ERRORS as error:
            self.error = self.error or error
            return []
        tensors = [path for path, part in walk(result) if isinstance(part, Tensor) and part.is_floating_point()]
        keys: list[Any] = [key_of(path) for path in tensors if path]
        pairs = list(map(list, itertools.permutations(keys, 2))) if len(keys) <= MOST_PARTS else []
        choices = [(None, False), (None, True), *((key, False) for key in keys), *((pair, True) for pair in pairs)]
        routes = []
        for output, paired in choices if adapter.output is None else choices[:2]:
            chosen = adapter.filled(output=output)
            with suppress(*CALL_ERRORS):
                with self.trace:
                    outputs = chosen.part_of(result, paired)
                origin = self.trace.origin(outputs)
                by_position = chosen.output is None and isinstance(result, tuple | list) and not paired
                named = chosen == self.declared and not by_position
                summary = Origin(origin.fields, origin.weights, given, origin.recipe)
                routes.append(Route(chosen, paired, outputs, summary, _is_squashed(origin.recipe), named, last_sample))
        return routes

    def _run(self, adapter: Adapter) -> tuple[Any, int, Sample | None]:
        trace = self.trace
        module = trace.module
        layers = list(module.modules())
        earlier = len(trace.samples)
        now = random_state(self._device)
        with (
            torch.no_grad(),
            self._architecture.evaluating(self.keep_modes),
            isolation.preserved(isolation.mutable_state(layers)),
        ):
            for layer in layers:
                if layer.training:  # it may update its statistics
                    layer._buffers.update(map_tensors(Tensor.clone, layer._buffers))
            set_random_state(self._randomness, self._device)
            try:
                with trace.watching():
                    inputs = map_tensors(Tensor.clone, adapter.inputs_of(self.batch, module))
                    result = adapter.run(module, inputs)
            finally:
                set_random_state(now, self._device)
        last_sample = trace.samples[-1] if len(trace.samples) > earlier else None
        return result, trace.origin(inputs).fields, last_sample

    def _ways_to_repeat(self, call: Call, target: Path | None) -> Iterator[dict[str, Any]]:
        """The settings that make this call again, simplest first. The target is never passed."""
        layer = self._architecture.layers()[call.name]
        signature = signature_of(layer)
        by_position = len(call.args) > len(signature.names)
        names = range(len(call.args)) if by_position else signature.names
        arguments: dict[Any, Any] = dict(zip(names, call.args, strict=False)) | call.kwargs
        fields = {}
        options = {}
        for name, value in arguments.items():
            if isinstance(value, Origin) and isinstance(value.recipe, Field):
                if value.recipe.path != target:
                    fields[name] = key_of(value.recipe.path)
            elif isinstance(name, str) and self._is_constant(value):
                if value is not None or name in signature.required:
                    options[name] = value
            elif isinstance(value, dict) and len(arguments) == 1 and all(map(_is_field, value.values())):
                fields = {key: key_of(part.recipe.path) for key, part in value.items() if part.recipe.path != target}
            else:
                return
        common = {"forward": call.name or None, "options": options or None}
        keys = list(fields.values())
        if not keys:
            return
        if keys == [()] and isinstance(self.batch, dict):
            yield common | {
                "inputs": {key: key for key in self.batch if (key,) != target and tensors_in(self.batch[key])}
            }
        if list(fields) == list(names)[: len(fields)]:
            yield common | {"inputs": keys[0] if len(keys) == 1 else keys}
        if not by_position:
            yield common | {"inputs": fields}

    def _is_constant(self, value: Any) -> bool:
        """A number that equals one of the batch's sizes was probably read from it."""
        if isinstance(value, bool | str | float | None):
            return True
        return isinstance(value, int) and not any(value in tensor.shape for tensor in tensors_in(self.batch))


def _is_field(value: Any) -> bool:
    return isinstance(value, Origin) and isinstance(value.recipe, Field)


def _is_squashed(recipe: Any) -> bool:
    if isinstance(recipe, Returned):
        return _is_squashed(recipe.inner)
    if not isinstance(recipe, Operation):
        return False
    name = getattr(recipe.function, "__name__", "")
    return _is_squashed(recipe.args[0].recipe) if name in _RESHAPES and recipe.args else name in _SQUASHES
