"""The callback that builds the Predictor, evaluates it and saves it."""

import dataclasses
import functools
import logging
import weakref
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import LightningDataModule, LightningModule, Trainer
from torch.utils.data import DataLoader

from humble_lightning.attacks import PGD, TransferPGD
from humble_lightning.callbacks import publishing
from humble_lightning.callbacks.building import Subject, build_predictor
from humble_lightning.callbacks.fit_monitor import FitMonitor
from humble_lightning.callbacks.loops import Evaluation, numbered
from humble_lightning.callbacks.method import check_methods_present, methods_of
from humble_lightning.callbacks.predicting import Predicting, unfamiliar_batches
from humble_lightning.core.adapter import Adapter, as_adapter
from humble_lightning.core.aims import Aims, Conformal, as_conformal
from humble_lightning.core.architecture import Architecture
from humble_lightning.core.digests import digest
from humble_lightning.core.network import Network, weight_sample, weights_changed
from humble_lightning.core.plain import plain
from humble_lightning.core.predictor import Predictor, Score, check_score
from humble_lightning.core.randomness import own_randomness
from humble_lightning.core.trees import Rows
from humble_lightning.errors import HumbleError
from humble_lightning.evaluation import Results, Shift
from humble_lightning.evaluation.conditions import as_attacks, as_shifts
from humble_lightning.evaluation.evaluator import Evaluator, unfamiliar_rows
from humble_lightning.evaluation.leaks import FitRecord, check_test_rows, shared_rows
from humble_lightning.evaluation.reading import peek
from humble_lightning.files import existing, writable
from humble_lightning.methods.variational import variational_layers
from humble_lightning.scores import as_score
from humble_lightning.tasks import task_for, tasks_for
from humble_lightning.trainer import internals
from humble_lightning.trainer.loaders import each_loader
from humble_lightning.trainer.names import check_same_classes
from humble_lightning.trainer.sources import Sources
from humble_lightning.trainer.witnessing import announce, declared, from_any_step, known_finding, rehearsed, wrap_step
from humble_lightning.witness.finding import Finding, witness

log = logging.getLogger(__name__)


