"""Variational inference in a user's own network."""

import functools
from collections.abc import Mapping
from typing import Any

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.utilities import rank_zero_info
from torch import Tensor

from humble_lightning.callbacks.method import Context, Method
from humble_lightning.core.draws import Draws
from humble_lightning.core.network import Network
from humble_lightning.errors import HumbleError, check_count, check_positive
from humble_lightning.methods.variational import (
    DEFAULT_SAMPLES,
    INITIAL_STD,
    kl_divergence,
    make_variational,
    variational_draws,
)
from humble_lightning.trainer import internals
from humble_lightning.trainer.loaders import row_total


class Variational(Method):
    """Makes Linear and Conv layers variational, with their weights as the means, and adds the KL term to the loss.

    The loss must be a mean over the batch's rows.

    Args:
        layers: Names or patterns of layers or their containers. All by default.
        samples: The number of weight samples.
        prior_std: Of the zero-mean Gaussian prior on each weight. By default ``2 / sqrt(fan-in)``, and at least 0.1.
        initial_std: Of each weight, when training starts.
        kl_weight: The factor on the KL divergence for each training row. Below 1 the posterior is narrower.
        rows: The number of training rows, where the loader cannot tell.
        add_kl: ``False`` if your ``training_step`` adds the term itself.
    """

    trains = True

    def __init__(
        self,
        layers: list[str] | None = None,
        samples: int = DEFAULT_SAMPLES,
        prior_std: float | None = None,
        initial_std: float = INITIAL_STD,
        kl_weight: float = 1.0,
        rows: int | None = None,
        add_kl: bool = True,
    ) -> None:
        super().__init__()
        self.layers, self.samples, self.add_kl = layers, check_count("samples", samples, 2), add_kl
        self.prior_std = prior_std if prior_std is None else check_positive("prior_std", prior_std)
        self.initial_std = check_positive("initial_std", initial_std)
        self.kl_weight = check_positive("kl_weight", kl_weight)
        self.rows = rows if rows is None else check_count("rows", rows)

    def draws(self, network: Network, context: Context) -> Draws:
        return variational_draws(network, self.samples, context.generator)

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        super().setup(trainer, pl_module, stage)
        if stage == "fit" and self.add_kl and not pl_module.automatic_optimization:
            raise HumbleError(
                "Under manual optimisation the KL term cannot be added for you. Add `kl_divergence(self) / "
                "training_rows` to the loss before manual_backward, and set Variational(add_kl=False)."
            )
        converted, skipped = make_variational(pl_module, self.layers, self.prior_std, self.initial_std)
        if stage == "fit":
            reasons = "".join(f" Skipped {name}: {reason}." for name, reason in skipped.items())
            rank_zero_info(f"Variational layers: {', '.join(converted)}.{reasons}")

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        super().on_train_start(trainer, pl_module)
        optimised = {id(w) for optimizer in trainer.optimizers for g in optimizer.param_groups for w in g["params"]}
        for name, weight in pl_module.named_parameters():
            if name.endswith("_log_std") and id(weight) not in optimised:
                raise HumbleError(f"The optimiser lacks {name}. Build it from parameters() in configure_optimizers.")
        if not self.add_kl:
            return
        step, rows = pl_module.training_step, self.rows or training_rows(trainer)

        @functools.wraps(step)
        def step_with_kl(*args: Any, **kwargs: Any) -> Any:
            result: Any = step(*args, **kwargs)
            if isinstance(result, Mapping):
                return {**result, "loss": with_kl(pl_module, result["loss"], self.kl_weight, rows)}
            return result if result is None else with_kl(pl_module, result, self.kl_weight, rows)

        internals.patch(self.undo, pl_module, "training_step", step_with_kl)

    def _competes_with(self, module: LightningModule) -> bool:
        return hasattr(module, "own_draws")


def with_kl(module: LightningModule, loss: Tensor, weight: float, rows: int) -> Tensor:
    """The negative evidence lower bound for each row. Its two parts are logged apart."""
    kl = kl_divergence(module) / rows
    module.log_dict({"variational/data_loss": loss.detach(), "variational/kl_per_row": kl.detach()}, batch_size=1)
    return loss + weight * kl


def training_rows(trainer: Trainer) -> int:
    rows = row_total(internals.fit_loaders(trainer, "train"))
    if rows is None:
        raise HumbleError("The KL term is divided by the number of training rows, which the loader hides. Set rows=.")
    return rows
