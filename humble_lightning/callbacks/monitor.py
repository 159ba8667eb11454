"""The callback that builds the Predictor, evaluates it and saves it."""

import logging
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from lightning.pytorch import LightningDataModule, LightningModule, Trainer
from torch.utils.data import DataLoader

from humble_lightning.attacks import PGD, TransferPGD
from humble_lightning.calibration.conformal import Conformal
from humble_lightning.callbacks.building import Built, build_predictor
from humble_lightning.callbacks.loops import FitWatcher, TestWatcher, Watcher
from humble_lightning.callbacks.method import check_methods_present, methods_of
from humble_lightning.callbacks.predicting import Predicting
from humble_lightning.core.adapter import Adapter, as_adapter
from humble_lightning.core.digests import digest
from humble_lightning.core.predictor import Predictor, Score, check_score, make_task
from humble_lightning.core.randomness import own_randomness
from humble_lightning.errors import HumbleError
from humble_lightning.evaluation import Evaluator, Results, Shift
from humble_lightning.evaluation.calibrating import Gate
from humble_lightning.evaluation.evaluator import unfamiliar_rows
from humble_lightning.evaluation.leaks import FitRecord, judge_overlap, shared_rows
from humble_lightning.evaluation.scorecards import Rows, Scorecard
from humble_lightning.files import existing, writable
from humble_lightning.methods.variational import variational_layers
from humble_lightning.report import dashboard
from humble_lightning.scores.boundary_distance import BoundaryDistance
from humble_lightning.trainer import internals
from humble_lightning.trainer.callback import output_of, task_of
from humble_lightning.trainer.loaders import each_loader
from humble_lightning.trainer.sources import Sources
from humble_lightning.trainer.spy import StepSpy

log = logging.getLogger(__name__)


