"""Finds every place where a network drops activations in training, and puts something else in its place."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode, redispatch_function

from humble_lightning.core.architecture import CALL_ERRORS, Architecture
from humble_lightning.core.attention import attention_weights, for_each_head
from humble_lightning.core.isolation import preserved
from humble_lightning.core.tensors import nearly_equal
from humble_lightning.core.trees import Inputs, map_tensors

CHANNEL_WISE = {F.dropout1d, F.dropout2d, F.dropout3d, F.feature_alpha_dropout}
ALPHA = {F.alpha_dropout, F.feature_alpha_dropout}
_SIGNATURES = {function: inspect.signature(function) for function in {F.dropout, *CHANNEL_WISE, *ALPHA}}
_ATTENTION_SIGNATURE = inspect.signature(F.multi_head_attention_forward)
_RECURRENT = (torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu)

#: Takes the call's number, the kind of dropout, the values and the rate, and returns what is left of the values.
type Replacement = Callable[[int, Any, Tensor, float], Tensor]


class Intercept(TorchFunctionMode):
    """Replaces dropout, whatever its ``training`` flag. Being active, it also turns off fused transformer layers.

    Args:
        replace: What stands in for each dropout.
        inside: Whether that includes dropout inside recurrent and attention layers, and masks drawn by hand.
    """

    def __init__(self, replace: Replacement, inside: bool = True) -> None:
        super().__init__()
        self.replace = replace
        self.calls = 0
        self._heads: int | None = None
        self._handlers: dict[Any, Callable[..., Any]] = dict.fromkeys(_SIGNATURES, self._dropout)
        if inside:
            self._handlers |= dict.fromkeys(_RECURRENT, self._recurrent)
            self._handlers[torch.dropout] = self._bare_dropout
            self._handlers[torch.Tensor.bernoulli_] = self._mask_by_hand
            self._handlers[F.scaled_dot_product_attention] = self._attention
            self._handlers[F.multi_head_attention_forward] = self._multi_head_attention

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in self._handlers:
            return self._handlers[func](func, *args, **(kwargs or {}))
        return func(*args, **(kwargs or {}))

    def _drop(self, values: Tensor, rate: float, kind: Any = F.dropout) -> Tensor:
        if not 0 < rate < 1:
            return values
        self.calls += 1
        return self.replace(self.calls - 1, kind, values, rate)

    def _dropout(self, func: Any, *args: Any, **kwargs: Any) -> Tensor:
        given = _SIGNATURES[func].bind(*args, **kwargs)
        given.apply_defaults()
        values = given.arguments["input"]
        if self._heads is not None:  # torch's attention has merged its heads with the rows
            return self._drop(values.unflatten(0, (-1, self._heads)), given.arguments["p"]).flatten(0, 1)
        result = self._drop(values, given.arguments["p"], func)
        return values.copy_(result) if given.arguments["inplace"] and result is not values else result

    def _bare_dropout(self, func: Any, input: Tensor, p: float, train: bool) -> Tensor:
        return self._drop(input, p)

    def _mask_by_hand(self, func: Any, tensor: Tensor, p: Any = 0.5, **kwargs: Any) -> Tensor:
        """As stochastic depth draws it. Without a mask, it is the mask's mean."""
        if not isinstance(p, float):
            return func(tensor, p, **kwargs)
        return self._drop(tensor.fill_(p), 1 - p)

    def _multi_head_attention(self, func: Any, *args: Any, **kwargs: Any) -> Any:
        given = _ATTENTION_SIGNATURE.bind(*args, **kwargs)
        if not given.arguments["dropout_p"]:
            return func(*args, **kwargs)
        given.arguments["training"] = True
        self._heads = given.arguments["num_heads"]
        try:
            with self:
                return redispatch_function(func, (), given.args, given.kwargs)
        finally:
            self._heads = None

    def _attention(
        self,
        func: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Tensor | None = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        scale: float | None = None,
        enable_gqa: bool = False,
    ) -> Tensor:
        if not dropout_p:
            return func(query, key, value, attn_mask, 0.0, is_causal, scale=scale, enable_gqa=enable_gqa)
        weights = attention_weights(query, key, attn_mask, is_causal, scale)
        return self._drop(weights, dropout_p) @ for_each_head(value, query)

    def _recurrent(self, func: Any, *args: Any) -> Any:
        """Runs a stack one layer at a time, with the dropout between them."""
        packed = not isinstance(args[3], bool)
        values, *batch_sizes, state = args[: 2 + packed]
        weights, has_biases, layers, rate, _, bidirectional, *batch_first = args[2 + packed :]
        if layers < 2 or not rate:
            return func(*args)
        states = state if isinstance(state, tuple | list) else [state]
        per_layer = len(weights) // layers
        finals = []
        for layer in range(layers):
            values = self._drop(values, rate) if layer else values
            first = [part.unflatten(0, (layers, -1))[layer] for part in states]
            own_weights = weights[layer * per_layer : (layer + 1) * per_layer]
            settings = (own_weights, has_biases, 1, 0.0, False, bidirectional, *batch_first)
            values, *final = func(values, *batch_sizes, first if func is torch.lstm else first[0], *settings)
            finals.append(final)
        return values, *map(torch.cat, zip(*finals, strict=True))


@contextmanager
def in_training(architecture: Architecture, names: list[str]) -> Iterator[None]:
    """Sets the flag of these layers alone, and not of those inside them."""
    by_name = architecture.layers() if names else {}
    layers = [by_name[name] for name in names]
    for layer in layers:
        layer.training = True
    try:
        yield
    finally:
        for layer in layers:
            layer.training = False


@torch.no_grad()
def dropout_shapes(architecture: Architecture, inputs: Inputs, awake: list[str]) -> tuple[list[torch.Size], Tensor]:
    """The shape at each dropout, with the layers ``awake`` in training mode, and the outputs if nothing is dropped."""
    shapes = []

    def record(call: int, kind: Any, values: Tensor, rate: float) -> Tensor:
        shapes.append(values.shape)
        return values

    with architecture.evaluating(), in_training(architecture, awake), Intercept(record):
        outputs = architecture.call({}, inputs)
    return shapes, outputs


def layers_to_wake(architecture: Architecture, inputs: Inputs) -> tuple[list[str], list[str]]:
    """Finds the layers that call dropout only in training mode.

    Returns:
        The names of those that do nothing else there, and the classes of those that also do something else.
    """
    by_class: dict[type, list[str]] = {}
    for name, layer in architecture.layers().items():
        if not type(layer).__module__.startswith("torch.nn."):
            by_class.setdefault(type(layer), []).append(name)
    shapes, expected = dropout_shapes(architecture, inputs, [])
    awake: list[str] = []
    passed_over = []
    for kind, names in by_class.items():
        try:
            with _own_buffers(architecture.module):
                more, outputs = dropout_shapes(architecture, inputs, [*awake, *names])
        except CALL_ERRORS:  # its training mode may need labels
            continue
        if len(more) > len(shapes) and nearly_equal(outputs, expected):
            awake += names
            shapes = more
        elif len(more) > len(shapes):
            passed_over.append(kind.__name__)
    return awake, passed_over


@contextmanager
def _own_buffers(module: nn.Module) -> Iterator[None]:
    """A layer in training mode may update its statistics."""
    slots = [layer._buffers for layer in module.modules()]
    with preserved(slots):
        for buffers in slots:
            buffers.update(map_tensors(Tensor.clone, buffers))
        yield
