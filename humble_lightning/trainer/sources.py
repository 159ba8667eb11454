"""Finds a project's training and calibration data, which Lightning does not set up for testing."""

import copy
import functools
from collections.abc import Iterable, Iterator
from typing import Any

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.utilities.model_helpers import is_overridden

from humble_lightning.core.adapter import Adapter
from humble_lightning.core.inputs import Inputs, row_count
from humble_lightning.errors import HumbleError
from humble_lightning.trainer import internals
from humble_lightning.trainer.loaders import base_dataset, each_loader, random_batches, row_total, whole

Batch = tuple[Inputs, Any]


class Sources:
    """``calibration`` and ``training`` are loaders that the user gave, which come before any that are found."""

    def __init__(self, trainer: Trainer, adapter: Adapter, calibration: Any = None, training: Any = None) -> None:
        self.trainer, self.adapter = trainer, adapter
        self.given_calibration, self.given_training = calibration, training
        self.owner: Any = getattr(trainer, "datamodule", None) or trainer.lightning_module

    @functools.cached_property
    def calibration(self) -> tuple[Any, str]:
        """The loader, and its origin: ``given``, ``calibration`` or ``validation``."""
        if self.given_calibration is not None:
            return self.given_calibration, "given"
        if hasattr(self.owner, "calibration_dataloader"):
            return self._from_hook("calibration_dataloader"), "calibration"
        if not (loaders := self._fit_loaders("val")):
            raise HumbleError(
                "The gate needs calibration data, and there is no validation loader. Pass rows that were not trained "
                "on and are not test rows: UncertaintyMonitor(calibration=loader)."
            )
        return loaders[0], "validation"

    @functools.cached_property
    def training(self) -> Any:
        loaders = each_loader(self.given_training) or self._fit_loaders("train")
        if len(loaders) != 1:
            raise HumbleError(
                f"This method reads a sample of the training data, and found {len(loaders)} training loaders. Pass "
                "one: UncertaintyMonitor(training=loader)."
            )
        return loaders[0]

    def calibration_batches(self) -> Iterator[Batch]:
        return self.batches(self.calibration[0])

    def training_batches(self, rows: int) -> Iterator[Batch]:
        """A random sample, which may pass ``rows`` by less than a batch."""
        for inputs, target in self.batches(random_batches(self.training, rows)):
            yield inputs, target
            if (rows := rows - row_count(inputs)) <= 0:
                return

    def training_rows(self) -> int:
        return row_total(self.training) or sum(row_count(inputs) for inputs, _ in self.batches(self.training))

    def batches(self, loader: Iterable[Any]) -> Iterator[Batch]:
        for batch in whole(loader):
            yield self.adapter.split(internals.to_module(self.trainer, batch), self.trainer.lightning_module)

    def names(self) -> list[str] | None:
        """Of the classes or targets, where the datamodule or the data set has them."""
        for holder in (self.owner, base_dataset(self.calibration[0])[0]):
            for attribute in ("target_names", "class_names", "classes"):
                if isinstance(names := getattr(holder, attribute, None), list | tuple):
                    return [str(name) for name in names]
        return None

    def _fit_loaders(self, split: str) -> list[Any]:
        if (loaders := internals.fit_loaders(self.trainer, split)) is not None:
            return each_loader(loaders)
        hook = f"{split}_dataloader"
        return each_loader(self._from_hook(hook)) if is_overridden(hook, self.owner) else []

    def _from_hook(self, hook: str) -> Any:
        try:
            loaders = getattr(self.owner, hook)()
            if all(getattr(loader, "dataset", ()) is not None for loader in each_loader(loaders)):
                return loaders
        except (AttributeError, TypeError, KeyError):
            pass  # its data is set up for fitting only
        return getattr(self._set_up_for_fit, hook)()

    @functools.cached_property
    def _set_up_for_fit(self) -> Any:
        """A copy, so that the data under test, and a module's loaded layers, stay as they are."""
        owner = copy.copy(self.owner)
        if isinstance(owner, LightningModule):
            vars(owner).update({name: dict(vars(owner)[name]) for name in ("_modules", "_parameters", "_buffers")})
            owner.trainer = self.trainer
        owner.setup("fit")
        return owner
