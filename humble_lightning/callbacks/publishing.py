"""Hands the monitor's settings and results to files and loggers."""

import logging
from collections.abc import Sequence
from pathlib import Path

from lightning.pytorch import Trainer

from humble_lightning.callbacks.method import methods_of
from humble_lightning.core.predictor import Predictor
from humble_lightning.evaluation import Results
from humble_lightning.report import dashboard
from humble_lightning.tasks import task_for
from humble_lightning.trainer import internals
from humble_lightning.trainer.loaders import each_loader
from humble_lightning.witness.finding import Finding

log = logging.getLogger(__name__)


def describe(trainer: Trainer, methods: Sequence[str]) -> str:
    """A run's name by default: its module and its methods."""
    return " + ".join([type(trainer.lightning_module).__name__, *methods])


def numbered(scalars: dict[str, float], loader: int, loaders: int) -> dict[str, float]:
    """With several loaders, keys end as Lightning's own do."""
    suffix = f"/dataloader_idx_{loader}" if loaders > 1 else ""
    return {key + suffix: value for key, value in scalars.items()}


def declare_columns(trainer: Trainer) -> None:
    """Before Lightning logs any hyperparameters."""
    dashboard.declare_columns(trainer.loggers, dict(trainer.lightning_module.hparams))


def lay_out_charts(trainer: Trainer, finding: Finding) -> None:
    """Once the task is known, so that no chart stays blank."""
    validates = trainer.limit_val_batches and each_loader(internals.fit_loaders(trainer, "val"))
    has_members = any(method.role == "ensemble" for method in methods_of(trainer))
    dashboard.lay_out(trainer.loggers, task_for(finding.adapter).ungated if validates else (), has_members)


def publish(
    trainer: Trainer, predictor: Predictor | None, results: Sequence[Results], folder: Path, report: bool
) -> None:
    """Writes each loader's results and then the Predictor, so that a part that cannot be saved loses no figure."""
    several = len(results) > 1
    for number, each in enumerate(results):
        each.save(folder / f"loader_{number}" if several else folder)
        for check in each.summary["checks"]:
            log.warning("%s: %s", each.name, check["message"])
    if predictor is not None:
        predictor.save(folder / "predictor.pt")
    for number, each in enumerate(results if report else ()):
        stage = each.summary["stage"]
        dashboard.publish(trainer.loggers, each, f"{stage}_{number}" if several else stage, each.summary["step"])
    if results[0].summary["stage"] == "test":
        dashboard.add_row(trainer.loggers, results[0], dict(trainer.lightning_module.hparams))
