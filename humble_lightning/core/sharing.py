"""Finds the part of a pass that all draws have in common, and runs it once."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from humble_lightning.core.architecture import Architecture
from humble_lightning.core.isolation import patch
from humble_lightning.core.trees import map_tensors, tensors_in


class Meter(TorchFunctionMode):
    """Sizes the activations of one pass, before and after the first thing that differs between draws.

    Args:
        overrides: The tensors that differ between draws.
    """

    def __init__(self, overrides: Iterable[Tensor]) -> None:
        super().__init__()
        self.overrides = {id(tensor) for tensor in overrides}
        self.diverged = False
        self.shared = 0
        self.separate = 0
        self.widest = 0
        self.widest_shared = 0
        self._finished: dict[str, bool] = {}

    def touch(self) -> None:
        """Notes that a noise has come in."""
        self.diverged = True

    @contextmanager
    def watching(self, architecture: Architecture) -> Iterator[None]:
        """Meters what runs inside."""

        def note(name: str) -> None:
            self._finished[name] = not self.diverged

        with ExitStack() as hooks:
            for name, layer in architecture.layers().items():
                hooks.enter_context(layer.register_forward_hook(lambda *_, name=name: note(name)))  # type: ignore[misc]
            with self:
                yield

    def shared_layers(self) -> list[str]:
        """The outermost layers of which every call ended before the first difference."""
        early = {name for name, in_time in self._finished.items() if name and in_time}
        return [name for name in self._finished if name in early and early.isdisjoint(_containers(name))]

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if not self.diverged and tensors_in(result):
            self.diverged = any(id(argument) in self.overrides for argument in tensors_in((args, kwargs)))
        if isinstance(result, Tensor) and result._base is None:
            if self.diverged:
                self.separate += result.numel()
                self.widest = max(self.widest, result.numel())
            else:
                self.shared += result.numel()
                self.widest_shared = max(self.widest_shared, result.numel())
        return result


@contextmanager
def running_once(architecture: Architecture, names: list[str]) -> Iterator[Callable[[], None]]:
    """These layers compute in the first pass, and repeat their results in all others. Yields what begins a pass."""
    calls: Counter[str] = Counter()

    def remembering(name: str, layer: nn.Module) -> Callable[..., Any]:
        forward = layer.forward
        results: list[Any] = []

        def run(*args: Any, **kwargs: Any) -> Any:
            if calls[name] == len(results):
                results.append(forward(*args, **kwargs))
            calls[name] += 1
            return map_tensors(Tensor.clone, results[calls[name] - 1])  # later layers may work in place

        return run

    layers = architecture.layers() if names else {}
    with ExitStack() as undo:
        for name in names:
            patch(undo, layers[name], "forward", remembering(name, layers[name]))
        yield calls.clear


def _containers(name: str) -> list[str]:
    steps = name.split(".")
    return [".".join(steps[:count]) for count in range(1, len(steps))]
