"""A Predictor as tensors and plain values, which is all that its file holds."""

import dataclasses
import functools
import logging
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from humble_lightning.core.adapter import DATA_SETTINGS, Adapter
from humble_lightning.core.architecture import CALL_ERRORS, Architecture, Traits
from humble_lightning.core.digests import digest
from humble_lightning.core.network import Network
from humble_lightning.core.plain import plain
from humble_lightning.core.savable import Savable, constructor_arguments
from humble_lightning.core.tensors import nearly_equal
from humble_lightning.core.trees import to_device, walk
from humble_lightning.core.twins import used_parameters
from humble_lightning.errors import HumbleError
from humble_lightning.files import atomic

log = logging.getLogger(__name__)

FORMAT = "humble-lightning predictor"
VERSION = 2
CHECKED_OUTPUTS = 4096
_STORABLE = (type(None), bool, int, float, str, bytes, torch.dtype, torch.device)


def save_predictor(predictor: Any, path: str | Path, frozen: bool = True) -> None:
    """Writes the predictor file, unless the user's own parts would come back as something else."""
    architecture = predictor.draws.network.architecture
    module = architecture.module
    blueprint = module.blueprint() if hasattr(type(module), "blueprint") else None
    encoder = _Encoder({} if frozen else _frozen_stand_ins(predictor))
    content = {
        "format": FORMAT,
        "version": VERSION,
        "module": type(module).__name__,
        "blueprint": encoder.encode(blueprint),
        "predictor": encoder.encode(predictor),
        "code_check": _code_check(predictor),
    }
    if encoder.users_classes:
        _check_round_trip(predictor, content, encoder.users_classes)
    with atomic(path) as scratch:
        torch.save(content, scratch)


class _Encoder:
    def __init__(self, stand_ins: dict[int, Any]) -> None:
        self.stand_ins = stand_ins
        # Each original is kept beside its copy, so that its id is not given to another tensor.
        self.on_host: dict[int, tuple[Tensor, Tensor]] = {}
        self.users_classes: set[str] = set()

    def encode(self, value: Any) -> Any:
        if isinstance(value, Architecture):
            return {"kind": "architecture", "arguments": self._architecture(value)}
        if isinstance(value, Savable):
            if not type(value).__module__.startswith("humble_lightning."):
                self.users_classes.add(type(value).__name__)
            return {"kind": value.kind, "arguments": self.encode(constructor_arguments(value))}
        if isinstance(value, Tensor):
            if id(value) in self.stand_ins:
                return self.stand_ins[id(value)]
            if id(value) not in self.on_host:  # what members share is written once
                self.on_host[id(value)] = (value, value.detach().cpu())
            return self.on_host[id(value)][1]
        if dataclasses.is_dataclass(value):
            value = vars(value)
        value = plain(value)
        if isinstance(value, dict):
            return {key: self.encode(part) for key, part in value.items()}
        if isinstance(value, list | tuple):
            return type(value)(map(self.encode, value))
        return value if isinstance(value, _STORABLE) else str(value)

    def _architecture(self, architecture: Architecture) -> dict[str, Any]:
        settings = architecture.adapter.settings()
        functions = [name for name, value in settings.items() if any(callable(part) for _, part in walk(value))]
        return {
            "adapter": self.encode({name: value for name, value in settings.items() if name not in functions}),
            "functions": functions,
            "paired": architecture.paired,
            "traits": self.encode(architecture.traits),
        }


