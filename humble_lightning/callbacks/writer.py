"""Saves predictions as CSV."""

import functools
from pathlib import Path
from typing import Any

from lightning.pytorch import LightningModule, Trainer

from humble_lightning.callbacks.predicting import Predicting, joined
from humble_lightning.deployment.table import Table
from humble_lightning.errors import HumbleError
from humble_lightning.files import claim, claimed, local, writable
from humble_lightning.trainer import internals
from humble_lightning.trainer.callback import HumbleCallback


class PredictionWriter(HumbleCallback):
    """Writes the rows of ``trainer.predict`` in input order. ``paths`` lists what it wrote, one file a loader.

    Masks and maps go into a new folder beside the table, whose cells name their files.

    Args:
        path: The CSV file. If it exists, a numbered name is used: no earlier result is overwritten.
    """

    def __init__(self, path: str | Path = "predictions.csv") -> None:
        super().__init__()
        self.path = path
        self.paths: list[Path] = []

    def on_predict_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not internals.callbacks(trainer, Predicting):
            raise HumbleError("PredictionWriter needs an UncertaintyMonitor or a SavedPredictor beside it.")
        writable(self.path)
        self._tables: dict[int, Table] = {}
        self._maps: dict[int, Path] = {}

    def on_predict_batch_end(
        self,
        trainer: Trainer,
        pl_module: LightningModule,
        outputs: Any,
        batch: Any,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        outputs.write_maps(functools.partial(self._folder_of_maps, dataloader_idx))
        self._tables.setdefault(dataloader_idx, Table()).extend(outputs)

    def on_predict_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.paths = []
        for number, shard in enumerate(internals.callbacks(trainer, Predicting)[0].shards):
            tables = shard.gather(trainer, self._tables.pop(number, Table()))
            if trainer.is_global_zero:
                whole = tables[0] if len(tables) == 1 else joined(tables)
                with claimed(self.path) as path:
                    whole.write_csv(path)
                self.paths.append(path)

    def _folder_of_maps(self, loader: int) -> Path:
        if loader not in self._maps:
            path = local(self.path)
            self._maps[loader] = claim(path.with_name(f"{path.stem}_maps"), folder=True)
        return self._maps[loader]
