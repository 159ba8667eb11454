"""A second reason to defer: the input is unlike the training rows."""

import math
from typing import ClassVar, Self

from torch import Tensor, nn

from humble_lightning.core.features import Reading
from humble_lightning.core.savable import Savable


class NoveltyScore(nn.Module, Savable):
    """Maps a ``Reading`` to one number for each row. Larger means less familiar."""

    #: Whether it reads the logits of one label a row, and no features.
    needs_logits: ClassVar[bool] = False

    @classmethod
    def fit(cls, familiar: Reading, classes: Tensor) -> Self:
        """From training rows on the CPU, and the class of each: 0 where a row has not just one.

        Their logits have no columns unless they are those of one label a row.
        """
        raise NotImplementedError


class Detector(nn.Module, Savable):
    """Flags the inputs whose novelty is above a threshold.

    Args:
        layer: Whose inputs are the features, or ``None`` for the network's outputs.
        has_logits: Whether that layer gives the logits of one label a row.
        score: The fitted score. ``None`` for as long as calibration is still gathering rows to fit it on.
        threshold: Fitted on calibration rows.
        from_calibration: Whether calibration rows stood in for training rows, so that it is fitted anew with the gate.
    """

    kind = "detector"

    def __init__(
        self,
        layer: str | None,
        has_logits: bool,
        score: NoveltyScore | None = None,
        threshold: float = math.inf,
        from_calibration: bool = False,
    ) -> None:
        super().__init__()
        self.layer = layer
        self.has_logits = has_logits
        self.score = score
        self.threshold = threshold
        self.from_calibration = from_calibration

    def flags(self, novelty: Tensor) -> Tensor:
        """A row whose novelty is NaN is flagged too."""
        return ~(novelty <= self.threshold)
