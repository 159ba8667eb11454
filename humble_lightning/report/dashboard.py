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
from humble_lightning.report.answer import answer, findings
from humble_lightning.report.verdicts import description

# TensorBoard takes the columns of all runs from one of them, and shows the first five. So every run names the same.
COLUMNS = ("test_clean/deferral", "test_clean/risk", "test_clean/ece", "test_clean/nll", "test_worst/wrong_answered")
#: Capitals sort before the module's own hyperparameters.
SETTINGS = ("Name", "Method", "Gate", "Threshold", "Temperature")
#: Within a log folder, the run that holds a test's row of hyperparameters.
ROW_FOLDER = "tested"

#: A logger of ``lightning.pytorch`` or of ``pytorch_lightning``, whose classes have no common base.
type Logger = Any


@rank_zero_only
def declare_columns(loggers: Sequence[Logger], hyperparameters: dict[str, Any]) -> None:
    """Names the columns of TensorBoard's table, and adds no row. It must come before Lightning names others."""
    for logger in filter(_is_tensorboard, loggers):
        columns, _, _ = _table(hyperparameters | dict.fromkeys(SETTINGS, ""))
        logger.experiment._get_file_writer().add_summary(columns)  # opens it again after a fit


def add_row(loggers: Sequence[Logger], results: Results, hyperparameters: dict[str, Any]) -> None:
    """In a run of its own, since TensorBoard reads only a run's first hyperparameters."""
    summary = results.summary
    fitted = summary["calibration"] or {}
    gate = (
        f"risk {fitted['max_risk']:g}" if fitted.get("max_risk") else f"defer {fitted.get('deferral_achieved', 0):.3g}"
    )
    temperature = "none" if summary["temperature"] is None else f"{summary['temperature']:.3g}"
    values = (results.name, description(results), gate, wording.threshold(summary), temperature)
    scalars = results.scalars("test")
    for logger in filter(_is_tensorboard, loggers):
        with _writer(logger, ROW_FOLDER) as writer:
            for part in _table(hyperparameters | dict(zip(SETTINGS, values, strict=True))):
                writer.file_writer.add_summary(part)
            for tag in scalars.keys() & COLUMNS:
                writer.add_scalar(tag, scalars[tag], summary["step"])


@rank_zero_only
def lay_out(loggers: Sequence[Logger], validated: Sequence[str], has_members: bool) -> None:
    """Gives each TensorBoard logger its charts of a fit, in which these metrics are ``validated``."""

    def charts(prefix: str) -> dict[str, list[Any]]:
        return {
            wording.metric_name(name): ["Multiline", [f"{prefix}val_clean/{name}($|/)"]] for name in reversed(validated)
        }

    layout = {"The whole ensemble while training": charts("ensemble/")} if has_members else {}
    layout["Each member while training" if has_members else "The network while training"] = charts("")
    for logger in filter(_is_tensorboard, loggers) if validated else ():
        logger.experiment.add_custom_scalars(layout)


@rank_zero_only
def log_member(loggers: Sequence[Logger], member: int, logs: Sequence[tuple[dict[str, float], int | None]]) -> None:
    """As ``member_k/...``; and in TensorBoard as a run too, which has a colour of its own on member 0's charts."""
    for logger in loggers:
        for metrics, step in logs:
            logger.log_metrics({f"member_{member}/{name}": value for name, value in metrics.items()}, step)
        if _is_tensorboard(logger) and logs:
            with _writer(logger, f"member_{member}") as writer:
                for metrics, step in logs:
                    for name, value in metrics.items():
                        writer.add_scalar(name, value, step)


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


def _writer(logger: Logger, folder: str) -> Any:
    return type(logger.experiment)(f"{logger.log_dir}/{folder}")


def _table(settings: dict[str, Any]) -> tuple[Any, Any, Any]:
    from torch.utils.tensorboard.summary import hparams

    return hparams({name: _plain(value) for name, value in settings.items()}, dict.fromkeys(COLUMNS, 0))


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
    paragraphs = [f"{topic}: {text}" for topic, text in answer(results)]
    paragraphs += [
        *findings(results),
        wording.adapter_sentence(results.summary),
        wording.gate_sentence(results.summary),
    ]
    return "\n\n".join(_escape_markdown(paragraph) for paragraph in paragraphs if paragraph)


def _escape_markdown(text: str) -> str:
    return re.sub(r"([\\`*_\[\]])", r"\\\1", html.escape(text, quote=False))
