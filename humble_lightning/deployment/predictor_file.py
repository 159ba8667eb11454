"""The predictor file: tensors and plain values under a format version."""

import importlib
import logging
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from humble_lightning.core.adapter import Adapter
from humble_lightning.core.draws import nearly_equal
from humble_lightning.core.inputs import to_device
from humble_lightning.core.network import Architecture
from humble_lightning.core.predictor import Predictor
from humble_lightning.core.savable import Savable
from humble_lightning.errors import HumbleError
from humble_lightning.files import atomic, check_version, read_tensors

log = logging.getLogger(__name__)

FORMAT = "humble-lightning predictor"
VERSION = 1


def save_predictor(predictor: Predictor, path: str | Path) -> None:
    module = predictor.draws.network.architecture.module
    content = {
        "format": FORMAT,
        "version": VERSION,
        "module": type(module).__name__,
        "blueprint": module.blueprint() if hasattr(type(module), "blueprint") else None,  # type: ignore[operator]
        "predictor": _encode(predictor, {}),
        "witness": _witness(predictor),
    }
    with atomic(path) as scratch:
        torch.save(content, scratch)


@torch.inference_mode(False)
def load_predictor(path: str | Path, module: nn.Module | None = None, adapter: Adapter | None = None) -> Predictor:
    """Opens a saved Predictor on the CPU.

    Args:
        path: The file.
        module: An instance of your own module, which supplies only its code. Not needed for this package's modules.
        adapter: The adapter that was used, if its ``forward`` or ``output`` was a function, which no file can hold.
    """
    content = read_predictor_file(path)
    if module is None:
        if content["blueprint"] is None:
            raise HumbleError(
                f"{path} was made from your own {content['module']}. Supply its code: "
                f"load_predictor(path, module={content['module']}(...)), or --model on the command line."
            )
        module = build_module(content["blueprint"])
    predictor = _decode(content["predictor"], module, adapter)
    if (witness := content["witness"]) is not None:
        with torch.no_grad():
            outputs = predictor.draws.network(witness["inputs"])
        # A file written on a GPU carries that device's coarser rounding.
        if not nearly_equal(outputs.bfloat16() if witness["coarse"] else outputs, witness["outputs"]):
            raise HumbleError(
                f"This {type(module).__name__} has the right weights but computes something else than the "
                f"{content['module']} that {path} was made from. Its code or settings differ."
            )
    return predictor


def read_predictor_file(path: str | Path) -> dict[str, Any]:
    content = read_tensors(path, "predictor file")
    if content.get("format") != FORMAT:
        hint = " It is a checkpoint: testing it writes predictor.pt." if "state_dict" in content else ""
        raise HumbleError(f"{path} is not a predictor file.{hint}")
    check_version(str(path), content.get("version"), VERSION)
    return content


def build_module(blueprint: dict[str, Any]) -> nn.Module:
    """One of this package's modules, and never any other class that a file may name."""
    models = importlib.import_module("humble_lightning.models")
    if blueprint["name"] not in models.__all__:
        raise HumbleError(f"This release has no module {blueprint['name']!r}. Upgrade humble-lightning.")
    with torch.random.fork_rng(devices=[]):
        return getattr(models, blueprint["name"])(**blueprint["arguments"])


@torch.no_grad()
def _witness(predictor: Predictor) -> dict[str, Any] | None:
    """The network's answer to made-up inputs, by which loading tells the right code from a look-alike."""
    if not predictor.inputs.tensors:
        return None
    inputs = predictor.inputs.example(2)
    try:
        outputs = predictor.draws.network(to_device(inputs, predictor.device))
    except Exception as error:  # the user's code, on inputs that it may rightly reject
        log.info("The module rejects made-up inputs (%s), so loading will check its weights' shapes only.", error)
        return None
    return {"inputs": inputs, "outputs": outputs.cpu(), "coarse": not outputs.is_cpu}


def _encode(value: Any, on_host: dict[int, Tensor]) -> Any:
    if isinstance(value, Architecture):
        parts = {"forward": value.adapter.forward, "output": value.adapter.output}
        functions = [name for name, part in parts.items() if callable(part)]
        plain = {name: part for name, part in parts.items() if name not in functions}
        return {"kind": "architecture", "arguments": {"adapter": plain, "functions": functions, "paired": value.paired}}
    if isinstance(value, Savable):
        return {"kind": value.kind, "arguments": _encode(value.arguments(), on_host)}
    if isinstance(value, Tensor):
        return on_host.setdefault(id(value), value.detach().cpu())  # what members share is written once
    if isinstance(value, dict):
        return {key: _encode(part, on_host) for key, part in value.items()}
    return [_encode(part, on_host) for part in value] if isinstance(value, list) else value


def _decode(value: Any, module: nn.Module, adapter: Adapter | None) -> Any:
    if isinstance(value, list):
        return [_decode(part, module, adapter) for part in value]
    if not isinstance(value, dict):
        return value
    if value.keys() != {"kind", "arguments"}:
        return {key: _decode(part, module, adapter) for key, part in value.items()}
    kind, arguments = value["kind"], _decode(value["arguments"], module, adapter)
    if kind == "architecture":
        if arguments["functions"] and adapter is None:
            raise HumbleError(
                f"The adapter's {' and '.join(arguments['functions'])} was a function, which a file cannot hold. "
                "Pass the same adapter to load_predictor."
            )
        functions = {name: getattr(adapter, name) for name in arguments["functions"]}
        return Architecture(module, Adapter(**arguments["adapter"], **functions), arguments["paired"])
    if kind not in Savable.kinds:
        # A method registers its parts when its file is imported; most predictors need none, nor Lightning.
        for package in ("callbacks", "models"):
            importlib.import_module(f"humble_lightning.{package}")
    if kind not in Savable.kinds:
        raise HumbleError(f"The predictor has a part of the unknown kind {kind!r}. Import the code that defines it.")
    return Savable.kinds[kind](**arguments)