class Decoder:
    """Rebuilds encoded parts around the code of ``module``. ``adapter`` supplies what no file can hold."""

    def __init__(self, module: nn.Module, adapter: Adapter) -> None:
        self.module = module
        self.adapter = adapter
        self._architectures: dict[str, Architecture] = {}
        self._frozen: dict[str, Tensor] = {}

    def decode(self, value: Any) -> Any:
        """The part that ``value`` describes."""
        if isinstance(value, list | tuple):
            return type(value)(map(self.decode, value))
        if not isinstance(value, dict):
            return value
        if value.keys() != {"kind", "arguments"}:
            return {key: self.decode(part) for key, part in value.items()}
        arguments = self.decode(value["arguments"])
        if value["kind"] == "frozen_weight":
            return self._frozen_weight(**arguments)
        if value["kind"] != "architecture":
            return _class_of(value["kind"])(**arguments)
        if (key := repr(arguments)) not in self._architectures:  # members share theirs
            self._architectures[key] = self._architecture(**arguments)
        return self._architectures[key]

    @functools.cached_property
    def _own_weights(self) -> dict[str, Tensor]:
        return Network.of(self.module).weights

    def _frozen_weight(self, name: str, dtype: torch.dtype, checksum: str | None) -> Tensor:
        if name not in self._frozen:
            weight = self._own_weights.get(name, torch.empty(0)).to("cpu", dtype)
            if name not in self._own_weights or checksum not in (None, digest(weight)):
                raise HumbleError(
                    f"The predictor was saved without its frozen weights, and this {type(self.module).__name__}'s "
                    f"{name} is not the one that it was made with. Pass a module with the same pretrained weights."
                )
            self._frozen[name] = weight
        return self._frozen[name]

    def _architecture(
        self, adapter: dict[str, Any], functions: list[str], paired: bool, traits: dict[str, Any]
    ) -> Architecture:
        given = self.adapter.settings()
        needed = [name for name in functions if name in ("forward", "output")]
        if missing := [name for name in needed if name not in given]:
            raise HumbleError(
                f"The adapter's {' and '.join(missing)} was a function, which a file cannot hold. Pass the same "
                "adapter to load_predictor."
            )
        replaced = {name: value for name, value in given.items() if name in (*DATA_SETTINGS, *needed)}
        return Architecture(self.module, Adapter(**adapter | replaced), paired, Traits(**traits))


def _class_of(kind: str) -> type[Savable]:
    if kind not in Savable.kinds:
        raise HumbleError(f"The predictor has a part of the unknown kind {kind!r}. Import the code that defines it.")
    return Savable.kinds[kind]


def _frozen_stand_ins(predictor: Any) -> dict[int, Any]:
    """By the tensors' ids. One that no prediction reads may be random in each new module, and is not checked."""
    network = predictor.draws.network
    architecture = network.architecture
    live = architecture.live_weights()
    frozen = [name for name in network.weights if isinstance(live[name], nn.Parameter) and not live[name].requires_grad]
    used = frozen
    if frozen and (inputs := predictor.inputs.example(2)) is not None:
        with suppress(*CALL_ERRORS):
            used = used_parameters(architecture, to_device(inputs, live[frozen[0]].device))
    stand_ins = {}
    for name, weight in network.weights.items():
        if name in frozen:
            arguments = {"name": name, "dtype": weight.dtype, "checksum": digest(weight) if name in used else None}
            stand_ins[id(weight)] = {"kind": "frozen_weight", "arguments": arguments}
    return stand_ins


@torch.no_grad()
def _code_check(predictor: Any) -> dict[str, Any] | None:
    """The network's answer to made-up inputs, by which loading tells the right code from a look-alike."""
    if (inputs := predictor.inputs.example(2)) is None:
        return None
    try:
        outputs = predictor.draws.plain(predictor.placed(inputs))
    except Exception as error:  # the user's code, on inputs that it may rightly reject
        log.info("The module rejects made-up inputs (%s), so loading will check its weights' shapes only.", error)
        return None
    step = outputs.numel() // CHECKED_OUTPUTS + 1
    return {"outputs": outputs.flatten()[::step].cpu().clone(), "step": step, "coarse": not outputs.is_cpu}


@torch.no_grad()
def _check_round_trip(predictor: Any, content: dict[str, Any], classes: set[str]) -> None:
    architecture = predictor.draws.network.architecture
    advice = (
        f"{' and '.join(sorted(classes))} would not come back from a file as it is, so none was written. Give it an "
        "arguments() method that returns its constructor's arguments, as tensors and plain values."
    )
    try:
        copy = Decoder(architecture.module, architecture.adapter).decode(content["predictor"]).to(predictor.device)
    except CALL_ERRORS as error:
        raise HumbleError(f"{advice} Rebuilding it failed: {error}") from error
    if content["code_check"] is not None:
        inputs = predictor.inputs.example(2)
        original = predictor.observe(inputs)
        rebuilt = copy.observe(inputs)
        if not all(name in rebuilt and nearly_equal(rebuilt[name], values) for name, values in original.items()):
            raise HumbleError(advice)
