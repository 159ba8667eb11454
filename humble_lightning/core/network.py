"""A user's module run with given weights, and left exactly as it was."""

import sys
import threading
from collections.abc import Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import functional_call

from humble_lightning.core.adapter import Adapter
from humble_lightning.core.inputs import Inputs, map_tensors
from humble_lightning.core.savable import Savable
from humble_lightning.errors import HumbleError

# Weights and modes are swapped in place for the length of a call, so two threads must not overlap.
_SWAP_LOCK = threading.RLock()


def plain_name(name: str) -> str:
    """The name that a tensor or layer has without ``torch.compile``."""
    return name.replace("_orig_mod.", "")


def uncompiled() -> AbstractContextManager[Any]:
    """Compiled code ignores hooks, and would compile again for each kind of draw."""
    if "torch._dynamo" not in sys.modules or torch.compiler.is_compiling():
        return nullcontext()
    return _force_eager()


@contextmanager
def _force_eager() -> Iterator[None]:
    with torch.compiler.set_stance("force_eager"):
        yield


class Tensors(nn.Module):
    """Named tensors that follow ``.to()``, unless they are to wait in host memory."""

    def __init__(self, tensors: Mapping[str, Tensor], on_host: bool = False) -> None:
        super().__init__()
        self.names = [] if on_host else list(tensors)
        self.on_host = {name: tensor.cpu() for name, tensor in tensors.items()} if on_host else {}
        for index, name in enumerate(self.names):
            self.register_buffer(str(index), tensors[name])

    def as_dict(self) -> dict[str, Tensor]:
        return self.on_host or dict(zip(self.names, self._buffers.values(), strict=True))  # type: ignore[arg-type]


class _Caller(nn.Module):
    def __init__(self, module: nn.Module, adapter: Adapter, paired: bool) -> None:
        super().__init__()
        self.module, self.adapter, self.paired = module, adapter, paired

    def forward(self, inputs: Inputs) -> Tensor:
        return self.adapter.call(self.module, inputs, self.paired)


class Architecture:
    """A module used for its code alone. It is not an ``nn.Module``, so ``.to()`` and ``.train()`` never reach it."""

    def __init__(self, module: nn.Module, adapter: Adapter | None = None, paired: bool = False) -> None:
        self.module = getattr(module, "_orig_mod", module)
        self.adapter = adapter or Adapter()
        self.paired = paired
        self._caller = _Caller(self.module, self.adapter, paired)
        self._layers = list(self.module.modules())
        # Tied weights have one name and several places.
        self._places: dict[str, list[str]] = {}
        names: dict[int, str] = {}
        for place, tensor in self._live_tensors():
            self._places.setdefault(names.setdefault(id(tensor), plain_name(place)), []).append(f"module.{place}")

    def live_weights(self) -> dict[str, Tensor]:
        """The module's own parameters and buffers, not copied."""
        return {name: tensor for place, tensor in self._live_tensors() if (name := plain_name(place)) in self._places}

    def layers(self) -> dict[str, nn.Module]:
        return {plain_name(name): layer for name, layer in self.module.named_modules()}

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        with _SWAP_LOCK, uncompiled():
            training = [layer for layer in self._layers if layer.training]
            try:
                for layer in training:
                    layer.training = False
                yield
            finally:
                for layer in training:
                    layer.training = True

    def call(self, weights: Mapping[str, Tensor], inputs: Inputs) -> Tensor:
        placed = {place: tensor for name, tensor in weights.items() for place in self._places[name]}
        # Copied, because a forward() that normalises in place would otherwise spoil the next draw's inputs.
        return functional_call(self._caller, placed, (map_tensors(Tensor.clone, inputs),), tie_weights=False)

    def _live_tensors(self) -> Iterator[tuple[str, Tensor]]:
        for prefix, layer in self.module.named_modules():
            yield from layer.named_parameters(prefix, recurse=False, remove_duplicate=False)
            yield from layer.named_buffers(prefix, recurse=False, remove_duplicate=False)


class Network(nn.Module, Savable):
    """An architecture with its own fixed weights: what a method makes draws from.

    ``spare`` names tensors that only training reads, which the module may have or lack.
    """

    kind = "network"

    def __init__(self, architecture: Architecture, weights: Mapping[str, Tensor], spare: Iterable[str] = ()) -> None:
        super().__init__()
        self.architecture, self.spare = architecture, list(spare)
        weights = {name: tensor for name, tensor in weights.items() if name not in self.spare}
        expected = {name: tensor for name, tensor in architecture.live_weights().items() if name not in self.spare}
        faults = [f"the module lacks {name}" for name in weights if name not in expected]
        faults += [f"the weights lack {name}" for name in expected if name not in weights]
        faults += [
            f"{name} has shape {tuple(expected[name].shape)} in the module and {tuple(tensor.shape)} in the weights"
            for name, tensor in weights.items()
            if name in expected and expected[name].shape != tensor.shape
        ]
        if faults:
            kind = type(architecture.module).__name__
            raise HumbleError(f"The saved weights are not those of this {kind}: {'; '.join(faults[:3])}.")
        self._weights = Tensors(weights)

    @classmethod
    @torch.inference_mode(False)
    def of(cls, module: nn.Module, adapter: Adapter | None = None, paired: bool = False) -> "Network":
        """Copies the weights that ``module`` has now."""
        architecture = Architecture(module, adapter, paired)
        return cls(architecture, {name: value.detach().clone() for name, value in architecture.live_weights().items()})

    def with_state(self, state_dict: Mapping[str, Tensor]) -> "Network":
        """The same architecture with another fit's weights. Frozen and unsaved tensors may be absent."""
        state = {plain_name(name): value for name, value in state_dict.items() if isinstance(value, Tensor)}
        live, own = self.architecture.live_weights(), self.weights
        weights = {name: tensor for name, tensor in own.items() if not live[name].requires_grad}
        for name in own.keys() & state.keys():
            tensor = state[name].to(own[name])
            weights[name] = own[name] if torch.equal(tensor, own[name]) else tensor
        known = {plain_name(name) for name in self.architecture.module.state_dict()}
        foreign = {name: tensor for name, tensor in state.items() if name not in known}
        return Network(
            self.architecture, {name: weights[name] for name in own if name in weights} | foreign, self.spare
        )

    @property
    def weights(self) -> dict[str, Tensor]:
        return self._weights.as_dict()

    @property
    def reference(self) -> Tensor:
        """A weight with the device and floating type that the network computes in."""
        return next((weight for weight in self._weights.buffers() if weight.is_floating_point()), torch.empty(0))

    def forward(self, inputs: Inputs) -> Tensor:
        with self.architecture.evaluating():
            return self.architecture.call(self.weights, inputs)

    def arguments(self) -> dict[str, Any]:
        return {"architecture": self.architecture, "weights": self.weights, "spare": self.spare}


def layers_in_call_order(architecture: Architecture, inputs: Inputs) -> list[str]:
    """The names of the layers with parameters of their own, once for each call, as they finish."""
    order: list[str] = []
    handles = [
        layer.register_forward_hook(lambda *_, name=name: order.append(name))  # type: ignore[misc]
        for name, layer in architecture.layers().items()
        if name and (next(layer.parameters(recurse=False), None) is not None or hasattr(layer, "parametrizations"))
    ]
    try:
        with torch.no_grad(), architecture.evaluating():
            architecture.call({}, inputs)
    finally:
        for handle in handles:
            handle.remove()
    return order
