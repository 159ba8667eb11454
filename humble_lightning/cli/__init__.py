"""The ``humble`` command. Each subcommand imports only what it needs, since Lightning takes seconds to load."""

import importlib
import logging
import sys
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from humble_lightning import __version__
from humble_lightning.allocator import keep_freed_memory
from humble_lightning.errors import HumbleError
from humble_lightning.files.paths import NO_ROOM


class Command(NamedTuple):
    """A subcommand: the module in this package whose ``main`` runs it, and its line in the help."""

    module: str
    purpose: str


COMMANDS = {
    "fit": Command("runs", "Train a model."),
    "validate": Command("runs", "Calibrate the gate and evaluate on the validation rows."),
    "test": Command("runs", "Calibrate the gate, evaluate on the test rows, and save the predictor."),
    "calibrate": Command("runs", "Fit a saved predictor's gate on other rows, test it, and save a new predictor."),
    "predict": Command("runs", "Write a CSV of decisions for new inputs."),
    "select": Command("select", "Write a CSV of the inputs to label next."),
    "learn": Command("learn", "Run rounds of active learning on labelled rows, beside random choice."),
    "study": Command("study", "Run a list of fits and tests, and report on them together."),
    "compare": Command("compare", "Compare tested runs on the same rows."),
    "export": Command("export", "Write a predictor as ONNX."),
}
# What Lightning says about its own internals, or about loaders that need no workers.
IGNORED_WARNINGS = (
    ".*does not have many workers",
    ".*LeafSpec",
    ".*is smaller than the logging interval",
    ".*Checkpoint directory .* exists and is not empty",
    ".*callbacks used to create the checkpoint need to be provided",
    ".*The dirpath has changed",
    ".*Grad strides do not match",
    ".*Total length of `list` across ranks is zero",
    ".*Using `DistributedSampler` with the dataloaders",
    ".*Precision .* is not supported by the model summary",
)


def main(argv: Sequence[str] | None = None) -> None:
    """Runs one ``humble`` command.

    Args:
        argv: The command and its arguments. The process's own by default.

    Raises:
        SystemExit: With a message in place of a traceback, for a fault that the user can mend.
    """
    owns_process = argv is None
    if argv is None:
        argv = sys.argv[1:]
    command, *arguments = argv or ["--help"]
    if command == "--version":
        print(__version__)
        return
    if command in ("-h", "--help"):
        _print_usage()
        return
    if command not in COMMANDS:
        sys.exit(f"error: {command!r} is no command. Choose from {', '.join(COMMANDS)}.")

    if owns_process:
        keep_freed_memory()
    working_folder = str(Path.cwd())
    if working_folder not in sys.path:
        sys.path.append(working_folder)  # for the user's own class paths
    try:
        _run_quietly(command, arguments)
    except Exception as error:
        fault = _user_fault(error)
        if fault is None:
            raise
        sys.exit(f"error: {fault}")


def _print_usage() -> None:
    print("usage: humble COMMAND [--help]\n")
    for name, command in COMMANDS.items():
        print(f"  {name:9} {command.purpose}")


def _run_quietly(command: str, arguments: Sequence[str]) -> None:
    for package in ("lightning.pytorch", "pytorch_lightning"):
        logging.getLogger(f"{package}.utilities.rank_zero").addFilter(_is_no_advert)
    with warnings.catch_warnings():
        for pattern in IGNORED_WARNINGS:
            warnings.filterwarnings("ignore", pattern)
        module = importlib.import_module(f"{__name__}.{COMMANDS[command].module}")
        module.main(command, arguments)


def _user_fault(error: BaseException | None) -> str | None:
    """The parser wraps what a constructor raises, and a logger's own writes can fill the disk too."""
    while error is not None:
        if isinstance(error, HumbleError):
            return str(error)
        if isinstance(error, OSError) and error.errno in NO_ROOM:
            return f"Cannot write {error.filename or 'the results'}: {error.strerror}."
        error = error.__cause__
    return None


def _is_no_advert(record: logging.LogRecord) -> bool:
    return "Tip: " not in record.getMessage()
