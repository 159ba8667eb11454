"""The ``humble`` command. Each subcommand imports only what it needs, since Lightning takes seconds to load."""

import importlib
import logging
import sys
import warnings
from collections.abc import Sequence
from pathlib import Path

from humble_lightning import __version__
from humble_lightning.allocator import keep_freed_memory
from humble_lightning.errors import HumbleError

COMMANDS = {
    "fit": ("runs", "Train a model."),
    "validate": ("runs", "Calibrate the gate and evaluate on the validation rows."),
    "test": ("runs", "Calibrate the gate, evaluate on the test rows, and save the predictor."),
    "predict": ("runs", "Write a CSV of decisions for new inputs."),
    "study": ("study", "Run a list of fits and tests, and report on them together."),
    "compare": ("compare", "Compare tested runs on the same rows."),
    "export": ("export", "Write a predictor as ONNX."),
}
# What Lightning says about its own internals, or about loaders that need no workers.
NOISE = (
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
    command, *arguments = (sys.argv[1:] if argv is None else argv) or ["--help"]
    if command in ("-h", "--help", "--version"):
        listing = "".join(f"\n  {name:9} {purpose}" for name, (_, purpose) in COMMANDS.items())
        print(__version__ if command == "--version" else f"usage: humble COMMAND [--help]\n{listing}")
        return
    if command not in COMMANDS:
        sys.exit(f"error: {command!r} is no command. Choose from {', '.join(COMMANDS)}.")
    if argv is None:  # else the process is a caller's
        keep_freed_memory()
    if (here := str(Path.cwd())) not in sys.path:
        sys.path.append(here)  # for the user's own class paths
    logging.getLogger("lightning.pytorch.utilities.rank_zero").addFilter(_is_no_advert)
    with warnings.catch_warnings():
        for pattern in NOISE:
            warnings.filterwarnings("ignore", pattern)
        try:
            importlib.import_module(f"{__name__}.{COMMANDS[command][0]}").main(command, arguments)
        except Exception as error:
            if (cause := _user_fault(error)) is None:
                raise
            sys.exit(f"error: {cause}")


def _user_fault(error: BaseException | None) -> HumbleError | None:
    """The parser wraps what a constructor raises."""
    while error is not None and not isinstance(error, HumbleError):
        error = error.__cause__
    return error


def _is_no_advert(record: logging.LogRecord) -> bool:
    return "Tip: " not in record.getMessage()
