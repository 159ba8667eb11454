"""What the monitor does in a test, or in a validation outside a fit: it builds the Predictor and evaluates it."""

import dataclasses
from collections.abc import Callable
from pathlib import Path
from typing import Any

from lightning.pytorch import Trainer
from torch import Tensor

from humble_lightning.callbacks import publishing
from humble_lightning.callbacks.building import Builder, Subject
from humble_lightning.callbacks.predicting import unfamiliar_batches
from humble_lightning.core.adapter import DATA_SETTINGS, Adapter
from humble_lightning.core.architecture import Architecture
from humble_lightning.core.batch import Batch
from humble_lightning.core.predictor import Predictor
from humble_lightning.core.randomness import own_randomness
from humble_lightning.core.trees import Rows, map_tensors
from humble_lightning.errors import HumbleError
from humble_lightning.evaluation import Results
from humble_lightning.evaluation.evaluator import Evaluator, unfamiliar_rows
from humble_lightning.evaluation.leaks import check_test_rows, shared_rows
from humble_lightning.files import is_remote, writable
from humble_lightning.trainer.loaders import drops_rows, each_loader, row_total
from humble_lightning.trainer.names import check_same_classes
from humble_lightning.trainer.ranks import Shard
from humble_lightning.trainer.sources import calibrating_rows
from humble_lightning.trainer.witnessing import declared, known_finding, rehearsed
from humble_lightning.witness.finding import Finding, witness
from humble_lightning.witness.stages import adapter_for


