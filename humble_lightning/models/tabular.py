"""A small network for tables."""

import itertools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from humble_lightning.core.labels import class_indices
from humble_lightning.core.randomness import own_randomness
from humble_lightning.errors import HumbleError, check_count, check_fraction
from humble_lightning.models.learner import Learner
from humble_lightning.trainer import internals
from humble_lightning.trainer.loaders import each_loader, whole

LEAST_VARIANCE = 1e-4  # in units of the target's own


class TabularMLP(Learner):
    """Takes features and gives targets in their own units. It learns their scaling from the training rows.

    Args:
        num_features: The number of input columns.
        num_targets: The number of regression targets.
        num_classes: Set it to classify instead.
        hidden: The widths of the hidden layers.
        dropout: The rate after each.
        variance: Whether to predict each row's noise beside its mean.
    """

    scaled: Tensor
    feature_mean: Tensor
    feature_std: Tensor
    target_mean: Tensor
    target_std: Tensor

    def __init__(
        self,
        num_features: int = 1,
        num_targets: int = 1,
        num_classes: int | None = None,
        hidden: tuple[int, ...] = (128, 128),
        dropout: float = 0.1,
        variance: bool = True,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.save_hyperparameters()
        self.output_kind = "logits" if num_classes is not None else "mean_var" if variance else "mean"
        outputs = check_count("num_targets", num_targets) * (1 + variance)
        outputs = outputs if num_classes is None else check_count("num_classes", num_classes, 2)
        widths = [check_count("num_features", num_features), *(check_count("hidden", width) for width in hidden)]
        layers: list[nn.Module] = []
        for before, after in itertools.pairwise(widths):
            layers += [nn.Linear(before, after), nn.ReLU(), nn.Dropout(check_fraction("dropout", dropout, ends=True))]
        self.layers = nn.Sequential(*layers, nn.Linear(widths[-1], outputs))
        self.register_buffer("scaled", torch.tensor(False))
        for name, count in (("feature", num_features), ("target", num_targets)):
            self.register_buffer(f"{name}_mean", torch.zeros(count))
            self.register_buffer(f"{name}_std", torch.ones(count))

    def forward(self, features: Tensor) -> Tensor:
        self._check_width("num_features", features, self.feature_mean)
        outputs = self.layers((features - self.feature_mean) / self.feature_std).to(features.dtype)
        if self.output_kind == "logits":
            return outputs
        mean = outputs[:, : len(self.target_mean)] * self.target_std + self.target_mean
        if self.output_kind == "mean":
            return mean
        variance = (F.softplus(outputs[:, len(self.target_mean) :]) + LEAST_VARIANCE) * self.target_std**2
        return torch.cat([mean, variance], dim=1)

    def loss(self, outputs: Tensor, target: Tensor) -> Tensor:
        if self.output_kind == "logits":
            return F.cross_entropy(outputs, class_indices(target, outputs))
        squares = ((outputs[:, : len(self.target_mean)] - target.reshape(len(target), -1)) / self.target_std).square()
        if self.output_kind == "mean":
            return squares.mean()
        variance = outputs[:, len(self.target_mean) :] / self.target_std**2
        losses = (squares / variance + variance.log()) / 2
        # Weighted as in Seitzer et al. (2022), or rows that are fitted badly at first are explained away as noise.
        return (losses * variance.detach().sqrt() if self.training else losses).mean()

    def on_fit_start(self) -> None:
        if self.scaled:
            return
        with own_randomness(self.device):
            batches = list(whole(each_loader(internals.fit_loaders(self.trainer, "train"))[0]))
        for position, name in enumerate(["feature"] if self.output_kind == "logits" else ["feature", "target"]):
            values = torch.cat([batch[position].reshape(len(batch[position]), -1) for batch in batches]).double()
            self._check_width(f"num_{name}s", values, mean := self.get_buffer(f"{name}_mean"))
            mean.copy_(values.mean(0))
            self.get_buffer(f"{name}_std").copy_(values.std(0, correction=0).where(values.amax(0) > values.amin(0), 1))
        self.scaled.fill_(True)

    def _check_width(self, setting: str, values: Tensor, like: Tensor) -> None:
        if values.shape[1:] != like.shape:
            raise HumbleError(f"{setting} is {len(like)}, and the data's rows have shape {tuple(values.shape[1:])}.")
