"""Notices rows that appear in two splits, by their fingerprints."""

import contextlib
from typing import Any

import torch
from torch import Tensor, nn

from humble_lightning.core.adapter import Adapter
from humble_lightning.core.digests import row_fingerprints
from humble_lightning.core.inputs import row_count
from humble_lightning.errors import HumbleError

TRAINING_SAMPLE = 4096
REFUSED_SHARE, NOTED_SHARE = 0.2, 0.02


def shared_rows(rows: Tensor, sample: Tensor, total: int | None = None) -> float:
    """The share of ``rows`` that also lie in the split of ``total`` rows from which ``sample`` comes.

    Tables with few distinct rows repeat by nature, so the share that repeats within a split is taken off.
    """
    if not len(rows) or not len(sample):
        return 0.0
    natural = max(_repeats(sample), _repeats(rows) * min(1, len(sample) / len(rows)))
    found = float(torch.isin(rows, sample).double().mean())
    noise = 4 * (natural * (1 - natural) * (1 / len(rows) + 2 / len(sample))) ** 0.5 + 2 / len(rows)
    return min(1.0, (found - natural) * max(1, (total or 0) / len(sample))) if found - natural > noise else 0.0


def _repeats(rows: Tensor) -> float:
    counts = rows.unique(return_counts=True)[1]
    return float(counts[counts > 1].sum()) / len(rows)


def judge_overlap(share: float, first: str, second: str, trusted: bool) -> list[str]:
    """Refuses a large overlap, and returns a note on a small one."""
    finding = f"About {share:.0%} of the {first} rows are also {second} rows"
    if share > REFUSED_SHARE and not trusted:
        raise HumbleError(
            f"{finding}, so the figures would flatter the model. Is a split drawn without a seed, or one data set used "
            "twice? Pass separate rows as UncertaintyMonitor(calibration=loader), or set trust_split=True if equal "
            "inputs are natural in this data."
        )
    return [f"{finding}, which flatters the figures."] if share > NOTED_SHARE else []


class FitRecord:
    """The fingerprints of the first training rows and of the validation rows, which travel in checkpoints."""

    def __init__(self, training: Tensor | None = None, total: int = 0, validation: Tensor | None = None) -> None:
        empty = torch.empty(0, dtype=torch.int64)
        self.training = empty if training is None else training.cpu()
        self.validation = empty if validation is None else validation.cpu()
        self.total = total

    def add_training(self, adapter: Adapter, batch: Any, module: nn.Module, ranks: int) -> None:
        """Takes each batch of one epoch."""
        with contextlib.suppress(HumbleError):  # training batches may have a form of their own
            inputs, _ = adapter.split(batch, module)
            self.total += row_count(inputs) * ranks
            if len(self.training) < TRAINING_SAMPLE:
                self.training = torch.cat([self.training, row_fingerprints(inputs)])

    def check(self, rows: Tensor, name: str, trusted: bool) -> list[str]:
        return judge_overlap(shared_rows(rows, self.training, self.total), name, "training", trusted)

    def check_same_validation(self, rows: Tensor) -> None:
        if len(self.validation) and torch.isin(self.validation, rows).double().mean() < 0.75:
            raise HumbleError(
                "The validation rows are not those of the fit, so they may have been trained on. Seed the split and "
                "keep random augmentation out of validation, or pass UncertaintyMonitor(calibration=loader)."
            )