class UncertaintyMonitor(Predicting):
    """Calibrates a gate on the draws of the Trainer's methods, and measures how well it works. It only observes.

    After a test, ``predictor`` is the Predictor, ``results`` lists each loader's results, and ``folder`` holds both.

    Args:
        deferral: The share of inputs like the calibration data to hand to a human. 0.25 unless ``max_risk`` is set.
        max_risk: Instead, answer as many inputs as possible while the error among them stays at or under this.
        score: What the gate ranks by. ``confidence`` by default, and ``variance`` in regression.
        calibration: A loader. By default the datamodule's ``calibration_dataloader()``, else its validation data.
        attacks: Attacks to test under.
        output: What the module returns: ``logits`` (the default), ``probs``, ``mean``, ``mean_var`` or ``mean_logvar``.
        adapter: Describes unusual batches or outputs. A function maps a batch to ``(inputs, target)``.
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
    ) -> None:
        super().__init__(as_adapter(adapter), output)
        self.gate, self.temperature = Gate(deferral, max_risk, confidence), temperature
        self.score = BoundaryDistance() if score == BoundaryDistance.name else score
        self.conformal = conformal if conformal is None or isinstance(conformal, Conformal) else Conformal(conformal)
        self.attacks = [attacks] if isinstance(attacks, PGD) else list(attacks)
        self.shifts = [
            Shift(s) if isinstance(s, str) else s for s in ([shifts] if isinstance(shifts, str | Shift) else shifts)
        ]
        self.calibration, self.training, self.ood, self.trust_split = calibration, training, ood, trust_split
        self.names, self.name, self.output_dir, self.report = names, name, output_dir, report
        make_task(output or "logits", temperature)
        if strays := [attack for attack in self.attacks if not isinstance(attack, PGD)]:
            raise HumbleError(f"attacks takes objects such as PGD(epsilon=2 / 255), not {strays[0]!r}.")
        #: Plain values to store with the results. Runs that share a ``recipe`` differ in their ``seed`` alone.
        self.about: dict[str, Any] = {}
        self.results: list[Results] = []
        self.folder: Path | None = None
        self._built: Built | None = None
        self._built_for = ""
        self._watchers: list[Any] = []
        self._spies: dict[int, StepSpy] = {}
        self._step: int | None = None
        self._first_epoch: int | None = None
        self.load_state(None)

    @property
    def predictor(self) -> Predictor:
        if self._built is None:
            raise HumbleError(
                "The Predictor is made by trainer.test, validate or predict, and none has run in this process since "
                "the last fit. Run one, or open a saved one with load_predictor."
            )
        return self._built.predictor

    def predictor_for(self, trainer: Trainer, module: LightningModule) -> Predictor:
        """Prediction goes on with the tested Predictor for as long as the weights are the same."""
        if self._built is None or self._built_for != digest(dict(module.state_dict())):
            self._build(trainer, module)
        return self.predictor

    def save_state(self, trainer: Trainer, weights_only: bool) -> dict[str, Any]:
        return {"record": dict(vars(self._record))}

    def load_state(self, state: dict[str, Any] | None) -> None:
        self._record = FitRecord(**state["record"] if state else {})

    def on_load_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        check_methods_present(checkpoint, methods_of(trainer))
        super().on_load_checkpoint(trainer, pl_module, checkpoint)
        self._step = checkpoint.get("global_step")

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        super().setup(trainer, pl_module, stage)
        self._step = None
        task = make_task(output_of(trainer), self.temperature)
        if not hasattr(pl_module, "own_draws"):
            sampled = any(method.role != "training" for method in methods_of(trainer))
            check_score(self.score, task, several=sampled or bool(variational_layers(pl_module)))
        for path in (self.ood, *(attack.source for attack in self.attacks if isinstance(attack, TransferPGD))):
            if isinstance(path, str | Path):
                existing(path, "file")
        if stage == "fit":
            self._built, self._first_epoch, self._validated = None, None, False
            self.undo.callback(self._spies.clear)
            self.load_state(None)
        if stage != "predict":
            card = Scorecard.of(task)
            dashboard.lay_out(trainer.loggers, self._settings(trainer, pl_module), card.headline, card.ungated)

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        if self._first_epoch is None:
            self._first_epoch, self._record = trainer.current_epoch, FitRecord(validation=self._record.validation)
        if trainer.current_epoch == self._first_epoch:
            self._record.add_training(self.adapter, batch, pl_module, trainer.world_size)

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.state.fn != "fit":
            return self._start(trainer, pl_module, trainer.val_dataloaders)
        loaders, task = each_loader(trainer.val_dataloaders), task_of(trainer)
        self._watchers = [
            FitWatcher(trainer, loader, task, not self._validated, self._spies.get(number))
            for number, loader in enumerate(loaders)
        ]
        self._spies.update(enumerate(watcher.spy for watcher in self._watchers))

    def on_validation_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.state.fn != "fit":
            return self._finish(trainer, pl_module, "val")
        for number, watcher in enumerate(self._watchers):
            scalars = self._numbered(watcher.scalars(), number)
            pl_module.log_dict(scalars, sync_dist=True, add_dataloader_idx=False)
        if not (self._validated or trainer.sanity_checking):
            self._record.validation, self._validated = self._watchers[0].all_fingerprints(), True
        self._watchers = []

    def on_test_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._start(trainer, pl_module, trainer.test_dataloaders)

    def on_test_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        self._watchers[dataloader_idx].before(batch)

    def on_test_batch_end(
        self,
        trainer: Trainer,
        pl_module: LightningModule,
        outputs: Any,
        batch: Any,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        self._watchers[dataloader_idx].after()

    on_validation_batch_start, on_validation_batch_end = on_test_batch_start, on_test_batch_end

    def on_test_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._finish(trainer, pl_module, "test")

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        for watcher in self._watchers:
            watcher.spy.close()
        self._watchers = []
        super().on_exception(trainer, pl_module, exception)

    def _build(self, trainer: Trainer, module: LightningModule) -> None:
        sources, self._built = Sources(trainer, self.adapter, self.calibration, self.training), None
        with own_randomness(module.device):
            task = make_task(output_of(trainer), self.temperature, self.conformal, self.names or sources.names())
            methods = methods_of(trainer)
            self._built = build_predictor(sources, methods, task, self.score, self.gate, self._record, self.trust_split)
        self._built_for = digest(dict(module.state_dict()))
        for note in self.predictor.info["calibration"]["notes"] if trainer.is_global_zero else ():
            log.warning(note)

    def _start(self, trainer: Trainer, module: LightningModule, loaders: Any) -> None:
        root = trainer.log_dir or trainer.default_root_dir
        if self.output_dir is None and "://" in str(root):
            raise HumbleError(f"The log folder {root} is remote. Give the monitor a local one with output_dir=.")
        self._wanted = Path(self.output_dir or Path(root) / "uncertainty")
        writable(self._wanted)
        self._build(trainer, module)
        with own_randomness(module.device):
            self._unfamiliar = self._observe_unfamiliar(trainer)
        self._watchers = [
            TestWatcher(trainer, loader, Evaluator(self.predictor, self.attacks, self.shifts))
            for loader in each_loader(loaders)
        ]

    def _observe_unfamiliar(self, trainer: Trainer) -> Rows | None:
        if self.ood is None:
            return None
        loader: Any = self.ood
        if isinstance(loader, str | Path):
            from humble_lightning.data.unlabelled import unlabelled

            loader = unlabelled(loader, self.predictor.info["input_format"], strict=True)
        elif isinstance(loader, LightningDataModule):
            loader.prepare_data()
            loader.setup("test")
            loader = loader.test_dataloader()
        return unfamiliar_rows(self.predictor, (inputs for inputs, _ in Sources(trainer, self.adapter).batches(loader)))

    def _finish(self, trainer: Trainer, module: LightningModule, stage: str) -> None:
        step = trainer.global_step if self._step is None else self._step
        internals.log_at(self.undo, trainer, step)
        self.results = []
        scalars: dict[str, float] = {}
        for number, watcher in enumerate(self._watchers):
            name = (self.name or _describe(trainer, module)) + f", loader {number}" * (len(self._watchers) > 1)
            notes = self._check_rows(watcher, stage)
            results = watcher.results(self._unfamiliar, name=name, stage=stage, step=step, **self.about)
            results.summary["checks"] += [{"check": "overlap", "message": note} for note in notes]
            self.results.append(results)
            scalars |= self._numbered(results.scalars(stage), number)
        self._watchers = []
        module.log_dict(scalars, sync_dist=True, add_dataloader_idx=False)
        self.folder = trainer.strategy.broadcast(writable(self._wanted))
        if trainer.is_global_zero:
            self._publish(trainer, self.folder, stage, step)

    def _check_rows(self, watcher: Watcher, stage: str) -> list[str]:
        assert self._built is not None
        rows = watcher.all_fingerprints()
        shared = shared_rows(rows, self._built.rows)
        if stage == "val":
            return ["The gate was fitted on these validation rows, so its figures here are no test."] * (shared > 0)
        notes = judge_overlap(
            max(shared, shared_rows(self._built.rows, rows) * (shared > 0)), "test", "calibration", self.trust_split
        )
        return notes + self._record.check(rows, "test", self.trust_split)

    def _publish(self, trainer: Trainer, folder: Path, stage: str, step: int) -> None:
        self.predictor.save(folder / "predictor.pt")
        for number, results in enumerate(self.results):
            results.save(folder / f"loader_{number}" if len(self.results) > 1 else folder)
            for check in results.summary["checks"]:
                log.warning("%s: %s", results.name, check["message"])
            if self.report:
                dashboard.publish(trainer.loggers, results, stage + f"_{number}" * (len(self.results) > 1), step)

    def _numbered(self, scalars: dict[str, float], number: int) -> dict[str, float]:
        suffix = f"/dataloader_idx_{number}" * (len(self._watchers) > 1)
        return {key + suffix: value for key, value in scalars.items()}

    def _settings(self, trainer: Trainer, module: LightningModule) -> dict[str, Any]:
        score = getattr(self.score, "name", self.score) or task_of(trainer).scores[0]
        gate = f"risk {self.gate.max_risk:g}" if self.gate.max_risk else f"defer {self.gate.share:g}"
        # Capitals sort first, and TensorBoard shows the first five.
        own = {"Name": self.name or "", "Method": _describe(trainer, module), "Score": score, "Gate": gate}
        return dict(module.hparams) | own | {"Temperature": self.temperature}


def _describe(trainer: Trainer, module: LightningModule) -> str:
    return " + ".join(type(part).__name__ for part in (module, *methods_of(trainer)))
