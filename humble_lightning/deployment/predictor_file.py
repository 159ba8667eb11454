"""Opens the predictor file, of any released version. ``core/encoding.py`` writes it."""

import importlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import nn

from humble_lightning.core.adapter import Adapter, as_adapter
from humble_lightning.core.encoding import FORMAT, VERSION, Decoder
from humble_lightning.core.predictor import Predictor
from humble_lightning.core.savable import import_parts
from humble_lightning.core.tensors import nearly_equal
from humble_lightning.deployment.migrations import MIGRATIONS
from humble_lightning.errors import HumbleError
from humble_lightning.files import check_version, read_tensors


@torch.inference_mode(False)
def load_predictor(
    path: str | Path, module: nn.Module | None = None, adapter: Adapter | Callable[[Any], Any] | None = None
) -> Predictor:
    """Opens a saved Predictor. No code in the file is run.

    Args:
        path: The file.
        module: An instance of your own module, which supplies only its code. Not needed for this package's modules.
        adapter: The adapter that was used, if its ``forward`` or ``output`` was a function, which no file can hold.

    Returns:
        The Predictor, on the CPU.
    """
    content = read_predictor_file(path)
    if module is None:
        if content["blueprint"] is None:
            raise HumbleError(
                f"{path} was made from your own {content['module']}. Supply its code: "
                f"load_predictor(path, module={content['module']}(...)), or --model on the command line."
            )
        with _as_damage(path):
            module = build_module(content["blueprint"])
    importlib.import_module("humble_lightning.core.union")
    for package in ("tasks", "methods", "scores"):
        import_parts(f"humble_lightning.{package}")
    decoder = Decoder(module, as_adapter(adapter))
    with _as_damage(path):
        predictor = decoder.decode(content["predictor"])
        _check_code(predictor, content, module, path)
    return predictor


def _check_code(predictor: Predictor, content: dict[str, Any], module: nn.Module, path: str | Path) -> None:
    if (check := content["code_check"]) is None:
        return
    network = predictor.draws.network
    # Version 1 holds its inputs, and all of their outputs.
    inputs = check["inputs"] if "inputs" in check else predictor.placed(predictor.inputs.example(2))
    if network.architecture.traits.rank is None:
        network.architecture.inspect(inputs, network.weights)
    with torch.no_grad():
        outputs = predictor.draws.plain(inputs).flatten()[:: check.get("step", 1)]
    # A file written on a GPU carries that device's coarser rounding.
    if not nearly_equal(outputs.bfloat16() if check["coarse"] else outputs, check["outputs"].flatten()):
        raise HumbleError(
            f"This {type(module).__name__} has the right weights but computes something else than the "
            f"{content['module']} that {path} was made from. Its code or settings differ."
        )


def read_predictor_file(path: str | Path) -> dict[str, Any]:
    """The file's content, in the newest format."""
    content = read_tensors(path, "predictor file")
    if content.get("format") != FORMAT:
        hint = " It is a checkpoint: testing it writes predictor.pt." if "state_dict" in content else ""
        raise HumbleError(f"{path} is not a predictor file.{hint}")
    check_version(str(path), content.get("version"), VERSION)
    with _as_damage(path):
        for version in range(content["version"], VERSION):
            content = MIGRATIONS[version](content) | {"version": version + 1}
        if missing := {"module", "blueprint", "predictor", "code_check"} - content.keys():
            raise KeyError(min(missing))
    return content


@contextmanager
def _as_damage(path: str | Path) -> Iterator[None]:
    try:
        yield
    except HumbleError:
        raise
    except Exception as error:  # a wrong entry fails with whichever error its value happens to cause
        raise HumbleError(
            f"{path} is damaged, or does not fit this module ({type(error).__name__}: {error})."
        ) from error


def build_module(blueprint: dict[str, Any]) -> nn.Module:
    """One of this package's modules, and never any other class that a file may name."""
    models = importlib.import_module("humble_lightning.models")
    if blueprint["name"] not in models.__all__:
        raise HumbleError(f"This release has no module {blueprint['name']!r}. Upgrade humble-lightning.")
    with torch.random.fork_rng(devices=[]):
        return getattr(models, blueprint["name"])(**blueprint["arguments"])
