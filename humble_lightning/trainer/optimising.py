"""What methods that change training ask of a Trainer: which weights it moves, and when it stops."""

from collections.abc import Mapping
from typing import Any

from lightning.pytorch import Trainer
from torch import Tensor

from humble_lightning.errors import HumbleError
from humble_lightning.trainer import internals
from humble_lightning.trainer.packages import either


def param_groups(trainer: Trainer) -> list[dict[str, Any]]:
    """Those of all its optimisers."""
    return [group for optimizer in trainer.optimizers for group in optimizer.param_groups]


def check_optimised(trainer: Trainer, weights: Mapping[str, Tensor]) -> None:
    """Refuses optimisers that lack one of these named weights, which a method has added."""
    optimised = {id(weight) for group in param_groups(trainer) for weight in group["params"]}
    for name, weight in weights.items():
        if id(weight) not in optimised:
            raise HumbleError(f"The optimiser lacks {name}. Build it from parameters() in configure_optimizers.")


def may_stop_early(trainer: Trainer) -> bool:
    """Whether a callback can end the fit before its last step."""
    return bool(internals.callbacks(trainer, either("callbacks.EarlyStopping", "callbacks.Timer")))


def is_endless(trainer: Trainer) -> bool:
    """Whether neither epochs nor steps are limited."""
    return (trainer.max_epochs or -1) < 0 and trainer.max_steps < 0
