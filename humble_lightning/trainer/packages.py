"""Lightning ships the same code twice, as ``lightning.pytorch`` and ``pytorch_lightning``. A project uses either."""

import importlib
import logging
import operator
import sys
from typing import Any

import lightning.pytorch
from lightning_utilities.core import rank_zero


def log_as(package: str) -> None:
    """Both packages print through one logger, which each claims when it is imported. Users quieten it by its name."""
    rank_zero.log = logging.getLogger(f"{package}.utilities.rank_zero")


_USERS_PACKAGE = "pytorch_lightning" if "pytorch_lightning" in sys.modules else "lightning.pytorch"
import pytorch_lightning  # noqa: E402

log_as(_USERS_PACKAGE)
PACKAGES = (lightning.pytorch, pytorch_lightning)


def either(*paths: str) -> tuple[Any, ...]:
    """The classes at paths such as ``callbacks.EarlyStopping`` in both packages, for ``isinstance``."""
    return tuple(operator.attrgetter(path)(package) for path in paths for package in PACKAGES)


def package_of(value: Any) -> Any:
    """The package that a Trainer, a module or a datamodule belongs to."""
    bases = (pytorch_lightning.Trainer, pytorch_lightning.LightningModule, pytorch_lightning.LightningDataModule)
    return pytorch_lightning if isinstance(value, bases) else lightning.pytorch


def is_overridden(hook: str, owner: Any) -> bool:
    """Whether a module or a datamodule has its own version of one of Lightning's hooks."""
    helpers = importlib.import_module(f"{package_of(owner).__name__}.utilities.model_helpers")
    return helpers.is_overridden(hook, owner)


# Untyped, since each package annotates the same hooks with its own classes.
_OtherCallback: Any = pytorch_lightning.Callback


class Callback(lightning.pytorch.Callback, _OtherCallback):
    """A callback that the Trainers of both packages accept."""
