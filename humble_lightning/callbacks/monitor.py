"""The callback that builds the Predictor, evaluates it and saves it."""

import functools
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from numbers import Real
from pathlib import Path
from typing import Any, Literal

from lightning.pytorch import LightningDataModule, LightningModule, Trainer
from torch.utils.data import DataLoader

from humble_lightning.attacks import PGD, TransferPGD
from humble_lightning.callbacks import publishing
from humble_lightning.callbacks.building import Builder
from humble_lightning.callbacks.evaluation_monitor import EvaluationMonitor
from humble_lightning.callbacks.fit_monitor import FitMonitor
from humble_lightning.callbacks.method import check_methods_present, methods_of
from humble_lightning.callbacks.predicting import Predicting
from humble_lightning.core.adapter import Adapter, as_adapter
from humble_lightning.core.aims import Aims, Conformal, Costs, Novelty, as_conformal, as_novelty
from humble_lightning.core.plain import plain
from humble_lightning.core.predictor import Predictor, Score, check_score
from humble_lightning.core.randomness import own_randomness
from humble_lightning.deployment.predictor_file import load_predictor
from humble_lightning.errors import HumbleError, check_fraction
from humble_lightning.evaluation import Results, Shift
from humble_lightning.evaluation.conditions import as_attacks, as_shifts
from humble_lightning.evaluation.exiting import check_exit
from humble_lightning.evaluation.leaks import FitRecord
from humble_lightning.evaluation.reading import peek
from humble_lightning.files import existing
from humble_lightning.methods.variational import variational_layers
from humble_lightning.scores import as_score, novelty_class
from humble_lightning.tasks import task_for, tasks_for
from humble_lightning.trainer import internals
from humble_lightning.trainer.sources import Sources
from humble_lightning.trainer.witnessing import declared, from_any_step, known_finding, wrap_step


