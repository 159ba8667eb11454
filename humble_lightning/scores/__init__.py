"""Scores for the gate that need more than the draws' outputs. A file that defines a ``Score`` joins by being here."""

from humble_lightning.core.predictor import Score
from humble_lightning.core.savable import Savable, import_parts

import_parts(__name__)


def as_score(score: str | Score | None) -> str | Score | None:
    """The name of a ``Score`` stands for one with default settings. Other names are the task's or the draws' own."""
    named = Savable.kinds.get(score) if isinstance(score, str) else None
    return named() if named is not None and issubclass(named, Score) else score
