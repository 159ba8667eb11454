"""An architecture with fixed weights: what a method makes draws from."""

import copy
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from humble_lightning.core.adapter import Adapter
from humble_lightning.core.architecture import Architecture, plain_name
from humble_lightning.core.savable import Savable
from humble_lightning.core.trees import Inputs
from humble_lightning.errors import HumbleError

# A frozen tensor with at least this many numbers is shared with the user's module, and not copied.
SHARED_FROM = 2**16
SAMPLED_ENTRIES = 16


class Tensors(nn.Module):
    """Named tensors that follow ``.to()``, unless they are to wait in host memory."""

    def __init__(self, tensors: Mapping[str, Tensor], on_host: bool = False) -> None:
        super().__init__()
        self.names = [] if on_host else list(tensors)
        self.on_host = {name: tensor.cpu() for name, tensor in tensors.items()} if on_host else {}
        for index, name in enumerate(self.names):
            self.register_buffer(str(index), tensors[name])

    def as_dict(self) -> dict[str, Tensor]:
        """The tensors by name, not copied."""
        return self.on_host or dict(zip(self.names, self._buffers.values(), strict=True))  # type: ignore[arg-type]


class Network(nn.Module, Savable):
    """Maps inputs to the outputs of one model.

    Args:
        architecture: The code.
        weights: Every parameter and buffer by name, in the form that it has in evaluation mode.
        spare: Tensors that only training reads, which the module may have or lack.
        derived: Buffers that the module computes itself. Where its own are of another shape, they are used.
    """

    kind = "network"

    def __init__(
        self,
        architecture: Architecture,
        weights: Mapping[str, Tensor],
        spare: Iterable[str] = (),
        derived: Iterable[str] = (),
    ) -> None:
        super().__init__()
        self.architecture = architecture
        self.spare = list(spare)
        self.derived = list(dict.fromkeys([*derived, *_unsaved_buffers(architecture)]))
        live = architecture.live_weights()
        faults = _differences(weights, live)
        if serious := [fault for name, fault in faults.items() if name not in (*self.spare, *self.derived)]:
            kind = type(architecture.module).__name__
            raise HumbleError(f"The saved weights are not those of this {kind}: {'; '.join(serious[:3])}.")
        self._weights = Tensors({name: weights[name] for name in weights if name not in (*faults, *self.spare)})
        borrowed = [name for name, tensor in self.weights.items() if _same_memory(tensor, live[name])]
        self._note_borrowed(borrowed)

    @classmethod
    def of(cls, module: nn.Module, adapter: Adapter | None = None, paired: bool = False) -> Network:
        """The network that ``module`` is now, called as ``adapter`` says. A ``paired`` one gives means and spreads."""
        return cls.snapshot(Architecture(module, adapter, paired))

    @classmethod
    @torch.inference_mode(False)
    def snapshot(cls, architecture: Architecture, share_frozen: bool = True) -> Network:
        """Copies the present weights of ``architecture``. With ``share_frozen``, large frozen ones are shared."""
        weights = {}
        for name, tensor in architecture.evaluation_weights().items():
            frozen = isinstance(tensor, nn.Parameter) and not tensor.requires_grad
            shared = share_frozen and frozen and tensor.numel() >= SHARED_FROM and not tensor.is_inference()
            weights[name] = tensor.detach() if shared else tensor.detach().clone()
        return cls(architecture, weights)

    def with_state(self, state_dict: Mapping[str, Tensor]) -> Network:
        """The same with another fit's ``state_dict``, sharing all weights that are equal. Frozen ones may be absent."""
        state = {plain_name(name): value for name, value in state_dict.items() if isinstance(value, Tensor)}
        live = self.architecture.live_weights()
        weights = {}
        for name, own in self.weights.items():
            if name in state:
                theirs = state[name].to(own)
                weights[name] = own if theirs is own or torch.equal(theirs, own) else theirs
            elif not live[name].requires_grad:
                weights[name] = own
        known = {plain_name(name) for name in self.architecture.module.state_dict()}
        foreign = {name: tensor for name, tensor in state.items() if name not in known | weights.keys()}
        return Network(self.architecture, weights | foreign, self.spare, self.derived)

    @property
    def weights(self) -> dict[str, Tensor]:
        """Every parameter and buffer by name, not copied."""
        return self._weights.as_dict()

    @property
    def reference(self) -> Tensor:
        """A weight with the device and floating type that the network computes in."""
        return next((weight for weight in self._weights.buffers() if weight.is_floating_point()), torch.empty(0))

    def forward(self, inputs: Inputs) -> Tensor:
        self.check_shared_weights()
        with self.architecture.evaluating(exact=True):
            return self.architecture.call(self.weights, inputs)

    def check_shared_weights(self) -> None:
        """Refuses to go on if weights that are shared with the user's module have changed."""
        if not self._borrowed or torch.compiler.is_exporting():
            return
        weights = self.weights
        if not torch.equal(sampled_entries(weights[name] for name in self._borrowed), self._borrowed_entries):
            raise HumbleError(
                "This predictor shares its frozen weights with the module that it was made from, and they have "
                "changed since. Open its file with load_predictor, or test the module again."
            )

    def shares_weights(self) -> list[Tensor]:
        """The tensors whose memory is the user's module's."""
        weights = self.weights
        return [weights[name] for name in self._borrowed]

    def arguments(self) -> dict[str, Any]:
        self.check_shared_weights()
        return {
            "architecture": self.architecture,
            "weights": self.weights,
            "spare": self.spare,
            "derived": self.derived,
        }

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        self.check_shared_weights()
        before = self.weights
        super()._apply(fn, recurse)
        after = self.weights
        self._note_borrowed([name for name in self._borrowed if _same_memory(before[name], after[name])])
        return self

    def _note_borrowed(self, names: list[str]) -> None:
        weights = self.weights
        self._borrowed = names
        self._borrowed_entries = sampled_entries(weights[name] for name in names)


