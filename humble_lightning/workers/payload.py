"""What a worker needs to repeat the user's fit, written once to a private file that all workers map."""

import operator
import pickle
import types
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import cloudpickle
import torch
from lightning.pytorch import Callback, LightningDataModule, LightningModule
from torch import nn
from torch.nn.utils import parametrize

from humble_lightning.errors import HumbleError
from humble_lightning.trainer.packages import either
from humble_lightning.workers.reinit import Reset

_FAILURES = (TypeError, AttributeError, RuntimeError, ValueError, NotImplementedError, pickle.PicklingError)
_TRAINERS = either("Trainer")


@dataclass
class Payload:
    """The module, its data and the settings of its fit."""

    module: LightningModule
    datamodule: LightningDataModule | None
    #: The parent's own, so that no worker can draw another split. ``None`` where they are made anew each epoch.
    loaders: dict[str, Any] | None
    callbacks: list[Callback]
    settings: dict[str, Any]
    reset: Reset
    #: The number of ranks over which member 0 spreads one batch.
    ranks: int
    backends: dict[str, Any]

    def save(self, path: Path) -> None:
        """Names the attribute at fault, if one cannot be copied."""
        try:
            torch.save(self, path, pickle_module=_PICKLE)
        except _FAILURES as error:
            raise HumbleError(
                f"{_culprit(self, '', set()).lstrip('.')} cannot be copied to the ensemble's workers ({error}). "
                "Create it in on_train_start or on first use, or leave it out in __getstate__."
            ) from error

    @staticmethod
    def load(path: Path, device: torch.device) -> Payload:
        """What was on the parent's device goes to ``device``. The rest is mapped, so that workers share its memory."""

        def place(storage: Any, location: str) -> Any:
            return storage if location == "cpu" else torch.serialization.default_restore_location(storage, str(device))

        return torch.load(path, map_location=place, mmap=True, weights_only=False)  # written by our own parent


def backend_settings() -> dict[str, Any]:
    """The settings of torch that belong to a process and change training."""
    return {
        "deterministic": torch.are_deterministic_algorithms_enabled(),
        "warn_only": torch.is_deterministic_algorithms_warn_only_enabled(),
        "benchmark": torch.backends.cudnn.benchmark,
        "cudnn_deterministic": torch.backends.cudnn.deterministic,
        "matmul": torch.get_float32_matmul_precision(),
        "dtype": torch.get_default_dtype(),
    }


def apply_backend_settings(settings: dict[str, Any]) -> None:
    """Takes what ``backend_settings`` gave."""
    if settings["deterministic"]:
        torch.use_deterministic_algorithms(True, warn_only=settings["warn_only"])
    torch.backends.cudnn.benchmark = settings["benchmark"]
    torch.backends.cudnn.deterministic = settings["cudnn_deterministic"]
    torch.set_float32_matmul_precision(settings["matmul"])
    torch.set_default_dtype(settings["dtype"])


class _Pickler(cloudpickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, _TRAINERS):
            return type(None), ()
        if isinstance(value, types.FunctionType) and hasattr(value, "_torchdynamo_orig_callable"):
            return operator.getitem, ([value._torchdynamo_orig_callable], 0)  # workers run uncompiled
        if isinstance(value, nn.Module) and parametrize.is_parametrized(value):
            plain_class = parametrize.type_before_parametrizations(value)
            return object.__new__, (plain_class,), vars(value), None, None, _restore_parametrized
        try:
            return super().reducer_override(value)
        except NameError:  # from a function's annotation that only a type checker can read
            return super().reducer_override(_without_annotations(value))


def _restore_parametrized(layer: nn.Module, state: dict[str, Any]) -> None:
    """torch refuses to pickle such a layer, whose class it makes on the fly. This makes the class again."""
    vars(layer).update(state)
    parametrize._inject_new_class(layer)
    for name in layer.parametrizations:  # type: ignore[union-attr]
        parametrize._inject_property(layer, name)


def _without_annotations(function: types.FunctionType) -> types.FunctionType:
    bare = types.FunctionType(
        function.__code__,
        function.__globals__,
        None,
        function.__defaults__,
        function.__closure__,
        function.__kwdefaults__,
    )
    for name in ("__module__", "__name__", "__qualname__", "__doc__", "__dict__"):
        setattr(bare, name, getattr(function, name))
    return bare


_PICKLE = types.SimpleNamespace(__name__="cloudpickle", Pickler=_Pickler)


def _culprit(value: Any, path: str, seen: set[int]) -> str:
    """The path of the innermost attribute that cannot be pickled."""
    seen.add(id(value))
    if isinstance(value, list | tuple):
        parts = {f"[{index}]": part for index, part in enumerate(value)}
    else:
        items = value if isinstance(value, Mapping) else getattr(value, "__dict__", {})
        parts = {"" if name == "_modules" else f".{name}": part for name, part in items.items()}
    for name, part in parts.items():
        if id(part) not in seen:
            try:
                torch.save(part, _Discard(), pickle_module=_PICKLE)  # type: ignore[arg-type]
            except _FAILURES:
                return _culprit(part, path + name, seen)
    return path


class _Discard:
    def write(self, data: bytes) -> int:
        return len(data)

    def flush(self) -> None:
        pass
