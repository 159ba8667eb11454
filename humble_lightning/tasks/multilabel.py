"""Several labels for each row, each of which is there or not."""

import functools
from typing import Any, Self

import torch
from torch import Tensor

from humble_lightning.core.aims import Aims
from humble_lightning.core.labels import IGNORED
from humble_lightning.core.task import Measures
from humble_lightning.core.trees import Rows
from humble_lightning.errors import HumbleError
from humble_lightning.tasks.positions import PositionPrediction, PositionTask

#: With more labels than this, a table has no column for each one's probability.
MOST_COLUMNS = 100


class Multilabel(PositionTask):
    """From outputs of shape ``(rows, labels)``, or ``(rows, labels, *space)`` for masks that may overlap.

    ``probs`` is each label's probability and ``label`` is 1 where that is above a half. ``label_set`` flags the labels
    that may be there. A target that is NaN or ``ignore_index`` is missing.
    """

    kind = "multilabel"
    outputs = ("logits", "probs")
    independent = True
    headline = ("auroc", "macro_f1", "ece", "deferral", "risk", "wrong_answered")
    wrong_means = "A row's error is the share of its known labels that are wrong."

    @classmethod
    def aiming_at(cls, aims: Aims, output: str, names: list[str] | None, ignore_index: int | None) -> Self:
        if aims.conformal and aims.conformal.method != "lac":
            raise HumbleError('Labels that do not exclude each other have conformal sets of the method "lac" only.')
        return super().aiming_at(aims, output, names, ignore_index)

    def classes_second(self, outputs: Tensor) -> Tensor:
        if outputs.ndim not in (2, 4, 5) or outputs.shape[1] < 2:
            raise HumbleError(f"The output has shape {tuple(outputs.shape)}, and (rows, labels) is needed.")
        return outputs.unsqueeze(1)

    def own_layout(self, values: Tensor) -> Tensor:
        return values[:, 1]

    def name_count(self, outputs: Tensor) -> int:
        return outputs.shape[1]

    def sample_size(self, log_probs: Tensor) -> int:
        return min(log_probs.shape[2], super().sample_size(log_probs))

    def covered(self, label_set: Tensor, target: Tensor) -> Tensor:
        return label_set

    def set_positions(self, target: Tensor) -> Tensor:
        return target == 1

    def own_measures(self, prediction: PositionPrediction, target: Tensor) -> Measures:
        from humble_lightning.metrics.positions import MacroAUROC, Overlap, PositionMean

        count = target.shape[1]
        labels = torch.arange(count).reshape(count, *[1] * (target.ndim - 2))
        said = labels.where((prediction.label == 1) & (target != IGNORED), -1).flatten(1)
        true = labels.where(target == 1, -1).flatten(1)
        found: Measures = {"macro_f1": (functools.partial(Overlap, count, "dice"), said, true)}
        if target.ndim > 2:
            return found | {"iou": (functools.partial(Overlap, count, "iou"), said, true)}
        found["auroc"] = (MacroAUROC, prediction.log_probs[:, 1] - prediction.log_probs[:, 0], target)
        if prediction.label_set is not None:
            sizes = prediction.label_set.sum(1, keepdim=True).float()
            found["set_size"] = (functools.partial(PositionMean, count), sizes, sizes >= 0)
        return found

    def beats_chance(self, rows: Rows, metrics: dict[str, Any]) -> bool:
        """Not by accuracy: with rare labels, saying that none is there is hard to beat."""
        if "auroc" in metrics:
            return metrics["auroc"].estimate().low > 0.5
        return metrics["macro_f1"].estimate().low > 0

    def columns(self, prediction: PositionPrediction) -> dict[str, Any]:
        count = prediction.probs.shape[1]
        names = self.labels(count)

        def listed(flags: Tensor) -> list[str]:
            rows = flags.reshape(len(flags), count, -1).any(2).cpu().numpy()
            return [" | ".join(names[label] for label in row.nonzero()[0]) for row in rows]

        least_sure = prediction.confidence.reshape(len(prediction.score), count, -1).mean(2).argmin(1)
        columns: dict[str, Any] = {"label": listed(prediction.label == 1)}
        columns["least_sure"] = [names[label] for label in least_sure.tolist()]
        columns |= self.summary_columns(prediction)
        if prediction.label_set is not None:
            columns["label_set"] = listed(prediction.label_set)
        for label, name in enumerate(names if count <= MOST_COLUMNS else ()):
            if prediction.probs.ndim == 2:
                columns[f"p({name})"] = prediction.probs[:, label]
            else:
                columns[f"p({name})"] = list(prediction.probs[:, label].cpu())
        return columns
