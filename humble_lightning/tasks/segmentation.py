"""A class for each pixel of an image, or each voxel of a volume."""

from typing import Any

import torch
from torch import Tensor

from humble_lightning.core.labels import IGNORED
from humble_lightning.core.task import Measures, Mixture
from humble_lightning.core.trees import Rows
from humble_lightning.errors import HumbleError
from humble_lightning.tasks.positions import PositionPrediction, PositionTask

IGNORED_GREY = 0.5


class Segmentation(PositionTask):
    """From outputs of shape ``(rows, classes, *space)``. One channel, or ``(rows, height, width)``, means two classes.

    With two classes, Dice and IoU are those of the second. With more, they are the mean over classes.
    """

    kind = "segmentation"
    outputs = ("logits", "probs")
    spatial = True
    headline = ("dice", "iou", "ece", "error_auroc", "deferral", "risk")
    wrong_means = "An image's error is the share of its labelled pixels that are wrong."

    def classes_second(self, outputs: Tensor) -> Tensor:
        if outputs.ndim not in (3, 4, 5):
            raise HumbleError(f"The output has shape {tuple(outputs.shape)}, and (rows, classes, *space) is needed.")
        return outputs.unsqueeze(1) if outputs.ndim == 3 else outputs

    def own_measures(self, prediction: PositionPrediction, target: Tensor) -> Measures:
        background = prediction.probs.shape[1] > 2
        return {kind: self.overlap(kind, prediction, target, background) for kind in ("dice", "iou")}

    def beats_chance(self, rows: Rows, metrics: dict[str, Any]) -> bool:
        return metrics["accuracy"].estimate().low > metrics["dice"].commonest_share()

    def columns(self, prediction: PositionPrediction) -> dict[str, Any]:
        maps = {
            "mask": prediction.label,
            "confidence_map": prediction.confidence,
            "aleatoric_map": prediction.aleatoric,
        }
        if not prediction.epistemic.isnan().all():
            maps["epistemic_map"] = prediction.epistemic
        if prediction.label_set is not None:
            maps["set_size_map"] = prediction.label_set.sum(1)
        return self.summary_columns(prediction) | {name: list(values.cpu()) for name, values in maps.items()}

    def pictures(self, image: Tensor, mixture: Mixture, target: Tensor) -> dict[str, Tensor]:
        """Of a volume, the slice with the most errors."""
        label = mixture["label"]
        log_probs = mixture["log_probs"]
        if image.ndim != target.ndim + 1:
            return {}
        if target.ndim == 3:
            place = int(((label != target) & (target != IGNORED)).sum((1, 2)).argmax())
            image = image[:, place * image.shape[1] // len(target)]
            label, target, log_probs = label[place], target[place], log_probs[:, place]
        classes = len(log_probs)
        doubt = (1 - log_probs.amax(0).exp()) * classes / (classes - 1)
        return {
            "image": image if len(image) == 3 else image[:1],
            "truth": _coloured(target),
            "prediction": _coloured(label),
            "uncertainty": (3 * doubt - torch.arange(3, device=doubt.device)[:, None, None]).clamp(0, 1),
        }


def _coloured(classes: Tensor) -> Tensor:
    """The first class is black. The others' hues lie a golden angle apart."""
    phases = torch.tensor([0, 1 / 3, 2 / 3], device=classes.device)[:, None, None]
    colours = 0.6 + 0.4 * torch.cos(2 * torch.pi * (0.618 * classes - phases))
    return colours.where(classes > 0, 0).where(classes >= 0, IGNORED_GREY)
