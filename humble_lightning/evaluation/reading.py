"""From a module and its first batch to an architecture and a task whose answers can be trusted."""

import dataclasses
import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from humble_lightning.core.adapter import DATA_SETTINGS, Adapter
from humble_lightning.core.aims import Aims
from humble_lightning.core.architecture import Architecture
from humble_lightning.core.batch import Batch
from humble_lightning.core.network import Network
from humble_lightning.core.predictor import Predictor
from humble_lightning.core.task import Task
from humble_lightning.core.tensors import nearly_equal
from humble_lightning.core.trees import Inputs, take_rows, to_device
from humble_lightning.errors import HumbleError
from humble_lightning.methods.own import own_draws
from humble_lightning.tasks import task_for
from humble_lightning.witness.finding import Finding, by_shapes, declared_by
from humble_lightning.witness.rehearsal import rehearse
from humble_lightning.witness.stages import split_for

INSPECTED_ROWS = 16


def peek[T](batches: Iterable[T], what: str) -> tuple[T, Iterator[T]]:
    """The first batch, and all of them with it. ``what`` names the data, in case there is none."""
    remaining = iter(batches)
    for first in remaining:
        return first, itertools.chain([first], remaining)
    raise HumbleError(f"The {what} data has no rows.")


def with_tensors(batches: Iterable[Any]) -> Iterator[Any]:
    """Stored outputs and labels are often NumPy arrays."""

    def converted(part: Any) -> Any:
        return torch.from_numpy(part.copy()) if isinstance(part, np.ndarray) and part.dtype.kind in "fiub" else part

    for batch in batches:
        yield type(batch)(map(converted, batch)) if type(batch) in (tuple, list) else batch


def uncalibrated(module: nn.Module, declared: Adapter, batch: Any, aims: Aims) -> Predictor:
    """A Predictor of the module's own draws that answers everything. A step of the module's is watched on ``batch``."""
    declared = declared_by(module, declared)
    batch = to_device(batch, next(module.parameters(), torch.empty(0)).device)
    findings = [found for stage in ("test", "validation") if (found := rehearse(module, stage, declared, batch))]
    usable = [finding for finding in findings if not finding.own_modes]
    finding = max(usable, key=lambda finding: finding.checked, default=None)
    finding = finding or Finding(by_shapes(module, declared, batch))
    task = task_for(finding.adapter, aims)
    network = Network.snapshot(Architecture(module, finding.adapter, task.paired))
    inspect_network(network.architecture, task, network.architecture.split(batch).inputs, network.weights)
    draws = own_draws(network, torch.Generator().manual_seed(0))
    return Predictor(draws, task, aims=aims, info={"adapter": finding.summary(module)}).to(network.reference.device)


def batches_for(predictor: Predictor, loader: Iterable[Any], adapter: Adapter, stage: str | None) -> Iterator[Batch]:
    """A loader's batches, taken apart as in calibration unless ``adapter`` says otherwise."""
    architecture = predictor.draws.network.architecture
    given = declared_by(architecture.module, adapter).settings()
    changes = {name: value for name, value in given.items() if name in DATA_SETTINGS}
    return split_for(stage, architecture, loader, dataclasses.replace(architecture.adapter, **changes))


@torch.no_grad()
def inspect_network(architecture: Architecture, task: Task, inputs: Inputs, weights: Mapping[str, Tensor]) -> Tensor:
    """Finds the architecture's traits, and refuses outputs that the task cannot take. Returns a few rows' outputs."""
    if architecture.traits.rank is None:
        architecture.inspect(inputs, weights)
    with architecture.evaluating(), _Squashes() as squashes:
        outputs = architecture.first_call(weights, architecture.batch(inputs).sample(INSPECTED_ROWS))
    task.check_outputs(outputs, any(outputs.data_ptr() == result.data_ptr() for result in squashes.last))
    return outputs


@torch.no_grad()
def check_repeatable(architecture: Architecture, inputs: Inputs, weights: Mapping[str, Tensor]) -> None:
    """Refuses a network that gives one input different outputs, for which no threshold would hold."""
    batch = architecture.batch(inputs)
    with architecture.evaluating():
        if batch.cuttable:
            last = min(3, len(batch) - 1)
            first = architecture.call(weights, take_rows(inputs, [0, last, last]))[0]
            second = architecture.call(weights, take_rows(inputs, [0, 0]))[0]
        else:
            first = architecture.call(weights, inputs)
            second = architecture.call(weights, inputs)
    if not nearly_equal(first, second):
        raise HumbleError(
            "The module gives the same input different outputs from call to call, or beside other rows, even in "
            "evaluation mode, so no threshold would hold. Look for dropout or noise that ignores self.training, and "
            "for normalisation over the batch."
        )


class _Squashes(TorchFunctionMode):
    """Keeps the result of the latest softmax or sigmoid."""

    def __init__(self) -> None:
        super().__init__()
        self.last: list[Tensor] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        name = getattr(func, "__name__", "")
        if name in ("softmax", "sigmoid"):
            self.last = [result]
        elif name.endswith("_") and not name.startswith("_"):
            self.last = []  # changed in place since
        return result
