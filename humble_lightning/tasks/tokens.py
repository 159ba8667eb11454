"""A class for each token of a sequence."""

from typing import Any

import torch
from torch import Tensor

from humble_lightning.core.draws import Draws
from humble_lightning.core.task import Measures
from humble_lightning.core.trees import Inputs, Rows
from humble_lightning.errors import HumbleError
from humble_lightning.tasks.positions import PositionPrediction, PositionTask


class Tokens(PositionTask):
    """From outputs of shape ``(rows, length, classes)``. The inputs' padding is no part of a row's score."""

    kind = "tokens"
    outputs = ("logits", "probs")
    headline = ("accuracy", "macro_f1", "ece", "error_auroc", "deferral", "risk")
    wrong_means = "A sequence's error is the share of its labelled tokens that are wrong."

    def classes_second(self, outputs: Tensor) -> Tensor:
        if outputs.ndim != 3:
            raise HumbleError(f"The output has shape {tuple(outputs.shape)}, and (rows, length, classes) is needed.")
        return outputs.transpose(1, 2)

    def own_layout(self, values: Tensor) -> Tensor:
        return values.transpose(1, 2)

    def real_positions(self, draws: Draws, inputs: Inputs, shape: torch.Size) -> Tensor | None:
        padding = draws.network.architecture.traits.padding
        real = padding.real(inputs) if padding else None
        return real if real is not None and real.shape[1] == shape[1] else None

    def own_measures(self, prediction: PositionPrediction, target: Tensor) -> Measures:
        return {"macro_f1": self.overlap("dice", prediction, target)}

    def beats_chance(self, rows: Rows, metrics: dict[str, Any]) -> bool:
        return metrics["accuracy"].estimate().low > metrics["macro_f1"].commonest_share()

    def columns(self, prediction: PositionPrediction) -> dict[str, Any]:
        """Each token's class and confidence, without the padding and with spaces between them."""
        names = [*self.labels(prediction.probs.shape[2]), "?"]  # the last is for the label -1
        real = torch.ones_like(prediction.label, dtype=torch.bool) if prediction.real is None else prediction.real

        def each_row(values: Tensor) -> list[Any]:
            return [row[kept].tolist() for row, kept in zip(values.cpu(), real.cpu(), strict=True)]

        def as_text(flags: list[bool]) -> str:
            return "|".join(name for name, flag in zip(names, flags, strict=False) if flag) or "-"

        columns: dict[str, Any] = {
            "label": [" ".join(names[label] for label in row) for row in each_row(prediction.label)],
            "token_confidence": [" ".join(f"{value:.2f}" for value in row) for row in each_row(prediction.confidence)],
        }
        if prediction.label_set is not None:
            columns["label_set"] = [" ".join(map(as_text, row)) for row in each_row(prediction.label_set)]
        return columns | self.summary_columns(prediction)
