"""Notices rows that appear in two splits, by their fingerprints."""

from typing import Any

import torch
from torch import Tensor

from humble_lightning.core.batch import Batch
from humble_lightning.core.predictor import Predictor
from humble_lightning.core.trees import Rows
from humble_lightning.errors import HumbleError

TRAINING_SAMPLE = 4096
REFUSED_SHARE = 0.2
NOTED_SHARE = 0.02


def shared_rows(rows: Tensor, sample: Tensor, total: int | None = None) -> float:
    """The share of ``rows`` that also lie in the split of ``total`` rows from which ``sample`` comes.

    Tables with few distinct rows repeat by nature, so the share that repeats within a split is taken off.
    """
    if not len(rows) or not len(sample):
        return 0.0
    natural = max(_repeats(sample), _repeats(rows) * min(1, len(sample) / len(rows)))
    excess = float(torch.isin(rows, sample).double().mean()) - natural
    noise = 4 * (natural * (1 - natural) * (1 / len(rows) + 2 / len(sample))) ** 0.5 + 2 / len(rows)
    if excess <= noise:
        return 0.0
    return min(1.0, excess * max(1, (total or 0) / len(sample)))


def check_test_rows(test: Rows, predictor: Predictor, trusted: bool) -> list[str]:
    """Refuses test rows many of which calibrated, or that hold most of those, or share a group with them."""
    calibration = predictor.calibration_rows
    checksum = predictor.info.get("calibration", {}).get("checksum")
    share = shared_rows(test["fingerprint"], calibration)
    if share:
        share = max(share, shared_rows(calibration, test["fingerprint"]))
    elif not len(calibration) and int(test["fingerprint"].sum()) == checksum:
        share = 1.0
    notes = _judge_overlap(share, "test", "calibration", trusted)
    return notes + _judge_groups(test.get("group"), predictor.calibration_groups, "test", "calibration", trusted)


class FitRecord:
    """What a fit saw of its data, which travels in checkpoints.

    Args:
        training: The fingerprints of the first training rows.
        total: The number of training rows.
        validation: The fingerprints of the validation rows.
        classes: The names of the training set's classes, in the order of their indices.
        from_version_1: Whether its fingerprints still hold the padding of sequences.
        groups: Those of the training rows, where they have any.
        seconds: How long the fit has trained.
    """

    def __init__(
        self,
        training: Tensor | None = None,
        total: int = 0,
        validation: Tensor | None = None,
        classes: list[str] | None = None,
        from_version_1: bool = False,
        groups: list[int] | None = None,
        seconds: float = 0.0,
    ) -> None:
        empty = torch.empty(0, dtype=torch.int64)
        self.training = empty if training is None else training.cpu()
        self.total = total
        self.validation = empty if validation is None else validation.cpu()
        self.classes = classes
        self.from_version_1 = from_version_1
        self.groups = set(groups or ())
        self.seconds = seconds

    def arguments(self) -> dict[str, Any]:
        """What rebuilds it."""
        return vars(self) | {"groups": sorted(self.groups)}

    def begin(self, classes: list[str] | None) -> None:
        """Starts on a fit's first epoch."""
        self.training = self.training[:0]
        self.total = 0
        self.classes = classes

    def add_training(self, batch: Batch, ranks: int) -> None:
        """Takes each batch of one epoch."""
        self.total += len(batch) * ranks
        self.groups.update(() if batch.groups is None else batch.groups.tolist())
        if len(self.training) < TRAINING_SAMPLE:
            self.training = torch.cat([self.training, batch.fingerprints()])

    def check(self, rows: Tensor, groups: Tensor | None, name: str, trusted: bool) -> list[str]:
        """Refuses rows many of which were trained on, or any of whose groups was, and returns a note on a few."""
        notes = _judge_overlap(shared_rows(rows, self.training, self.total), name, "training", trusted)
        trained_groups = torch.tensor(list(self.groups), dtype=torch.int64)
        return notes + _judge_groups(groups, trained_groups, name, "training", trusted)

    def check_same_validation(self, rows: Tensor) -> None:
        """Refuses validation rows that are not the fit's."""
        if len(self.validation) and torch.isin(self.validation, rows).double().mean() < 0.75:
            raise HumbleError(
                "The validation rows are not those of the fit, so they may have been trained on. Seed the split and "
                "keep random augmentation out of validation, or pass UncertaintyMonitor(calibration=loader)."
            )


def _repeats(rows: Tensor) -> float:
    counts = rows.unique(return_counts=True)[1]
    return float(counts[counts > 1].sum()) / len(rows)


def _judge_groups(groups: Tensor | None, others: Tensor, first: str, second: str, trusted: bool) -> list[str]:
    if groups is None or not (shared := int(torch.isin(groups.unique(), others).sum())):
        return []
    finding = f"{shared} groups have both {first} and {second} rows"
    if not trusted:
        raise HumbleError(
            f"{finding}, so the figures would flatter the model. Keep each group in one split. If each split numbers "
            "its groups anew, give them numbers of their own, or set trust_split=True."
        )
    return [f"{finding}, which flatters the figures."]


def _judge_overlap(share: float, first: str, second: str, trusted: bool) -> list[str]:
    finding = f"About {share:.0%} of the {first} rows are also {second} rows"
    if share > REFUSED_SHARE and not trusted:
        raise HumbleError(
            f"{finding}, so the figures would flatter the model. Is a split drawn without a seed, or one data set used "
            "twice? Pass separate rows as UncertaintyMonitor(calibration=loader), or calibration=0.5 to share one "
            "held-out set. Set trust_split=True if equal inputs are natural in this data."
        )
    return [f"{finding}, which flatters the figures."] if share > NOTED_SHARE else []