class UncertaintyMonitor(Predicting):
    """Calibrates a gate on the draws of the Trainer's methods, and measures how well it works. It only observes.

    It finds what the project predicts by watching the project's own validation and test steps. After a test,
    ``predictor`` is the Predictor, ``results`` lists each loader's results, and ``folder`` holds both.

    Args:
        deferral: The share of inputs like the calibration data to hand to a human. 0.25 unless ``max_risk`` is set.
        max_risk: Instead, answer as many inputs as possible while the error among them stays at or under this.
        score: What the gate ranks by. ``confidence`` by default, and ``variance`` in regression.
        calibration: A loader. By default the datamodule's ``calibration_dataloader()``, else its validation data.
            A fraction takes that share of the test rows, and leaves the rest to test.
        attacks: Attacks to test under.
        output: What the module returns: ``logits``, ``probs``, ``mean``, ``mean_var`` or ``mean_logvar``. By default
            what the step shows, else ``logits``.
        adapter: Describes what the step does not show. A function maps a batch to ``(inputs, target)``.
        temperature: Whether to fit a temperature. ``"bias"`` adds an offset for each class, after rebalanced training.
        conformal: Asks for prediction sets, or sets the coverage of intervals. A number is the coverage.
        confidence: With which ``max_risk`` holds, 0.95 by default. If it is set, ``max_missed`` holds with it too.
        shifts: Corruptions to test under, by name or as ``Shift``.
        ood: Unfamiliar inputs: a loader, a datamodule's test data, or a path as for ``humble predict``.
        training: A loader of training rows for methods that need some. The fit's own by default.
        names: Of the classes or targets. The data set's own by default.
        name: What reports call this run.
        output_dir: Where results go. A new folder in the Trainer's log folder by default.
        report: Whether to draw figures and write the HTML report.
        trust_split: Go on even if the same inputs appear in two splits.
        task: ``classification``, ``multilabel``, ``segmentation``, ``tokens`` or ``regression``. By default what the
            step shows.
        ignore_index: The target of rows or positions that have no label. By default that of the step's loss.
        groups: Where a batch says which rows are one sample, such as a patient's: a key, an index or a function.
        slices: The same, for the parts that get figures of their own, such as sites.
        max_missed: Asks for sets that on average miss at most this share of a row's true labels; with one logit or
            channel, of the positives.
        costs: What errors and deferral cost. The label and the gate then minimise the expected cost.
        novelty: Whether inputs that are unlike the training rows are deferred too, within the same aims.
        early_exit: Whether a row stops at the first draws that settle it. It changes about 0.5% of the decisions.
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
        temperature: bool | Literal["bias"] = False,
        conformal: float | Conformal | None = None,
        confidence: float | None = None,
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
        groups: int | str | Callable[[Any], Any] | None = None,
        slices: int | str | Callable[[Any], Any] | None = None,
        max_missed: float | None = None,
        costs: Costs | None = None,
        novelty: bool | Novelty = False,
        early_exit: bool = False,
    ) -> None:
        tags = {"groups": groups, "slices": slices}
        super().__init__(as_adapter(adapter, output_kind=output, task=task, ignore_index=ignore_index, **tags))
        sets = as_conformal(conformal)
        further = (max_missed, costs, as_novelty(novelty), early_exit)
        self.aims = Aims(deferral, max_risk, confidence, temperature, sets, *further)
        self.score = as_score(plain(score))
        self.attacks = as_attacks(attacks)
        self.shifts = as_shifts(shifts)
        self.calibration = check_fraction("calibration", calibration) if isinstance(calibration, Real) else calibration
        self.training = training
        self.ood = ood
        self.trust_split = trust_split
        self.names = plain(names)
        self.name = plain(name)
        self.output_dir = output_dir
        self.report = report
        task_for(self.adapter, self.aims)
        self.aims.check_score(self.score)
        #: Plain values to store with the results. Runs that share a ``recipe`` differ in their ``seed`` alone.
        self.about: dict[str, Any] = {}
        self.results: list[Results] = []
        self.folder: Path | None = None
        #: What the latest fit saw of its data.
        self.record = FitRecord()
        self._builder = Builder()
        self._run: FitMonitor | EvaluationMonitor | None = None
        self._checkpoint_step: int | None = None
        self._wrapped_step = ExitStack()

    @property
    def predictor(self) -> Predictor:
        """What the latest test, validation or prediction used."""
        if self._builder.predictor is None:
            raise HumbleError(
                "The Predictor is made by trainer.test, validate or predict, and none has run in this process since "
                "the last fit. Run one, or open a saved one with load_predictor."
            )
        return self._builder.predictor

    def sources(self, trainer: Trainer) -> Sources:
        """The data of ``trainer``, with the loaders that this monitor was given."""
        return Sources(trainer, None, self.calibration, self.training)

    def predictor_for(self, trainer: Trainer, module: LightningModule) -> Predictor:
        """Prediction goes on with the tested Predictor for as long as the weights, methods and aims are the same."""
        if self._builder.is_current:
            return self.predictor
        self._builder.release()
        if (finding := known_finding(trainer)) is None:
            sources = self.sources(trainer)
            with own_randomness(module.device):
                first, _ = peek(sources.transferred(sources.calibration), "calibration")
            finding = from_any_step(trainer, first)
        return self._builder.build(trainer, self, self._builder.subject(trainer, finding))

    def save_state(self, trainer: Trainer, weights_only: bool) -> dict[str, Any]:
        return {"record": self.record.arguments()}

    def load_state(self, state: dict[str, Any] | None) -> None:
        self.record = FitRecord(**state["record"] if state else {})
        self.record.from_version_1 = bool(state and state.get("version") == 1) or self.record.from_version_1

    def on_load_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        check_methods_present(checkpoint, methods_of(trainer))
        super().on_load_checkpoint(trainer, pl_module, checkpoint)
        self._checkpoint_step = checkpoint.get("global_step")

    def on_weights_ready(self, trainer: Trainer, module: LightningModule, loaded: bool) -> None:
        super().on_weights_ready(trainer, module, loaded)
        self._check_settings(trainer, declared(trainer))
        self._builder.note_weights(module)

    def outcome(self, trainer: Trainer) -> dict[str, Any]:
        tested = trainer.state.fn in ("test", "validate") and self.folder is not None
        return super().outcome(trainer) | {"tested": (self.results, self.folder) if tested else None}

    def take_outcome(self, trainer: Trainer, outcome: dict[str, Any]) -> None:
        super().take_outcome(trainer, outcome)
        self._builder.release()
        if outcome["tested"] is not None:
            self.results, folder = outcome["tested"]
            self.folder = folder
            if (path := folder / "predictor.pt").exists():  # not on the other nodes of a cluster
                self._builder.predictor = load_predictor(path, trainer.lightning_module, self.adapter)

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        super().setup(trainer, pl_module, stage)
        for path in (self.ood, *(attack.source for attack in self.attacks if isinstance(attack, TransferPGD))):
            if isinstance(path, str | Path):
                existing(path, "file")
        self._checkpoint_step = None
        self._run = None
        self.undo.callback(setattr, self, "_run", None)
        if stage != "predict":
            self._builder.release()
            publishing.declare_columns(trainer)
        if stage == "fit":
            self.forget()
            check = functools.partial(self._check_settings, trainer)
            self._run = FitMonitor(self.sources(trainer), check, [*self.attacks, *self.shifts], self.trust_split)

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        assert isinstance(self._run, FitMonitor)
        self._run.note_training(self.record, batch)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        assert isinstance(self._run, FitMonitor)
        self._run.note_time(self.record)

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if isinstance(self._run, FitMonitor):
            self._run.start_validation()
        else:
            self._run = self._evaluation(trainer, trainer.val_dataloaders)
        self._follow_steps(pl_module, "validation")

    def on_test_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._run = self._evaluation(trainer, trainer.test_dataloaders)
        self._follow_steps(pl_module, "test")

    def on_predict_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        super().on_predict_start(trainer, pl_module)
        self._builder.note_situation(trainer, self)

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
        if isinstance(self._run, EvaluationMonitor):
            self._run.measure(dataloader_idx)

    def on_test_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._wrapped_step.close()
        if isinstance(self._run, FitMonitor):
            self._run.end_validation(self.record)
        elif self._run is not None:
            step = trainer.global_step if self._checkpoint_step is None else self._checkpoint_step
            internals.log_at(self.undo, trainer, step)
            self.results = self._run.results(step)
            self.folder = self._run.publish(self.results)

    on_validation_batch_start = on_test_batch_start
    on_validation_batch_end = on_test_batch_end
    on_validation_epoch_end = on_test_epoch_end

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self._wrapped_step.close()
        super().on_exception(trainer, pl_module, exception)

    def _evaluation(self, trainer: Trainer, loaders: Any) -> EvaluationMonitor:
        return EvaluationMonitor(trainer, self, self._builder, loaders)

    def _check_settings(self, trainer: Trainer, adapter: Adapter) -> None:
        """Refuses aims or a score that fit none of the tasks that ``adapter`` leaves open."""
        module = trainer.lightning_module
        sampled = any(method.role != "training" for method in methods_of(trainer)) or bool(variational_layers(module))
        score = None if hasattr(module, "own_draws") else self.score
        refusals = []
        for task in tasks_for(adapter):
            try:
                check_score(score, task.aiming_at(self.aims, task.output, None, None), several=sampled)
                if self.aims.early_exit:
                    check_exit(task, self.score)
                if self.aims.novelty:
                    novelty_class(self.aims.novelty.score, task)
                for shift in self.shifts:
                    shift.check_task(task)
                return
            except HumbleError as refusal:
                refusals.append(refusal)
        raise refusals[0]

    def _follow_steps(self, module: LightningModule, stage: str) -> None:
        run = self._run
        assert run is not None
        wrap_step(self._wrapped_step, module, stage, lambda batch, step: run.around_step(self._loader, batch, step))
