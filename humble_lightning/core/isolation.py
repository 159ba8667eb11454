"""Runs a user's module in ways that its author did not plan for, and leaves no trace on it."""

import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
import torch.utils.checkpoint
from torch import nn
from torch.nn.modules.lazy import LazyModuleMixin
from torch.overrides import TorchFunctionMode

# A longer list or dictionary on a module is data, such as a vocabulary, and not a cache.
LARGEST_CACHE = 1000
_TORCHS_OWN = vars(nn.Module()).keys() - {"_buffers"}


def patch(undo: ExitStack, owner: Any, name: str, value: Any) -> None:
    """Sets an attribute on one object until ``undo`` closes."""
    attributes = vars(owner)
    if name in attributes:
        undo.callback(attributes.__setitem__, name, attributes[name])
    else:
        undo.callback(attributes.pop, name, None)
    attributes[name] = value


def mutable_state(layers: Iterable[nn.Module]) -> list[Any]:
    """Where layers may keep what they compute: their attributes and buffers, and their own lists and dictionaries."""
    containers: list[Any] = []
    for layer in layers:
        if isinstance(layer, LazyModuleMixin):  # its first call must last
            continue
        containers.append(vars(layer))
        for name, value in vars(layer).items():
            if name not in _TORCHS_OWN and isinstance(value, list | dict) and len(value) <= LARGEST_CACHE:
                containers.append(value)
    return containers


@contextmanager
def preserved(containers: list[Any]) -> Iterator[None]:
    """Gives the lists and dictionaries their present contents back."""
    saved: list[Any] = [list(each) if isinstance(each, list) else dict(each) for each in containers]
    try:
        yield
    finally:
        for container, contents in zip(containers, saved, strict=True):
            if isinstance(container, list):
                container[:] = contents
                continue
            container.update(contents)
            if len(container) > len(contents):
                for key in container.keys() - contents.keys():
                    del container[key]


def run_plainly(undo: ExitStack) -> None:
    """Turns off compilation and activation checkpointing until ``undo`` closes.

    Compiled code ignores hooks, and would compile again for each kind of draw. A checkpointed block would run again in
    the backward pass, when the draw's weights and masks are gone.
    """
    if "torch._dynamo" in sys.modules and not torch.compiler.is_compiling():
        undo.enter_context(torch.compiler.set_stance("force_eager"))
    patch(undo, torch.utils.checkpoint, "_checkpoint_impl", _call_directly)


def run_in_full_precision(undo: ExitStack) -> None:
    """Makes float32 mean float32 until ``undo`` closes.

    By default a GPU's convolutions round to TF32, and ``set_float32_matmul_precision`` lets products do so on CPUs too.
    A decision near the threshold would then depend on the device and the batch.
    """
    backends: Any = torch.backends
    gpu = (backends.cuda.matmul, backends.cudnn.conv, backends.cudnn.rnn)
    cpu = (backends.mkldnn.matmul, backends.mkldnn.conv, backends.mkldnn.rnn)
    for kernels in (*gpu, *cpu):
        if (precision := kernels.fp32_precision) not in ("ieee", "none"):
            undo.callback(setattr, kernels, "fp32_precision", precision)
            kernels.fp32_precision = "ieee"


def run_without_cudnn(undo: ExitStack, layer: nn.Module) -> None:
    """For a recurrent layer, which cuDNN cannot differentiate in evaluation mode."""
    forward = layer.forward

    def run(*args: Any, **kwargs: Any) -> Any:
        enabled = torch.backends.cudnn.enabled
        torch.backends.cudnn.enabled = False
        try:
            return forward(*args, **kwargs)
        finally:
            torch.backends.cudnn.enabled = enabled

    patch(undo, layer, "forward", run)


def _call_directly(function: Callable[..., Any], args: Any, kwargs: Any, **options: Any) -> Any:
    return function(*args, **kwargs)


class KeepGradients(TorchFunctionMode):
    """Makes ``torch.no_grad()`` do nothing. ``needed`` says whether there was one."""

    needed = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch._C._set_grad_enabled and not args[0]:
            self.needed = True
            return None
        return func(*args, **(kwargs or {}))


class SkipWrites(TorchFunctionMode):
    """Leaves out every operation that would change one of these weights in place. ``found`` says if there was one."""

    def __init__(self, weights: Iterable[torch.Tensor]) -> None:
        super().__init__()
        self.memory = {_memory_of(weight) for weight in weights} - {None}
        self.found = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if _is_write(func) and args and _memory_of(args[0]) in self.memory:
            self.found = True
            return None if func.__name__.startswith("__set") else args[0]
        return func(*args, **(kwargs or {}))


def _memory_of(value: Any) -> int | None:
    plain = type(value) in (torch.Tensor, nn.Parameter) and value.layout == torch.strided and value.numel()
    return value.untyped_storage().data_ptr() if plain else None


def _is_write(func: Any) -> bool:
    name = getattr(func, "__name__", "")
    if name == "__set__":
        return func.__self__.__name__ != "requires_grad"
    return name == "__setitem__" or (name.endswith("_") and not name.endswith("__") and name != "requires_grad_")


def switching_layers(module: nn.Module) -> list[nn.Module]:
    """The innermost layers whose ``train()`` or ``eval()`` changes weights, as when an adapter is merged."""
    found: list[nn.Module] = []
    for layer in reversed(list(module.modules())):
        overridden = type(layer).train is not nn.Module.train or type(layer).eval is not nn.Module.eval
        if overridden and not any(inner in found for inner in layer.modules()) and _writes_on_switching(layer):
            found.append(layer)
    return found


class _WriteAttemptedError(Exception):
    pass


class _ForbidWrites(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        if name == "requires_grad_":
            return args[0]
        if name == "__set__" and func.__self__.__name__ == "requires_grad":
            return None
        if _is_write(func):
            raise _WriteAttemptedError
        return func(*args, **(kwargs or {}))


def _writes_on_switching(layer: nn.Module) -> bool:
    with preserved(mutable_state(layer.modules())), _ForbidWrites():
        try:
            layer.train()
            layer.eval()
        except _WriteAttemptedError:
            return True
    return False
