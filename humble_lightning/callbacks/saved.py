"""A saved predictor in a Trainer: it predicts, is tested, and is calibrated again."""

import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any, Self

from lightning.pytorch import LightningModule, Trainer

from humble_lightning.callbacks.building import Builder, Subject, calibrate_on
from humble_lightning.callbacks.evaluation_monitor import EvaluationMonitor
from humble_lightning.callbacks.monitor import UncertaintyMonitor
from humble_lightning.core.adapter import Adapter
from humble_lightning.core.predictor import Predictor
from humble_lightning.core.randomness import own_randomness
from humble_lightning.deployment.predictor_file import load_predictor
from humble_lightning.errors import HumbleError
from humble_lightning.trainer.witnessing import declared
from humble_lightning.witness.stages import adapter_for

log = logging.getLogger(__name__)


class SavedPredictor(UncertaintyMonitor):
    """Answers ``trainer.predict`` and ``trainer.test`` from a predictor file, which it never changes.

    The module supplies only its code, so its own steps do not run.

    Args:
        path: The file that testing saved.
        adapter: As for the monitor.
        recalibrate: Whether a test first fits the gate again, and saves a new predictor with its results.
        settings: The monitor's. Aims replace the predictor's own, and need ``recalibrate``.
    """

    def __init__(
        self, path: str | Path, adapter: Adapter | None = None, recalibrate: bool = False, **settings: Any
    ) -> None:
        super().__init__(adapter=adapter, **settings)
        self.path = path
        self.recalibrate = recalibrate
        self._builder = _Opener()
        self._check_aims()

    @classmethod
    def like(cls, monitor: UncertaintyMonitor, path: str | Path, recalibrate: bool) -> Self:
        """One with the settings of a ``monitor`` that has not run."""
        saved = cls(path, recalibrate=recalibrate)
        saved.__dict__.update(vars(monitor) | {"_builder": saved._builder})
        saved._check_aims()
        return saved

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if stage == "fit":
            raise HumbleError("A SavedPredictor cannot be trained. Fit with an UncertaintyMonitor.")
        super().setup(trainer, pl_module, stage)

    def predictor_for(self, trainer: Trainer, module: LightningModule) -> Predictor:
        return self._builder.build(trainer, self, None)

    def _check_aims(self) -> None:
        changed = [name for name in ("score", "calibration") if getattr(self, name) is not None] + [*self.aims.given()]
        if changed and not self.recalibrate:
            raise HumbleError(f"A predictor's gate is fixed. To change its {changed[0]}, calibrate it again.")

    def _check_settings(self, trainer: Trainer, adapter: Adapter) -> None:
        """The file's own task and draws decide what makes sense."""

    def _evaluation(self, trainer: Trainer, loaders: Any) -> EvaluationMonitor:
        return _SavedEvaluation(trainer, self, self._builder, loaders)


class _Opener(Builder):
    def note_situation(self, trainer: Trainer, monitor: Any) -> None:
        pass

    def build(self, trainer: Trainer, monitor: Any, subject: Subject | None) -> Predictor:
        device = trainer.strategy.root_device
        predictor = load_predictor(monitor.path, trainer.lightning_module.cpu(), declared(trainer)).to(device)
        sources = monitor.sources(trainer)
        if not trainer.predicting:
            _check_same_form(predictor, sources.owner)
        if monitor.recalibrate and not trainer.predicting:
            sources.architecture = predictor.draws.network.architecture
            with own_randomness(device):
                predictor = calibrate_on(sources, predictor, monitor, score=monitor.score, **monitor.aims.given())
            for note in predictor.info["calibration"]["notes"] if trainer.is_global_zero else ():
                log.warning(note)
        self.predictor = predictor
        return predictor


class _SavedEvaluation(EvaluationMonitor):
    def around_step(self, loader: int, batch: Any, step: Callable[[], Any]) -> None:
        """The step would score the module's own weights, which may be untrained."""
        self._batch = batch
        if loader not in self._adapters:
            architecture = self._prepared()[loader].predictor.draws.network.architecture
            self._adapters[loader] = adapter_for(self.stage, architecture, batch)

    def _build(self) -> Predictor:
        return self.builder.build(self.trainer, self.monitor, None)

    def _to_save(self) -> Predictor | None:
        return self.monitor.predictor if self.monitor.recalibrate else None


def _check_same_form(predictor: Predictor, owner: Any) -> None:
    """Data with other classes or columns numbers them otherwise, and would be measured against the wrong ones."""
    own_format = predictor.info.get("input_format")
    data_format = getattr(owner, "input_format", None)
    names = getattr(owner, "target_names", None)
    pairs = {"classes or targets": (predictor.task.names, None if names is None else list(map(str, names)))}
    if own_format and data_format:
        pairs |= {key: (own_format[key], data_format.get(key)) for key in own_format if key not in ("limits", "name")}
    for what, (own, found) in pairs.items():
        if None not in (own, found) and own != found:
            raise HumbleError(f"The predictor's {what} are {own}, and this data's are {found}. They must be the same.")
