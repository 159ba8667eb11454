"""Which of a member's weights its checkpoint need not hold, and which it holds besides those that it trains."""

from collections.abc import Callable, Collection
from contextlib import ExitStack
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from torch import Tensor, nn

from humble_lightning.core.architecture import Architecture, plain_name
from humble_lightning.core.network import sampled_entries, samples_differ, weight_sample
from humble_lightning.trainer.callback import HumbleCallback
from humble_lightning.trainer.witnessing import wrap_step

#: The key, in a member's checkpoint, of the names of the weights that are member 0's.
SHARED = "shared_with_member_0"


class FrozenWeights:
    """Tells which of a module's frozen parameters are still as they were when it was made."""

    def __init__(self, module: nn.Module) -> None:
        self.module = module
        self._first = {name: sampled_entries([weight]).cpu() for name, weight in self._frozen().items()}

    def unchanged(self) -> set[str]:
        """Their names."""
        samples = {name: sampled_entries([weight]).cpu() for name, weight in self._frozen().items()}
        first = self._first
        return {name for name, now in samples.items() if name in first and torch.equal(first[name].to(now), now)}

    def _frozen(self) -> dict[str, Tensor]:
        weights = self.module.named_parameters(remove_duplicate=False)
        return {plain_name(name): weight for name, weight in weights if not weight.requires_grad}


def without_shared(checkpoint: dict[str, Any], names: Collection[str]) -> dict[str, Any]:
    """A member's checkpoint without the weights that member 0 has too."""
    state = checkpoint["state_dict"]
    own = {name: tensor for name, tensor in state.items() if plain_name(name) not in names}
    return checkpoint | {"state_dict": own, SHARED: sorted(names)}


class EvaluatedWeights(HumbleCallback):
    """Keeps the weights that a member is evaluated with, where they are not those that it trains.

    That is so where the project's hooks swap an average in for validation, and where ``eval()`` merges an adapter.
    It comes first among a member's callbacks, so that it sees the weights before any other swaps them.
    """

    def __init__(self) -> None:
        super().__init__()
        self.load_state(None)

    def save_state(self, trainer: Trainer, weights_only: bool) -> dict[str, Any]:
        architecture = Architecture(trainer.lightning_module)
        live = architecture.live_weights()
        merged = {
            name: each.detach() for name, each in architecture.evaluation_weights().items() if each is not live[name]
        }
        return {"swapped": self.swapped, "merged": merged}

    def load_state(self, state: dict[str, Any] | None) -> None:
        self.swapped: dict[str, Tensor] = state["swapped"] if state else {}

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        trained = weight_sample(pl_module)
        once = self.undo.enter_context(ExitStack())

        def around(batch: Any, step: Callable[[], Any]) -> Any:
            once.close()
            if samples_differ(trained, now := weight_sample(pl_module)):
                weights = Architecture(pl_module).evaluation_weights()
                frozen = {
                    name for name in now if not weights[name].requires_grad and torch.equal(now[name], trained[name])
                }
                self.swapped = {
                    name: each.detach().to("cpu", copy=True) for name, each in weights.items() if name not in frozen
                }
            return step()

        wrap_step(once, pl_module, "validation", around)

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.undo.close()
