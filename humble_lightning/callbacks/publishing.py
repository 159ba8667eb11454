"""Hands the monitor's settings and results to files and loggers."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from lightning.pytorch import Trainer

from humble_lightning.callbacks.method import methods_of
from humble_lightning.core.aims import Aims
from humble_lightning.core.predictor import Predictor
from humble_lightning.evaluation import Results
from humble_lightning.report import dashboard
from humble_lightning.tasks import tasks_for
from humble_lightning.trainer.witnessing import declared, known_finding

log = logging.getLogger(__name__)


def describe(trainer: Trainer, methods: Sequence[str]) -> str:
    """A run's name by default: its module and its methods."""
    return " + ".join([type(trainer.lightning_module).__name__, *methods])


def numbered(scalars: dict[str, float], loader: int, loaders: int) -> dict[str, float]:
    """With several loaders, keys end as Lightning's own do."""
    suffix = f"/dataloader_idx_{loader}" if loaders > 1 else ""
    return {key + suffix: value for key, value in scalars.items()}


def lay_out(trainer: Trainer, monitor: Any) -> None:
    """Sets the dashboards up before any step has run, and so for every task that the project may turn out to have."""
    finding = known_finding(trainer)
    tasks = list(tasks_for(finding.adapter if finding else declared(trainer)))
    aims = monitor.aims
    # Capitals sort first, and TensorBoard shows the first five.
    own = {
        "Name": monitor.name or "",
        "Method": describe(trainer, [type(method).__name__ for method in methods_of(trainer)]),
        "Score": getattr(monitor.score, "name", monitor.score) or "default",
        "Gate": _gate(aims),
        "Temperature": aims.temperature,
    }
    headline = list(dict.fromkeys(metric for task in tasks for metric in task.headline))
    ungated = list(dict.fromkeys(metric for task in tasks for metric in task.ungated))
    dashboard.lay_out(trainer.loggers, dict(trainer.lightning_module.hparams) | own, headline, ungated)


def _gate(aims: Aims) -> str:
    if aims.deferral_cost is not None:
        return f"cost {aims.deferral_cost:g}"
    return f"risk {aims.max_risk:g}" if aims.max_risk else f"defer {aims.share:g}"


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
