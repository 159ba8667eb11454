"""A task turns the draws' outputs into a prediction, and says what it means for one to be wrong."""

from collections.abc import Iterator
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from humble_lightning.calibration.conformal import Conformal
from humble_lightning.core.savable import Savable

#: What the draws say about each row, before any calibration. Every tensor has rows first.
Mixture = dict[str, Tensor]
#: A named tuple of tensors with rows first, among them ``score``, ``deferred``, ``aleatoric`` and ``epistemic``.
Prediction = Any


class Task(nn.Module, Savable):
    """``names`` are those of the classes or targets."""

    #: The first is the default.
    scores: ClassVar[tuple[str, ...]]
    disagreement_scores: ClassVar[tuple[str, ...]]

    def __init__(self, output: str, conformal: Conformal | dict[str, Any] | None, names: list[str] | None) -> None:
        super().__init__()
        self.output, self.names = output, names
        self.conformal = Conformal(**conformal) if isinstance(conformal, dict) else conformal

    @property
    def paired(self) -> bool:
        """Whether the module returns a spread beside its mean."""
        return False

    @property
    def tunes(self) -> bool:
        """Whether ``tune`` learns from labels, so that its rows cannot also back a guarantee."""
        raise NotImplementedError

    def mix(self, outputs: Tensor, own: dict[str, Tensor], score: str | None) -> Mixture:
        raise NotImplementedError

    def score(self, name: str, mixture: Mixture) -> Tensor:
        """Larger means less sure."""
        raise NotImplementedError

    def predict(self, mixture: Mixture, score: Tensor, deferred: Tensor) -> Prediction:
        raise NotImplementedError

    def check_outputs(self, outputs: Tensor, squashed: bool) -> None:
        """Refuses outputs that contradict ``output``. ``squashed`` ones came straight from a softmax or sigmoid."""

    def targets(self, target: Any, mixture: Mixture) -> Tensor:
        """A batch's targets, checked and in the one form that the other methods take."""
        raise NotImplementedError

    def tune(self, mixture: Mixture, target: Tensor) -> list[str]:
        """Fits the temperature or the noise, and returns notes for the user."""
        raise NotImplementedError

    def conformalise(self, mixture: Mixture, target: Tensor) -> list[str]:
        raise NotImplementedError

    def wrong(self, mixture: Mixture, target: Tensor) -> Tensor:
        raise NotImplementedError

    def attack_loss(self, mixture: Mixture, target: Tensor) -> Tensor:
        """What an untargeted attack raises, for each row."""
        raise NotImplementedError

    def attack_goals(self, mixture: Mixture, target: Tensor) -> Iterator[Tensor]:
        """The most promising wrong answers for each row, to be pursued with ``goal_loss``."""
        raise NotImplementedError

    def goal_loss(self, mixture: Mixture, goal: Tensor) -> Tensor:
        raise NotImplementedError

    def columns(self, prediction: Prediction) -> dict[str, Any]:
        """The prediction as a table's columns: tensors of one number a row, or lists of text."""
        raise NotImplementedError

    def _common_arguments(self) -> dict[str, Any]:
        return {"output": self.output, "conformal": self.conformal and vars(self.conformal), "names": self.names}


def at_least_float32(values: Tensor) -> Tensor:
    return values.to(torch.promote_types(values.dtype, torch.float32))
