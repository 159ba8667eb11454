"""TensorBoard's layout and hyperparameter table, and figures for every logger that takes them."""

import html
import re
from collections.abc import Sequence
from typing import Any

import numpy as np
from lightning.pytorch.loggers import Logger, TensorBoardLogger
from lightning.pytorch.utilities import rank_zero_only

from humble_lightning.core.task import Task
from humble_lightning.evaluation.results import Results
from humble_lightning.evaluation.scorecards import Scorecard
from humble_lightning.report import wording


@rank_zero_only
def lay_out(loggers: Sequence[Logger], settings: dict[str, Any], task: Task) -> None:
    """Comes before Lightning's own hyperparameters, since TensorBoard reads only a run's first."""
    card = Scorecard.of(task)
    tags = [f"test_clean/{metric}" for metric in card.headline]
    # TensorBoard takes the columns of all runs from one of them.
    tags += ["test_worst/wrong_answered", "test_transfer/risk", "test_pgd/risk", "test_ood/auroc"]
    layout = {
        "Calibration while training": {
            wording.METRICS[metric]: ["Multiline", [f"(member_\\d+/)?val_clean/{metric}($|/)"]]
            for metric in card.ungated
        },
        "Losses, of every member": {
            "Training": ["Multiline", ["(member_\\d+/)?train.*loss"]],
            "Validation": ["Multiline", ["(member_\\d+/)?val[_/i].*loss", "(member_\\d+/)?val[_/]loss"]],
        },
        "Test, under each condition": {
            wording.METRICS[metric]: ["Multiline", [f"test_[^/]+/{metric}($|/)"]] for metric in card.headline
        },
    }
    plain = {
        key: value if isinstance(value, bool | int | float | str) else str(value) for key, value in settings.items()
    }
    for logger in loggers:
        if isinstance(logger, TensorBoardLogger):
            from torch.utils.tensorboard.summary import hparams

            logger.experiment.add_custom_scalars(layout)
            for summary in hparams(plain, dict.fromkeys(tags, 0)):
                logger.experiment.file_writer.add_summary(summary)


def publish(loggers: Sequence[Logger], results: Results, stage: str, step: int) -> None:
    from PIL import Image

    from humble_lightning.report.figures import draw_figures
    from humble_lightning.report.page import write_page

    figures = draw_figures(results)
    assert results.folder is not None
    write_page([results], results.folder / "report.html", results.name)
    for logger in loggers:
        if isinstance(logger, TensorBoardLogger):
            for name, path in figures.items():
                with Image.open(path) as image:
                    logger.experiment.add_image(
                        f"{stage}_{name}", np.asarray(image.convert("RGB")), step, dataformats="HWC"
                    )
            lines = [wording.gate_sentence(results.summary), *(results.warnings or ["No check found a fault."])]
            logger.experiment.add_text(f"{stage}/checks", "\n\n".join(map(_as_text, lines)), step)
        elif hasattr(type(logger), "log_image"):  # Weights & Biases
            for name, path in figures.items():
                logger.log_image(f"{stage}_{name}", [str(path)])  # type: ignore[attr-defined]
        elif hasattr(type(experiment := getattr(logger, "experiment", None)), "log_artifacts"):  # MLflow
            experiment.log_artifacts(logger.run_id, str(results.folder / "figures"), stage)  # type: ignore[attr-defined, union-attr]


def _as_text(line: str) -> str:
    """TensorBoard reads Markdown."""
    return re.sub(r"([\\`*_\[\]])", r"\\\1", html.escape(line, quote=False))
