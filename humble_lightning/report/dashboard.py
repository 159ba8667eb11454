"""TensorBoard's layout and hyperparameter table, and figures for every logger that takes them."""

import html
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from lightning.pytorch.utilities import rank_zero_only

from humble_lightning.evaluation.results import Results
from humble_lightning.report import wording

# TensorBoard takes the columns of all runs from one of them, so every run names these, with or without attacks.
THREAT_COLUMNS = ("test_worst/wrong_answered", "test_transfer/risk", "test_pgd/risk", "test_ood/auroc")
ANY_MEMBER = r"(member_\d+/)?"

#: A logger of ``lightning.pytorch`` or of ``pytorch_lightning``, whose classes have no common base.
type Logger = Any


@rank_zero_only
def lay_out(
    loggers: Sequence[Logger], settings: dict[str, Any], headline: Sequence[str], ungated: Sequence[str]
) -> None:
    """Gives each TensorBoard logger its custom charts and its table of hyperparameters.

    Call it before Lightning logs its own hyperparameters, since TensorBoard reads only a run's first.

    Args:
        loggers: The Trainer's loggers. Those of other kinds are left alone.
        settings: The hyperparameters.
        headline: The metrics to chart under each test condition, and to show beside the hyperparameters.
        ungated: The metrics that need no gate, which are charted while training.
    """
    columns = [*(f"test_clean/{metric}" for metric in headline), *THREAT_COLUMNS]
    plain_settings = {name: _plain(value) for name, value in settings.items()}
    for logger in filter(_is_tensorboard, loggers):
        from torch.utils.tensorboard.summary import hparams

        logger.experiment.add_custom_scalars(_charts(headline, ungated))
        for summary in hparams(plain_settings, dict.fromkeys(columns, 0)):
            logger.experiment.file_writer.add_summary(summary)


def publish(loggers: Sequence[Logger], results: Results, stage: str, step: int) -> None:
    """Writes a saved run's figures and page into its folder, and hands the figures to each logger that takes them."""
    from humble_lightning.report.page import FIGURES_FOLDER, write_run_report  # matplotlib is slow to import

    assert results.folder is not None
    figures = write_run_report(results)
    for logger in loggers:
        if _is_tensorboard(logger):
            _add_images(logger.experiment, figures, stage, step)
            logger.experiment.add_text(f"{stage}/checks", _checks_text(results), step)
        elif hasattr(type(logger), "log_image"):  # Weights & Biases
            for name, path in figures.items():
                logger.log_image(f"{stage}_{name}", [str(path)])
        elif figures and hasattr(type(getattr(logger, "experiment", None)), "log_artifacts"):  # MLflow
            logger.experiment.log_artifacts(logger.run_id, str(results.folder / FIGURES_FOLDER), stage)


def _is_tensorboard(logger: Logger) -> bool:
    """By name, which covers both packages. Asking for ``experiment`` would start a run on another logger's server."""
    return any(base.__name__ == "TensorBoardLogger" for base in type(logger).__mro__)


def _charts(headline: Sequence[str], ungated: Sequence[str]) -> dict[str, dict[str, Any]]:
    def chart(*tag_patterns: str) -> list[Any]:
        return ["Multiline", list(tag_patterns)]

    return {
        "Calibration while training": {
            wording.metric_name(metric): chart(f"{ANY_MEMBER}val_clean/{metric}($|/)") for metric in ungated
        },
        "Losses, of every member": {
            "Training": chart(f"{ANY_MEMBER}train.*loss"),
            "Validation": chart(f"{ANY_MEMBER}val[_/i].*loss", f"{ANY_MEMBER}val[_/]loss"),
        },
        "Test, under each condition": {
            wording.metric_name(metric): chart(f"test_[^/]+/{metric}($|/)") for metric in headline
        },
    }


def _plain(value: Any) -> bool | int | float | str:
    if isinstance(value, bool | int | float | str):
        return value
    return str(value)


def _add_images(writer: Any, figures: dict[str, Path], stage: str, step: int) -> None:
    from PIL import Image

    for name, path in figures.items():
        with Image.open(path) as image:
            pixels = np.asarray(image.convert("RGB"))
        writer.add_image(f"{stage}_{name}", pixels, step, dataformats="HWC")


def _checks_text(results: Results) -> str:
    paragraphs = [wording.adapter_sentence(results.summary), wording.gate_sentence(results.summary), *results.warnings]
    if not results.warnings and not wording.is_unchecked(results.summary):
        paragraphs.append("No check found a fault.")
    return "\n\n".join(_escape_markdown(paragraph) for paragraph in paragraphs if paragraph)


def _escape_markdown(text: str) -> str:
    return re.sub(r"([\\`*_\[\]])", r"\\\1", html.escape(text, quote=False))