class EvaluationMonitor:
    """One such loop. The Predictor is built after its first step, which shows what is to be measured.

    Args:
        trainer: The Trainer, as the loop starts.
        monitor: The ``UncertaintyMonitor``, for its settings.
        builder: What makes and keeps the Predictor.
        loaders: The loop's data.
    """

    def __init__(self, trainer: Trainer, monitor: Any, builder: Builder, loaders: Any) -> None:
        self.trainer = trainer
        self.monitor = monitor
        self.builder = builder
        self.stage = "test" if trainer.testing else "val"
        self._folder = self._wanted_folder()
        check_same_classes(monitor.record.classes, loaders, "test" if trainer.testing else "validation")
        builder.note_situation(trainer, monitor)
        self._loaders = each_loader(loaders)
        self._shards = [Shard(trainer, loader) for loader in self._loaders]
        self._adapters: dict[int, Adapter] = {}
        self._subject: Subject | None = None
        self._evaluators: list[Evaluator] = []
        self._unfamiliar: Rows | None = None
        self._calibrated: set[int] = set()

    def around_step(self, loader: int, batch: Any, step: Callable[[], Any]) -> Any:
        """Runs one step, watching it if it is its loader's first, and keeps its batch for ``measure``."""
        self._batch = map_tensors(Tensor.clone, batch)  # a step may change its batch in place
        if loader in self._adapters:
            return step()
        adapter = declared(self.trainer)
        if self._subject is not None:  # the steps of further loaders must score the same network
            own = {name: getattr(adapter, name) for name in DATA_SETTINGS}
            adapter = dataclasses.replace(self._subject.finding.adapter, **own)
        module = self.trainer.lightning_module
        result, finding = witness(module, adapter, batch, step, self._other_step, allow_own_modes=False)
        self._adapters[loader] = finding.adapter.at(self.stage)
        if not finding.checked and finding.adapter.mask is not None:  # then it is another step's
            self._adapters[loader] = adapter_for(self.stage, Architecture(module, finding.adapter), batch)
        self._subject = self._subject or self.builder.subject(self.trainer, finding)
        return result

    def measure(self, loader: int) -> None:
        """Evaluates the latest batch. It is called after the step, and so outside its autocast."""
        evaluator = self._prepared()[loader]
        architecture = evaluator.predictor.draws.network.architecture
        batch, positions = self._shards[loader].own_rows(architecture, self._adapters[loader], self._batch)
        if not loader and len(positions) and (share := self.monitor.sources(self.trainer).share):
            tested = self._tested_rows(evaluator.predictor, batch, share)
            batch = batch.take(tested)
            positions = positions[tested]
        if len(positions):
            evaluator.update(batch, positions)

    def results(self, step: int) -> list[Results]:
        """Each loader's, over all ranks."""
        trainer = self.trainer
        name = self.monitor.name or publishing.describe(trainer, self._prepared()[0].predictor.info["methods"])
        found = []
        for number, (evaluator, shard) in enumerate(zip(self._prepared(), self._shards, strict=True)):
            tallies = shard.gather(trainer, evaluator.tally())
            others = [tally for rank, tally in enumerate(tallies) if len(tallies) > 1 and rank != trainer.global_rank]
            own_name = f"{name}, loader {number}" if len(self._shards) > 1 else name
            about: dict[str, Any] = {"name": own_name, "stage": self.stage}
            about["seconds"] = {"fit": self.monitor.record.seconds}
            results = evaluator.results(others, self._unfamiliar, step=step, **about, **self.monitor.about)
            results.warn("overlap", self._overlaps(results.rows["clean"], evaluator.predictor))
            results.warn("rows", self._dropped_rows(number))
            found.append(results)
        return found

    def publish(self, results: list[Results]) -> Path:
        """Logs the figures and writes the files. Returns their folder."""
        trainer = self.trainer
        for number, each in enumerate(results):
            scalars = publishing.numbered(each.scalars(self.stage), number, len(results))
            trainer.lightning_module.log_dict(scalars, sync_dist=True, add_dataloader_idx=False)
        folder = trainer.strategy.broadcast(writable(self._folder))
        if trainer.is_global_zero:
            publishing.publish(trainer, self._to_save(), results, folder, self.monitor.report)
        return folder

    def _wanted_folder(self) -> Path:
        root = self.trainer.log_dir or self.trainer.default_root_dir
        if self.monitor.output_dir is None and is_remote(root):
            raise HumbleError(f"The log folder {root} is remote. Give the monitor a local one with output_dir=.")
        folder = Path(self.monitor.output_dir or Path(root) / "uncertainty")
        writable(folder)
        return folder

    def _other_step(self, batch: Any) -> Finding | None:
        stage = "validation" if self.trainer.testing else "test"
        return known_finding(self.trainer) or rehearsed(self.trainer, stage, batch)

    def _prepared(self) -> list[Evaluator]:
        if self._evaluators:
            return self._evaluators
        trainer = self.trainer
        monitor = self.monitor
        predictor = self._build()
        if monitor.ood is not None:
            with own_randomness(trainer.strategy.root_device):
                self._unfamiliar = unfamiliar_rows(predictor, unfamiliar_batches(trainer, predictor, monitor.ood))
        self._evaluators = [Evaluator(predictor, monitor.attacks, monitor.shifts) for _ in self._shards]
        return self._evaluators

    def _build(self) -> Predictor:
        trainer = self.trainer
        # A rank that has no rows takes no step.
        subject = self._subject or self.builder.subject(trainer, known_finding(trainer) or Finding(declared(trainer)))
        return self.builder.build(trainer, self.monitor, subject)

    def _to_save(self) -> Predictor | None:
        return self.monitor.predictor

    def _tested_rows(self, predictor: Predictor, batch: Batch, share: float) -> Tensor:
        """Those of the one held-out set that did not calibrate."""
        calibrating = calibrating_rows(batch, share)
        if batch.groups is None and len(predictor.calibration_rows):
            self._calibrated = self._calibrated or set(predictor.calibration_rows.tolist())
            again, _ = predictor.task.labelled(batch.take(calibrating))
            if not self._calibrated.issuperset(again.fingerprints().tolist()):
                raise HumbleError(
                    f"With calibration={share:g}, a row's side follows from its inputs, and these differ from one pass "
                    "to the next. Keep random augmentation out of the held-out set, or name each row with groups=."
                )
        return ~calibrating

    def _dropped_rows(self, number: int) -> list[str]:
        trainer = self.trainer
        loader = self._loaders[number]
        batches = (trainer.num_test_batches if trainer.testing else trainer.num_val_batches)[number]  # type: ignore[index]
        total = row_total(loader)
        seen = sum(self._shards[number].gather(trainer, self._shards[number].seen))
        if total is None or seen >= total or not drops_rows(loader) or batches < len(loader):
            return []
        return [f"{total - seen} of the {total} rows were not evaluated, since the loader drops its last batch."]

    def _overlaps(self, rows: Rows, predictor: Predictor) -> list[str]:
        trusted = self.monitor.trust_split
        if self.stage == "test":
            trained_on = self.monitor.record.check(rows["fingerprint"], rows.get("group"), "test", trusted)
            return check_test_rows(rows, predictor, trusted) + trained_on
        if shared_rows(rows["fingerprint"], predictor.calibration_rows):
            return ["The gate was fitted on these validation rows, so its figures here are no test."]
        return []
