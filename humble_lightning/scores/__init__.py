"""Scores that need more than the draws' outputs. A file with a ``Score`` or ``NoveltyScore`` joins by being here."""

from humble_lightning.core.novelty import NoveltyScore
from humble_lightning.core.predictor import Score
from humble_lightning.core.savable import Savable, import_parts
from humble_lightning.core.task import Task
from humble_lightning.errors import HumbleError, check_choice

import_parts(__name__)


def as_score(score: str | Score | None) -> str | Score | None:
    """The name of a ``Score`` stands for one with default settings. Other names are the task's or the draws' own."""
    named = Savable.kinds.get(score) if isinstance(score, str) else None
    return named() if named is not None and issubclass(named, Score) else score


def novelty_class(name: str, task: Task) -> type[NoveltyScore]:
    """The score of that name. It refuses one that makes no sense for the task."""
    known = {
        kind: cls for kind, cls in Savable.kinds.items() if issubclass(cls, NoveltyScore) and cls is not NoveltyScore
    }
    chosen = known[check_choice("The novelty's score", name, known)]
    if chosen.needs_logits and task.likelihood != "categorical":
        raise HumbleError(f"The novelty score {name!r} needs one label a row, not {task.kind}.")
    return chosen