class UncertaintyMonitor(Predicting):
    """Calibrates a gate on the draws of the Trainer's methods, and measures how well it works. It only observes.

    It finds what the project predicts by watching the project's own validation and test steps. After a test,
    ``predictor`` is the Predictor, ``results`` lists each loader's results, and ``folder`` holds both.

    Args:
        deferral: The share of inputs like the calibration data to hand to a human. 0.25 unless ``max_risk`` is set.
        max_risk: Instead, answer as many inputs as possible while the error among them stays at or under this.
        score: What the gate ranks by. ``confidence`` by default, and ``variance`` in regression.
        calibration: A loader. By default the datamodule's ``calibration_dataloader()``, else its validation data.
        attacks: Attacks to test under.
        output: What the module returns: ``logits``, ``probs``, ``mean``, ``mean_var`` or ``mean_logvar``. By default
            what the step shows, else ``logits``.
        adapter: Describes what the step does not show. A function maps a batch to ``(inputs, target)``.
        temperature: Whether to fit a temperature.
        conformal: Asks for prediction sets, or sets the coverage of intervals. A number is the coverage.
        confidence: With which ``max_risk`` holds.
        shifts: Corruptions to test under, by name or as ``Shift``.
        ood: Unfamiliar inputs: a loader, a datamodule's test data, or a path as for ``humble predict``.
        training: A loader of training rows for methods that need some. The fit's own by default.
        names: Of the classes or targets. The data set's own by default.
        name: What reports call this run.
        output_dir: Where results go. A new folder in the Trainer's log folder by default.
        report: Whether to draw figures and write the HTML report.
        trust_split: Go on even if the same inputs appear in two splits.
        task: ``classification`` or ``regression``. By default what the step shows.
        ignore_index: The target of rows that have no label, which are left out. By default that of the step's loss.
    """

    def __init__(
        self,
        deferral: float | None = None,
        max_risk: float | None = None,
        score: str | Score | None = None,
        calibration: Any = None,
        attacks: Sequence[PGD] = (),
        output: str | None = None,
        adapter: Adapter | Callable[[Any], Any] | None = None,
        temperature: bool = False,
        conformal: float | Conformal | None = None,
        confidence: float = 0.95,
        shifts: Sequence[str | Shift] = (),
        ood: LightningDataModule | DataLoader | str | None = None,
        training: Any = None,
        names: list[str] | None = None,
        name: str | None = None,
        output_dir: str | Path | None = None,
        report: bool = True,
        trust_split: bool = False,
        task: str | None = None,
        ignore_index: int | None = None,
    ) -> None:
        super().__init__(as_adapter(adapter, output_kind=output, task=task, ignore_index=ignore_index))
        self.aims = Aims(deferral, max_risk, confidence, temperature, as_conformal(conformal))
        self.score = as_score(plain(score))
        self.attacks = as_attacks(attacks)
        self.shifts = as_shifts(shifts)
        self.calibration = calibration
        self.training = training
        self.ood = ood
        self.trust_split = trust_split
        self.names = plain(names)
        self.name = plain(name)
        self.output_dir = output_dir
        self.report = report
        task_for(self.adapter, self.aims)
        #: Plain values to store with the results. Runs that share a ``recipe`` differ in their ``seed`` alone.
        self.about: dict[str, Any] = {}
        self.results: list[Results] = []
        self.folder: Path | None = None
        self._predictor: Predictor | None = None
        self._built_for = ""
        self._fit: FitMonitor | None = None
        self._evaluations: list[Evaluation] = []
        self._subject: Subject | None = None
        self.load_state(None)

    @property
    def predictor(self) -> Predictor:
        """What the latest test, validation or prediction used."""
        if self._predictor is None:
            raise HumbleError(
                "The Predictor is made by trainer.test, validate or predict, and none has run in this process since "
                "the last fit. Run one, or open a saved one with load_predictor."
            )
        return self._predictor

    def predictor_for(self, trainer: Trainer, module: LightningModule) -> Predictor:
        """Prediction goes on with the tested Predictor for as long as the weights, methods and aims are the same."""
        if self._predictor is None or self._built_for != self._situation:
            self._release_predictor()
            with own_randomness(module.device):
                sources = self._sources(trainer)
                first, _ = peek(sources.transferred(sources.calibration), "calibration")
            finding = known_finding(trainer) or from_any_step(trainer, first)
            self._build(trainer, self._subject_of(trainer, finding))
        return self.predictor

    def save_state(self, trainer: Trainer, weights_only: bool) -> dict[str, Any]:
        return {"record": dict(vars(self._record))}

    def load_state(self, state: dict[str, Any] | None) -> None:
        self._record = FitRecord(**state["record"] if state else {})

    def on_load_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        check_methods_present(checkpoint, methods_of(trainer))
        super().on_load_checkpoint(trainer, pl_module, checkpoint)
        self._step = checkpoint.get("global_step")
        self._trained_weights = weight_sample(pl_module)

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        super().setup(trainer, pl_module, stage)
        self._step: int | None = None
        self._trained_weights = weight_sample(pl_module)
        self._check_settings(trainer, declared(trainer))
        for path in (self.ood, *(attack.source for attack in self.attacks if isinstance(attack, TransferPGD))):
            if isinstance(path, str | Path):
                existing(path, "file")
        self.undo.callback(self._forget_run)
        if stage != "predict":
            self._release_predictor()
            publishing.lay_out(trainer, self)
        if stage == "fit":
            self._fit = FitMonitor(self._sources(trainer), lambda found: self._check_settings(trainer, found.adapter))
            self.load_state(None)

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        assert self._fit is not None
        self._fit.note_training(self._record, batch)

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._fit is None:
            self._start(trainer, pl_module, trainer.val_dataloaders)
        else:
            self._fit.start_validation()
        self._follow_steps(trainer, "validation")

    def on_test_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._start(trainer, pl_module, trainer.test_dataloaders)
        self._follow_steps(trainer, "test")

    def on_predict_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        super().on_predict_start(trainer, pl_module)
        self._note_situation(trainer)

    def on_test_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        self._loader = dataloader_idx

    def on_test_batch_end(
        self,
        trainer: Trainer,
        pl_module: LightningModule,
        outputs: Any,
        batch: Any,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        if self._fit is None:
            self._prepare_evaluations(trainer)
            self._evaluations[dataloader_idx].measure()

    on_validation_batch_start = on_test_batch_start
    on_validation_batch_end = on_test_batch_end

    def on_validation_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._unwrap_step()
        if self._fit is None:
            self._finish(trainer, pl_module, "val")
        else:
            self._fit.end_validation(self._record)

    def on_test_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._unwrap_step()
        self._finish(trainer, pl_module, "test")

    def _sources(self, trainer: Trainer) -> Sources:
        return Sources(trainer, None, self.calibration, self.training)

    def _check_settings(self, trainer: Trainer, adapter: Adapter) -> None:
        """Refuses aims or a score that fit none of the tasks that ``adapter`` leaves open."""
        module = trainer.lightning_module
        sampled = any(method.role != "training" for method in methods_of(trainer)) or bool(variational_layers(module))
        refusals = []
        for task in tasks_for(adapter):
            try:
                task = task.aiming_at(self.aims, task.output, None, None)
                check_score(None if hasattr(module, "own_draws") else self.score, task, several=sampled)
                return
            except HumbleError as refusal:
                refusals.append(refusal)
        raise refusals[0]

    def _follow_steps(self, trainer: Trainer, stage: str) -> None:
        def around(batch: Any, step: Callable[[], Any]) -> Any:
            if self._fit is not None:
                return self._fit.around_step(self._loader, batch, step)
            return self._evaluations[self._loader].around_step(batch, step, functools.partial(self._watch, trainer))

        wrapped = ExitStack()
        wrap_step(wrapped, trainer.lightning_module, stage, around)
        self._unwrap_step = wrapped.close

    def _watch(self, trainer: Trainer, batch: Any, step: Callable[[], Any]) -> tuple[Any, Finding]:
        """The first loader's step says what is measured. Those of the others must score the same."""
        adapter = declared(trainer)
        if self._subject is not None:
            found = self._subject.finding.adapter
            adapter = dataclasses.replace(found, inputs=adapter.inputs, target=adapter.target)

        def earlier(copy: Any) -> Finding | None:
            return known_finding(trainer) or rehearsed(trainer, "validation" if trainer.testing else "test", copy)

        result, finding = witness(trainer.lightning_module, adapter, batch, step, earlier, allow_own_modes=False)
        if self._subject is None:
            self._subject = self._subject_of(trainer, finding)
        return result, finding

    def _subject_of(self, trainer: Trainer, finding: Finding) -> Subject:
        announce(trainer, finding)
        module = trainer.lightning_module
        swapped = weights_changed(self._trained_weights, module)
        architecture = Architecture(module, finding.adapter, task_for(finding.adapter).paired)
        # Weights that a hook has swapped in will be swapped out again.
        return Subject(finding, Network.snapshot(architecture, share_frozen=not swapped), swapped)

    def _note_situation(self, trainer: Trainer) -> None:
        methods = [(type(method).__name__, method.settings()) for method in methods_of(trainer)]
        score = vars(self.score) if isinstance(self.score, Score) else self.score
        self._situation = digest([dict(trainer.lightning_module.state_dict()), methods, self.aims, score, self.names])

    def _build(self, trainer: Trainer, subject: Subject) -> None:
        with own_randomness(trainer.strategy.root_device):
            self._predictor = build_predictor(
                subject, self._sources(trainer), self.aims, self.score, self.names, self._record, self.trust_split
            )
        self._built_for = self._situation
        for note in self.predictor.info["calibration"]["notes"] if trainer.is_global_zero else ():
            log.warning(note)

    def _release_predictor(self) -> None:
        """One that the user still holds gets its own frozen weights, since the module's may be about to change."""
        if self._predictor is not None:
            reference = weakref.ref(self._predictor)
            self._predictor = None
            if (kept := reference()) is not None:
                with suppress(HumbleError), torch.inference_mode(False):  # too late: it will say so when it is called
                    kept.draws.stop_sharing()

    def _forget_run(self) -> None:
        vars(self).pop("_unwrap_step", lambda: None)()
        self._fit = None
        self._evaluations = []
        self._subject = None

    def _start(self, trainer: Trainer, module: LightningModule, loaders: Any) -> None:
        root = trainer.log_dir or trainer.default_root_dir
        if self.output_dir is None and "://" in str(root):
            raise HumbleError(f"The log folder {root} is remote. Give the monitor a local one with output_dir=.")
        self._wanted_folder = Path(self.output_dir or Path(root) / "uncertainty")
        writable(self._wanted_folder)
        check_same_classes(self._record.classes, loaders, "test" if trainer.testing else "validation")
        self._note_situation(trainer)
        self._evaluations = [Evaluation(trainer, loader) for loader in each_loader(loaders)]

    def _prepare_evaluations(self, trainer: Trainer) -> None:
        """After the first step, which has shown what to measure. A rank that has no rows takes no step."""
        if self._predictor is not None:
            return
        finding = known_finding(trainer) or Finding(declared(trainer))
        self._build(trainer, self._subject or self._subject_of(trainer, finding))
        self._unfamiliar: Rows | None = None
        if self.ood is not None:
            with own_randomness(trainer.strategy.root_device):
                self._unfamiliar = unfamiliar_rows(
                    self.predictor, unfamiliar_batches(trainer, self.predictor, self.ood)
                )
        for evaluation in self._evaluations:
            evaluation.evaluator = Evaluator(self.predictor, self.attacks, self.shifts)

    def _finish(self, trainer: Trainer, module: LightningModule, stage: str) -> None:
        self._prepare_evaluations(trainer)
        step = trainer.global_step if self._step is None else self._step
        internals.log_at(self.undo, trainer, step)
        loaders = len(self._evaluations)
        self.results = []
        scalars: dict[str, float] = {}
        for number, evaluation in enumerate(self._evaluations):
            name = self.name or publishing.describe(trainer)
            name = f"{name}, loader {number}" if loaders > 1 else name
            results = evaluation.results(self._unfamiliar, name=name, stage=stage, step=step, **self.about)
            results.warn("overlap", self._check_rows(results, stage))
            self.results.append(results)
            scalars |= numbered(results.scalars(stage), number, loaders)
        module.log_dict(scalars, sync_dist=True, add_dataloader_idx=False)
        self.folder = trainer.strategy.broadcast(writable(self._wanted_folder))
        if trainer.is_global_zero:
            publishing.publish(trainer, self.predictor, self.results, self.folder, self.report)

    def _check_rows(self, results: Results, stage: str) -> list[str]:
        rows = results.fingerprints
        calibration = self.predictor.calibration_rows
        if stage == "test":
            return check_test_rows(rows, calibration, self.trust_split) + self._record.check(
                rows, "test", self.trust_split
            )
        if shared_rows(rows, calibration):
            return ["The gate was fitted on these validation rows, so its figures here are no test."]
        return []
