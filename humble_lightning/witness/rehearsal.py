"""Watches a step outside its own loop, where the finding is needed before that loop runs, or without it."""

import logging
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import Any

import torch
from torch import Tensor, nn

from humble_lightning.core import isolation
from humble_lightning.core.adapter import Adapter
from humble_lightning.core.randomness import probing
from humble_lightning.core.signatures import signature_of
from humble_lightning.core.trees import map_tensors, tensors_in
from humble_lightning.witness.finding import Finding, witness

log = logging.getLogger(__name__)


class _StepFailedError(Exception):
    pass


def has_step(module: nn.Module, stage: str) -> bool:
    """Whether the module has a ``training``, ``validation`` or ``test`` step of its own."""
    return _is_own(module, f"{stage}_step")


def rehearse(module: nn.Module, stage: str, declared: Adapter, batch: Any, **options: Any) -> Finding | None:
    """What one of the module's steps shows on ``batch``, or ``None`` if it cannot run here.

    The step logs nothing, and what it changes on the module, its metrics among them, is put back. ``options`` are
    those of ``witness``.
    """
    if not (declared.check and has_step(module, stage)):
        return None
    step = step_of(module, stage)
    batch = map_tensors(Tensor.clone, batch)

    def run() -> None:
        try:
            step(batch)
        except Exception as error:  # the user's code, which may rely on its loop in any way
            raise _StepFailedError from error

    device = next(iter(tensors_in(batch)), torch.empty(0)).device
    with ExitStack() as undo, torch.no_grad(), probing(module, device):
        muffle(undo, module)
        with suppress(RuntimeError):  # the hook may need a Trainer
            _enter_modes(module, stage)
        try:
            return witness(module, declared, batch, run, **options)[1]
        except _StepFailedError as error:
            log.debug("The %s step cannot run outside its loop: %r", stage, error.__cause__)
            return None


def step_of(module: nn.Module, stage: str) -> Callable[[Any], Any]:
    """One of the module's steps, as a function of the batch alone."""
    step = getattr(module, f"{stage}_step")
    signature = signature_of(step)
    positions = [0] * (max(len(signature.required), min(2, len(signature.names))) - 1)
    return lambda batch: step(batch, *positions)


def muffle(undo: ExitStack, module: nn.Module) -> None:
    """Until ``undo`` closes the module logs nothing, and then what its steps changed on it is put back."""
    layers = list(module.modules())
    undo.enter_context(isolation.preserved(isolation.mutable_state(layers)))
    for layer in layers:
        _copy_accumulators(layer)
    for name in ("log", "log_dict", "print"):
        isolation.patch(undo, module, name, _nothing)


def _copy_accumulators(layer: nn.Module) -> None:
    """A metric adds to its state in place."""
    for slots in (vars(layer), layer._buffers):
        tensors = {name: value for name, value in slots.items() if isinstance(value, Tensor)}
        slots.update({name: value.clone() for name, value in tensors.items() if not nn.parameter.is_lazy(value)})


def _enter_modes(module: nn.Module, stage: str) -> None:
    """As the loop would set them, unless that changes weights too."""
    for layer in module.modules():
        layer.training = False
    hook = f"on_{stage}_model_eval"
    if _is_own(module, hook) and not isolation.switching_layers(module):
        getattr(module, hook)()


def _is_own(module: nn.Module, method: str) -> bool:
    """Whether the module has a method that is not Lightning's default."""
    found = getattr(type(module), method, None)
    return found is not None and not found.__module__.endswith((".core.module", ".core.hooks"))


def _nothing(*args: Any, **kwargs: Any) -> None:
    pass