def sharing_copy[T: nn.Module](holder: T) -> T:
    """Draws, or a Predictor, of the same tensors. It can be moved to another device without the original."""
    architectures = [part.architecture for part in holder.modules() if isinstance(part, Network)]
    waiting = [tensor for part in holder.modules() if isinstance(part, Tensors) for tensor in part.on_host.values()]
    return copy.deepcopy(holder, {id(shared): shared for shared in (*holder.buffers(), *waiting, *architectures)})


def sampled_entries(tensors: Iterable[Tensor]) -> Tensor:
    """A few evenly spaced numbers of each tensor, by which a change of weights shows at next to no cost."""
    samples = []
    for tensor in tensors:
        if tensor.is_floating_point() and tensor.layout == torch.strided and not (is_lazy(tensor) or tensor.is_meta):
            places = torch.arange(0, tensor.numel(), tensor.numel() // SAMPLED_ENTRIES + 1, device=tensor.device)
            samples.append(tensor.detach().take(places))
    return torch.cat(samples).nan_to_num() if samples else torch.empty(0)


def weight_sample(module: nn.Module) -> dict[str, Tensor]:
    """A few numbers of each parameter in evaluation form, for ``samples_differ``."""
    weights = Architecture(module).evaluation_weights()
    parameters = {name: weight for name, weight in weights.items() if isinstance(weight, nn.Parameter)}
    return {name: sampled_entries([weight]).cpu() for name, weight in parameters.items()}


def samples_differ(before: Mapping[str, Tensor], now: Mapping[str, Tensor]) -> bool:
    """Whether two samples are of other parameters, apart from their device and type."""
    comparable = [name for name, values in now.items() if name in before and before[name].shape == values.shape]
    return not all(torch.equal(before[name].to(now[name]), now[name]) for name in comparable)


def _same_memory(first: Tensor, second: Tensor) -> bool:
    if first.numel() < SHARED_FROM or is_lazy(second):
        return False
    return first.device == second.device and first.data_ptr() == second.data_ptr()


def _differences(weights: Mapping[str, Tensor], live: Mapping[str, Tensor]) -> dict[str, str]:
    faults = {name: f"the weights lack {name}" for name in live if name not in weights}
    for name, tensor in weights.items():
        if name not in live:
            faults[name] = f"the module lacks {name}"
        elif not is_lazy(live[name]) and live[name].shape != tensor.shape:
            shapes = f"{tuple(live[name].shape)} in the module and {tuple(tensor.shape)} in the weights"
            faults[name] = f"{name} has shape {shapes}"
    return faults


def _unsaved_buffers(architecture: Architecture) -> list[str]:
    return [
        f"{prefix}.{name}".lstrip(".")
        for prefix, layer in architecture.layers().items()
        for name in sorted(layer._non_persistent_buffers_set)
    ]
