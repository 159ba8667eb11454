"""Makes ``trainer.predict`` answer with a Predictor: one row for each input."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch
from lightning.pytorch import LightningModule, Trainer

from humble_lightning.calibration.drift import DriftAlarm
from humble_lightning.core.batch import Batch
from humble_lightning.core.conventions import unread_rows
from humble_lightning.core.isolation import patch
from humble_lightning.core.predictor import Predictor
from humble_lightning.core.trees import fields_of
from humble_lightning.deployment.table import Table
from humble_lightning.errors import HumbleError
from humble_lightning.trainer import internals
from humble_lightning.trainer.loaders import base_dataset, each_loader
from humble_lightning.trainer.packages import either
from humble_lightning.trainer.ranks import Shard
from humble_lightning.trainer.sources import Sources
from humble_lightning.trainer.witnessing import Declarations

log = logging.getLogger(__name__)

UNLIKE = (
    "These inputs are unlike the calibration data (%s). The deferral rate and any guarantee do not carry over to them."
)
NO_REFERENCE = "This predictor cannot tell whether inputs are unlike its calibration rows. Calibrate it again."
REASONS = ("", "uncertain", "unfamiliar", "uncertain and unfamiliar")
NAME_KEYS = ("name", "path", "file", "filename", "file_name", "id", "n_id")


class Predicting(Declarations):
    """Replaces the module's ``predict_step`` for the length of a prediction."""

    def predictor_for(self, trainer: Trainer, module: LightningModule) -> Predictor:
        """What answers. It is asked for at the first batch, when the module's own hooks have run."""
        raise NotImplementedError

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        super().setup(trainer, pl_module, stage)
        if len(rivals := internals.callbacks(trainer, Predicting)) > 1:
            raise HumbleError(f"A Trainer takes one of {' and '.join(type(rival).__name__ for rival in rivals)}.")
        if stage != "fit":
            internals.allow_gradients(self.undo, trainer)

    def on_predict_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.shards = [Shard(trainer, loader) for loader in each_loader(trainer.predict_dataloaders)]
        self._answering = False
        self._alarm: DriftAlarm | None = None

    def on_predict_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        if self._answering:
            return
        self._answering = True
        predictor = self.predictor_for(trainer, pl_module)
        loaders = each_loader(trainer.predict_dataloaders)
        if "reference" in predictor.info:
            self._alarm = DriftAlarm(predictor)
        else:
            log.warning(NO_REFERENCE)

        def predict_step(batch: Any, batch_idx: int, dataloader_idx: int = 0) -> Table:
            inputs = predictor.draws.network.architecture.inputs_in(batch)
            prediction = predictor(inputs)
            if self._alarm is not None:
                self._alarm.count(prediction)
            rows = len(prediction.score)
            whole = predictor.draws.network.architecture.batch(inputs, size=rows)
            positions = self.shards[dataloader_idx].take(whole.take(slice(_seed_count(predictor, batch))))
            columns: dict[str, Any] = {"index": positions}
            if (names := _names(batch, rows, loaders[dataloader_idx], batch_idx)) is not None:
                columns["name"] = names
            answers = predictor.task.columns(prediction) | _reasons(predictor, prediction)
            if (unread := unread_rows(batch)) is not None:
                answers = _with_problems(answers, batch["problem"], unread)
            return Table({name: values[: len(positions)] for name, values in (columns | answers).items()})

        patch(self.undo, pl_module, "predict_step", predict_step)

    def on_predict_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._alarm is not None and (cause := self._alarm.overall_cause()):
            log.warning(UNLIKE, cause)
        for shard, kept in zip(self.shards, internals.kept_predictions(trainer), strict=False):
            kept[:] = joined(shard.gather(trainer, joined(kept))).rows()


def _seed_count(predictor: Predictor, batch: Any) -> int | None:
    """How many of a sampled neighbourhood's first nodes it was drawn for. Other masks do not limit a prediction."""
    with suppress(HumbleError):
        mask = predictor.draws.network.architecture.adapter.at("test").mask_of(batch)
        return mask if isinstance(mask, int) else None
    return None


def unfamiliar_batches(trainer: Trainer, predictor: Predictor, data: Any) -> Iterator[Batch]:
    """The inputs of a loader, of a datamodule's test data, or of a path as for ``humble predict``."""
    if isinstance(data, str | Path):
        from humble_lightning.data.unlabelled import unlabelled  # its readers are slow to import

        data = unlabelled(data, predictor.info["input_format"], strict=True)
    elif isinstance(data, either("LightningDataModule")):
        data.prepare_data()
        data.setup("test")
        data = data.test_dataloader()
    architecture = predictor.draws.network.architecture
    for batch in Sources(trainer).transferred(data):
        yield architecture.batch(architecture.inputs_in(batch))


def joined(tables: list[Table]) -> Table:
    """One table of all their rows."""
    whole = Table()
    for table in tables:
        whole.extend(table)
    return whole


def _reasons(predictor: Predictor, prediction: Any) -> dict[str, Any]:
    """Where there are two reasons to defer, the columns that say which it was."""
    if prediction.novelty is None:
        return {}
    uncertain = ~(prediction.score <= predictor.threshold)
    codes = (uncertain + 2 * prediction.unfamiliar).tolist()
    return {"novelty": prediction.novelty, "reason": [REASONS[code] for code in codes]}


def _names(batch: Any, rows: int, loader: Any, batch_idx: int) -> list[str] | None:
    fields = fields_of(batch)
    parts = [fields[key] for key in NAME_KEYS if key in fields]
    if parts and isinstance(parts[0], torch.Tensor) and parts[0].shape == (rows,):
        return [str(name) for name in parts[0].tolist()]
    for part in fields.values() if isinstance(batch, tuple | list) else parts:
        if _is_list(part) and len(part) == rows and isinstance(part[0], str):
            return list(map(str, part))
    dataset, indices = base_dataset(loader, internals.dataset_indices(loader, batch_idx) or ())
    samples = getattr(dataset, "samples", None)  # as in torchvision's folders
    if not (indices and isinstance(samples, list) and isinstance(samples[0], tuple)):
        return None
    return [str(samples[index][0]) for index in indices] if isinstance(samples[0][0], str | Path) else None


def _is_list(part: Any) -> bool:
    return isinstance(part, tuple | list) or (isinstance(part, np.ndarray) and part.ndim == 1)


def _with_problems(answers: dict[str, Any], problems: Sequence[str], unread: torch.Tensor) -> dict[str, Any]:
    """An ``unread`` row is deferred, and says why in place of an answer. One that only lies far out keeps its."""

    def blanked(values: torch.Tensor) -> torch.Tensor:
        return values.cpu().masked_fill(unread, torch.nan if values.is_floating_point() else True)

    answers = {name: values if isinstance(values, list) else blanked(values) for name, values in answers.items()}
    for name, values in answers.items():
        if isinstance(values, list):
            answers[name] = ["" if blank else value for value, blank in zip(values, unread.tolist(), strict=True)]
    return answers | {"problem": list(problems)}
