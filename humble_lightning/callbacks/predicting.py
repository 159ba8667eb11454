"""Makes ``trainer.predict`` answer with a Predictor: one row for each input."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from lightning.pytorch import LightningModule, Trainer

from humble_lightning.core.adapter import Adapter, as_adapter
from humble_lightning.core.inputs import map_tensors, row_count
from humble_lightning.core.predictor import Predictor
from humble_lightning.deployment.predictor_file import load_predictor
from humble_lightning.deployment.table import Table
from humble_lightning.errors import HumbleError
from humble_lightning.trainer import internals
from humble_lightning.trainer.callback import Declarations
from humble_lightning.trainer.loaders import base_dataset, each_loader
from humble_lightning.trainer.ranks import Shard

NAME_KEYS = ("name", "path", "file", "filename", "file_name", "id")


class Predicting(Declarations):
    """Replaces the module's ``predict_step`` for the length of a prediction."""

    def predictor_for(self, trainer: Trainer, module: LightningModule) -> Predictor:
        raise NotImplementedError

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        super().setup(trainer, pl_module, stage)
        if len(rivals := internals.callbacks(trainer, Predicting)) > 1:
            raise HumbleError(f"A Trainer takes one of {' and '.join(type(rival).__name__ for rival in rivals)}.")
        if stage != "fit":
            internals.allow_gradients(self.undo, trainer)

    def on_predict_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        predictor, loaders = self.predictor_for(trainer, pl_module), each_loader(trainer.predict_dataloaders)
        self.shards = shards = [Shard(trainer, loader) for loader in loaders]

        def predict_step(batch: Any, batch_idx: int, dataloader_idx: int = 0) -> Table:
            inputs, _ = self.adapter.split(batch, pl_module)
            positions = shards[dataloader_idx].take(inputs)
            names = _names(batch, row_count(inputs), loaders[dataloader_idx], batch_idx)
            columns = {"index": positions} | ({} if names is None else {"name": names})
            answers = predictor.task.columns(predictor(inputs))
            if isinstance(batch, Mapping) and "problem" in batch:
                answers = _without_answers(answers, batch["problem"])
            return Table({name: values[: len(positions)] for name, values in (columns | answers).items()})

        internals.patch(self.undo, pl_module, "predict_step", predict_step)

    def on_predict_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        for shard, kept in zip(self.shards, internals.kept_predictions(trainer), strict=False):
            kept[:] = joined(shard.gather(trainer, joined(kept))).rows()


class SavedPredictor(Predicting):
    """Answers ``trainer.predict`` from a predictor file, with no training or calibration data.

    Args:
        path: The file that testing saved.
        adapter: As for the monitor.
    """

    def __init__(self, path: str | Path, adapter: Adapter | None = None) -> None:
        super().__init__(as_adapter(adapter), None)
        self.path = path

    def predictor_for(self, trainer: Trainer, module: LightningModule) -> Predictor:
        return load_predictor(self.path, module.cpu(), self.adapter).to(trainer.strategy.root_device)


def joined(tables: list[Table]) -> Table:
    whole = Table()
    for table in tables:
        whole.extend(table)
    return whole


def _names(batch: Any, rows: int, loader: Any, batch_idx: int) -> list[str] | None:
    if isinstance(batch, Mapping):
        parts = [batch[key] for key in NAME_KEYS if key in batch]
        if parts and isinstance(parts[0], torch.Tensor) and parts[0].ndim == 1:
            return [str(name) for name in parts[0].tolist()]
    else:
        parts = list(batch) if isinstance(batch, tuple | list) else []
    for part in parts:
        if _is_list(part) and len(part) == rows and isinstance(part[0], str):
            return list(map(str, part))
    dataset, indices = base_dataset(loader, internals.dataset_indices(loader, batch_idx) or ())
    samples = getattr(dataset, "samples", None)  # as in torchvision's folders
    if (
        indices
        and isinstance(samples, list)
        and isinstance(samples[0], tuple)
        and isinstance(samples[0][0], str | Path)
    ):
        return [str(samples[index][0]) for index in indices]
    return None


def _is_list(part: Any) -> bool:
    return isinstance(part, tuple | list) or (isinstance(part, np.ndarray) and part.ndim == 1)


def _without_answers(answers: dict[str, Any], problems: Sequence[str]) -> dict[str, Any]:
    """A row that could not be read is deferred, and says why in place of an answer."""
    unread = torch.from_numpy(np.asarray(problems, dtype=object).astype(bool))
    answers = map_tensors(lambda t: t.cpu().masked_fill(unread, torch.nan if t.is_floating_point() else True), answers)
    for name, values in answers.items():
        if isinstance(values, list):
            answers[name] = ["" if problem else value for value, problem in zip(values, problems, strict=True)]
    return answers | {"problem": list(problems)}
