"""Finds a project's training and calibration data, which Lightning does not set up for testing."""

import copy
import functools
import math
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any

import torch
from lightning.pytorch import Trainer
from torch import Tensor, nn

from humble_lightning.core.architecture import CALL_ERRORS, Architecture
from humble_lightning.core.batch import Batch
from humble_lightning.core.tags import lots
from humble_lightning.errors import HumbleError
from humble_lightning.trainer import internals
from humble_lightning.trainer.loaders import each_loader, first_batch, random_batches, row_total, whole
from humble_lightning.trainer.packages import is_overridden
from humble_lightning.witness.stages import split_for

COUNTED_ROWS = 100_000
_PASS_TRAINING = "Pass training rows in the form of the test rows: UncertaintyMonitor(training=loader)."


class Sources:
    """A Trainer's data, in batches as its module's steps get them.

    Args:
        trainer: The Trainer.
        architecture: What takes batches apart. It may be set later, when it is known.
        calibration: A loader that the user gave, which comes before any that is found. Or the share of the one
            held-out set that calibrates.
        training: The same, of training rows.
    """

    def __init__(
        self, trainer: Trainer, architecture: Architecture | None = None, calibration: Any = None, training: Any = None
    ) -> None:
        self.trainer = trainer
        self.architecture = architecture
        self.share = calibration if isinstance(calibration, float) else None
        self.given_calibration = None if self.share else calibration
        self.given_training = training
        #: Whether the fit's own rows are in another form than the test rows, such as with scaled targets.
        self.fit_rows_differ = False
        self.owner: Any = getattr(trainer, "datamodule", None) or trainer.lightning_module

    @property
    def calibrates_on_validation(self) -> bool:
        """Whether there are no rows for calibration alone."""
        return (
            self.share is None and self.given_calibration is None and not hasattr(self.owner, "calibration_dataloader")
        )

    def check_form(self, training: bool) -> None:
        """Refuses the fit's own rows where they differ in form: for calibration, and if asked, for ``training``."""
        if not self.fit_rows_differ:
            return
        validation = map(_dataset_of, each_loader(internals.fit_loaders(self.trainer, "val")))
        needed = []
        if self.calibrates_on_validation or any(each is _dataset_of(self.given_calibration) for each in validation):
            needed.append("calibration=loader")
        if training and self.given_training is None:
            needed.append("training=loader")
        if needed:
            raise HumbleError(
                "The module validates with some layers in training mode, so the rows of its fit are in another form "
                "than its test rows, such as with scaled targets. Pass rows in the form of the test rows: "
                f"UncertaintyMonitor({', '.join(needed)})."
            )

    @functools.cached_property
    def calibration(self) -> Any:
        """The loader that was given, else the datamodule's own for it, else the validation loader."""
        if self.given_calibration is not None:
            return self.given_calibration
        if self.share:
            if loaders := self._held_out():
                return loaders[0]
        elif not self.calibrates_on_validation:
            return self._from_hook("calibration_dataloader")
        if not (loaders := self._fit_loaders("val")):
            raise HumbleError(
                "The gate needs calibration data, and there is no validation loader. Pass rows that were not trained "
                "on and are not test rows: UncertaintyMonitor(calibration=loader)."
            )
        return loaders[0]

    @functools.cached_property
    def training(self) -> list[Any]:
        """The loaders that were given, else the fit's own."""
        self.check_form(training=True)
        if not (loaders := each_loader(self.given_training) or self._fit_loaders("train")):
            raise HumbleError(f"This method reads a sample of the training data, and found no loader. {_PASS_TRAINING}")
        return loaders

    def has_training(self) -> bool:
        """Whether there are training rows that the network can take, for what can do without."""
        try:
            self.check_training()
        except HumbleError:
            if self.given_training is not None:
                raise
            return False
        return True

    def check_training(self) -> None:
        """Refuses training loaders of which one has batches that the network cannot take."""
        assert self.architecture is not None
        for batch in map(first_batch, self.training):
            try:
                if batch is not None:
                    architecture = copy.copy(self.architecture)  # the traits stay those of the held-out rows
                    architecture.inspect(architecture.split(internals.to_module(self.trainer, batch)).inputs)
            except CALL_ERRORS as error:
                raise HumbleError(
                    f"A method reads a sample of the training data, whose batches the network cannot take ({error}) "
                    f"{_PASS_TRAINING}"
                ) from error

    def training_batches(self, rows: int) -> Iterator[Batch]:
        """A random sample, from each loader in proportion. It may pass ``rows`` by less than a batch of each."""
        totals = [row_total(loader) or rows for loader in self.training]
        for loader, total in zip(self.training, totals, strict=True):
            wanted = math.ceil(rows * total / sum(totals))
            yield from _up_to(wanted, self.batches(random_batches(loader, wanted), "train"))

    def training_rows(self) -> int:
        """The number of training rows, over all ranks. A stream may be endless, and is counted up to a limit."""
        return sum(
            self._stated_rows(loader) or sum(map(len, _up_to(COUNTED_ROWS, self.batches(loader, "train"))))
            for loader in self.training
        )

    def batches(self, loader: Iterable[Any], stage: str = "val") -> Iterator[Batch]:
        """All of a loader's batches, taken apart, with the rows that the stage's step scores."""
        return self.split(self.transferred(loader), stage)

    def split(self, transferred: Iterable[Any], stage: str) -> Iterator[Batch]:
        """The same, of batches that have passed the transfer hooks."""
        assert self.architecture is not None
        return split_for(stage, self.architecture, transferred)

    def calibration_batches(self, transferred: Iterable[Any] | None = None) -> Iterator[Batch]:
        """The calibration rows, taken apart; from ``transferred`` if the loader has been begun."""
        for batch in self.split(transferred or self.transferred(self.calibration), "val"):
            yield batch.take(calibrating_rows(batch, self.share)) if self.share else batch

    def test_is_validation(self) -> bool:
        """Whether the project's test loader, if it has one ready, begins with its validation rows."""
        assert self.architecture is not None
        validation = self._fit_loaders("val")
        if not validation or not is_overridden("test_dataloader", self.owner):
            return False
        with suppress(Exception):  # the user's code, which may need a set-up that has not been run
            batches = [first_batch(each_loader(self.owner.test_dataloader())[0]), first_batch(validation[0])]
            moved = [internals.to_module(self.trainer, batch) for batch in batches]
            (test,), (held_out,) = (split_for(stage, self.architecture, [moved.pop(0)]) for stage in ("test", "val"))
            count = min(len(test), len(held_out))
            return count > 1 and torch.equal(test.fingerprints()[:count], held_out.fingerprints()[:count])
        return False

    def transferred(self, loader: Iterable[Any]) -> Iterator[Any]:
        """All of a loader's batches, after the project's own transfer hooks."""
        for batch in whole(loader):
            yield internals.to_module(self.trainer, batch)

    def _held_out(self) -> list[Any]:
        """The loaders that are being evaluated; in prediction, those that were or would be."""
        trainer = self.trainer
        loaders = trainer.val_dataloaders if trainer.validating else trainer.test_dataloaders
        if loaders is None and is_overridden("test_dataloader", self.owner):
            loaders = self._from_hook("test_dataloader")
        return each_loader(loaders)

    def _stated_rows(self, loader: Any) -> int | None:
        """The length of its data set, unless each item gives many rows, as a graph does its nodes."""
        assert self.architecture is not None
        if self.architecture.traits.cuttable or (first := first_batch(loader)) is None:
            return row_total(loader)
        (batch,) = split_for("train", self.architecture, [internals.to_module(self.trainer, first)])
        return row_total(loader) if len(batch) <= (getattr(loader, "batch_size", None) or 1) else None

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
        except AttributeError, TypeError, KeyError:
            pass  # its data is set up for fitting only
        return getattr(self._set_up_for_fit, hook)()

    @functools.cached_property
    def _set_up_for_fit(self) -> Any:
        """A copy, so that the data under test, and a module's loaded layers, stay as they are."""
        owner = copy.copy(self.owner)
        if isinstance(owner, nn.Module):
            vars(owner).update({name: dict(vars(owner)[name]) for name in ("_modules", "_parameters", "_buffers")})
            owner.trainer = self.trainer  # type: ignore[assignment]
        owner.setup("fit")
        return owner


def calibrating_rows(batch: Batch, share: float) -> Tensor:
    """Which rows of the one held-out set calibrate. It follows from each row's group, or else from its inputs."""
    return lots(batch.identities(), "calibration") < share


def _up_to(rows: int, batches: Iterable[Batch]) -> Iterator[Batch]:
    for batch in batches:
        yield batch
        rows -= len(batch)
        if rows <= 0:
            return


def _dataset_of(loader: Any) -> Any:
    return getattr(loader, "dataset", loader)
