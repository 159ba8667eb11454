"""Watches a module's own step: to confirm that the adapter feeds the network alike, and to reuse its output."""

from contextlib import ExitStack
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from torch import Tensor, nn

from humble_lightning.core.adapter import Adapter
from humble_lightning.core.draws import nearly_equal
from humble_lightning.core.inputs import Inputs, take_rows
from humble_lightning.core.network import Architecture, layers_in_call_order, uncompiled
from humble_lightning.core.randomness import own_randomness
from humble_lightning.errors import HumbleError
from humble_lightning.trainer import internals

ADVICE = (
    "Describe what the step does with UncertaintyMonitor(adapter=Adapter(forward=lambda module, x: ...)), or move the "
    "preprocessing into forward()."
)


def layers_run(architecture: Architecture, inputs: Inputs) -> list[str]:
    """The first call of a user's module, where a wrong guess about its inputs shows."""
    try:
        return layers_in_call_order(architecture, inputs)
    except (RuntimeError, TypeError, IndexError, KeyError, AttributeError, AssertionError) as error:
        if isinstance(error, torch.OutOfMemoryError):
            raise
        name = type(architecture.module).__name__
        raise HumbleError(f"Calling {name} on a batch's inputs failed ({error}). {ADVICE}") from error


class StepSpy:
    """Call ``before`` and ``after`` around each step. Only the first is checked."""

    def __init__(self, trainer: Trainer, module: LightningModule, adapter: Adapter, paired: bool) -> None:
        self.trainer, self.architecture = trainer, Architecture(module, adapter, paired)
        self.checked, self.reusable = False, not internals.is_compiled(module)
        self._ends: list[nn.Module] = []
        self._hooks = ExitStack()
        self._fed: list[Tensor] = []
        self._returned: list[Tensor] = []

    def before(self, inputs: Inputs) -> None:
        if not self.checked:
            with own_randomness(self.trainer.strategy.root_device), self.trainer.precision_plugin.forward_context():
                order, layers = layers_run(self.architecture, take_rows(inputs, slice(2))), self.architecture.layers()
            self._ends = [layers[name] for name in order[:1] + order[-1:]]
            self._hooks.enter_context(uncompiled())
        self._watch()

    def after(self, inputs: Inputs) -> None:
        """``inputs`` must be a copy from before the step."""
        self.close()
        if self.checked:
            return
        fed, returned = self._fed, self._returned
        self._watch()
        with own_randomness(self.trainer.strategy.root_device), self._hooks:
            outputs = self._call(inputs)
        pairs = [(fed, self._fed[:1]), (returned, self._returned[-1:])]
        agrees = all(any(nearly_equal(t, own[0]) for t in theirs) for theirs, own in pairs if theirs and own)
        if not agrees and self.architecture.adapter.check:
            raise HumbleError(
                f"{type(self.architecture.module).__name__}'s step feeds the network other inputs than the batch "
                f"holds, or the network is random in evaluation mode, so the metrics would be wrong. {ADVICE} If the "
                "difference is meant, pass adapter=Adapter(check=False)."
            )
        self.reusable &= agrees and len(returned) == 1 and torch.equal(returned[0], outputs)
        self.checked, self._returned = True, [outputs]

    def outputs(self, inputs: Inputs) -> Tensor:
        """The network's answer to the latest batch, without a second pass where the step has made one."""
        return self._returned[0] if self.reusable and len(self._returned) == 1 else self._call(inputs)

    def close(self) -> None:
        self._hooks.close()

    def _call(self, inputs: Inputs) -> Tensor:
        with torch.no_grad(), self.architecture.evaluating(), self.trainer.precision_plugin.forward_context():
            return self.architecture.call({}, inputs)

    def _watch(self) -> None:
        self._fed, self._returned = [], []
        if self._ends and not self.checked:
            self._hooks.enter_context(self._ends[0].register_forward_pre_hook(lambda _, x: _keep(self._fed, *x[:1])))
        if self._ends and (self.reusable or not self.checked):
            self._hooks.enter_context(self._ends[1].register_forward_hook(lambda _, x, y: _keep(self._returned, y)))


def _keep(kept: list[Tensor], value: Any = None) -> None:
    if isinstance(value, Tensor):
        kept.append(value.detach().clone())
