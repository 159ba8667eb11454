"""What the monitor does during a fit: it logs the plain network's calibration, and notes which rows were seen."""

import dataclasses
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.utilities import rank_zero_info

from humble_lightning.attacks import PGD
from humble_lightning.callbacks.fit_validation import FitValidation
from humble_lightning.callbacks.method import methods_of
from humble_lightning.callbacks.publishing import lay_out_charts, numbered
from humble_lightning.core.adapter import Adapter
from humble_lightning.core.architecture import Architecture
from humble_lightning.core.randomness import own_randomness
from humble_lightning.errors import HumbleError
from humble_lightning.evaluation import Shift
from humble_lightning.evaluation.leaks import FitRecord
from humble_lightning.trainer import internals
from humble_lightning.trainer.loaders import each_loader, parts_of
from humble_lightning.trainer.names import check_same_classes, numbered_classes
from humble_lightning.trainer.sources import Sources
from humble_lightning.trainer.witnessing import announce, finding_in_fit, held_out_batch, probe_in_fit
from humble_lightning.witness.finding import Finding
from humble_lightning.witness.stages import adapter_for

ONE_SET = "With one held-out set, pass UncertaintyMonitor(calibration=0.5): half of it calibrates, and half tests."


class FitMonitor:
    """One fit, as the monitor follows it.

    Args:
        sources: The Trainer's data.
        check: Refuses a found adapter that the monitor's settings make no sense for.
        threats: The attacks and shifts that a test will apply.
        trusted: Whether equal rows may lie in two splits.
    """

    def __init__(
        self, sources: Sources, check: Callable[[Adapter], None], threats: Sequence[PGD | Shift], trusted: bool
    ) -> None:
        self.sources = sources
        self.trainer: Trainer = sources.trainer
        self.check = check
        self.threats = threats
        self.trusted = trusted
        self._validations: list[FitValidation] = []
        self._validated = self._laid_out = False
        self._noted_at: float | None = None
        self._first_epoch: int | None = None
        self._architecture: Architecture | None = None
        self._training: Adapter | None = None

    def note_training(self, record: FitRecord, batch: Any) -> None:
        """Takes every training batch, and notes those of the first epoch."""
        trainer = self.trainer
        if self._first_epoch is None:
            self._first_epoch = trainer.current_epoch
            self._begin(record, batch)
        self.note_time(record)
        if trainer.current_epoch == self._first_epoch and self._architecture is not None:
            for part in parts_of(batch, self._training_loaders):
                with suppress(HumbleError):  # training batches may have a form of their own
                    self._training = self._training or adapter_for("train", self._architecture, part)
                    record.add_training(self._architecture.split(part, self._training), trainer.world_size)

    def note_time(self, record: FitRecord) -> None:
        """Adds the time since the last call."""
        now = time.monotonic()
        record.seconds += now - (self._noted_at or now)
        self._noted_at = now

    def start_validation(self) -> None:
        """Begins a validation, or the sanity check."""
        loaders = each_loader(self.trainer.val_dataloaders)
        self._validations += [FitValidation(self.trainer) for _ in loaders[len(self._validations) :]]
        del self._validations[len(loaders) :]
        for validation, loader in zip(self._validations, loaders, strict=True):
            validation.start(loader, fingerprint=not self._validated)

    def around_step(self, loader: int, batch: Any, step: Callable[[], Any]) -> Any:
        """Runs and measures one validation step."""
        validation = self._validations[loader]
        before = validation.finding
        result = validation.around_step(batch, step)
        if not loader and validation.finding is not None and validation.finding is not before:
            announce(self.trainer, validation.finding)
            if before is None:
                self._accept(validation.finding)
        return result

    def end_validation(self, record: FitRecord) -> None:
        """Logs the figures of each loader."""
        module = self.trainer.lightning_module
        for number, validation in enumerate(self._validations):
            scalars = numbered(validation.scalars(), number, len(self._validations))
            module.log_dict(scalars, sync_dist=True, add_dataloader_idx=False)
        if not (self._validated or self.trainer.sanity_checking):
            record.validation = self._validations[0].fingerprints()
            self._validated = True

    def _begin(self, record: FitRecord, batch: Any) -> None:
        self._accept(finding_in_fit(self.trainer))
        loaders = each_loader(internals.fit_loaders(self.trainer, "train"))
        self._training_loaders = len(loaders)
        record.begin(numbered_classes(loaders[0]) if loaders else None)
        check_same_classes(record.classes, internals.fit_loaders(self.trainer, "val"), "validation")
        check_same_classes(record.classes, self.sources.given_calibration, "calibration")
        if (probe := probe_in_fit(self.trainer, batch)) is not None:
            self._architecture = probe.architecture
            for threat in self.threats:
                threat.check(probe.architecture.batch(probe.inputs))
            self._check_calibration_rows(probe.architecture)

    def _check_calibration_rows(self, architecture: Architecture) -> None:
        """Before training, and not after it."""
        sources = self.sources
        sources.architecture = architecture
        with own_randomness(self.trainer.strategy.root_device):
            if sources.calibrates_on_validation and not self.trusted and sources.test_is_validation():
                raise HumbleError(f"The test rows are the validation rows, on which the gate is fitted. {ONE_SET}")
            if architecture.adapter.groups is not None and (batch := held_out_batch(self.trainer)[0]) is not None:
                architecture.tagged(batch, dataclasses.replace(architecture.adapter, slices=None))
        if sources.calibrates_on_validation:
            rank_zero_info(f"The gate will be fitted on the validation rows, so testing needs others. {ONE_SET}")

    def _accept(self, finding: Finding) -> None:
        module = self.trainer.lightning_module
        self.sources.fit_rows_differ = finding.own_modes
        self.sources.check_form(any(method.reads_training_rows(module) for method in methods_of(self.trainer)))
        self.check(finding.adapter)
        if not self._laid_out and (finding.checked or finding.adapter.task or self._first_epoch is not None):
            self._laid_out = True
            lay_out_charts(self.trainer, finding)
