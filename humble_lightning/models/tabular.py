"""A small network for tables."""

import itertools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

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
        check_count("num_features", num_features)
        check_count("num_targets", num_targets)
        if num_classes is not None:
            self.output_kind = "logits"
            outputs = check_count("num_classes", num_classes, 2)
        elif variance:
            self.output_kind = "mean_var"
            outputs = 2 * num_targets
        else:
            self.output_kind = "mean"
            outputs = num_targets

        widths = [num_features, *(check_count("hidden", width) for width in hidden)]
        rate = check_fraction("dropout", dropout, ends=True)
        layers: list[nn.Module] = []
        for before, after in itertools.pairwise(widths):
            layers += [nn.Linear(before, after), nn.ReLU(), nn.Dropout(rate)]
        self.layers = nn.Sequential(*layers, nn.Linear(widths[-1], outputs))

        self.register_buffer("scaled", torch.tensor(False))
        self.register_buffer("feature_mean", torch.zeros(num_features))
        self.register_buffer("feature_std", torch.ones(num_features))
        self.register_buffer("target_mean", torch.zeros(num_targets))
        self.register_buffer("target_std", torch.ones(num_targets))

    def forward(self, features: Tensor) -> Tensor:
        """Predicts from features of shape ``(rows, num_features)``.

        Returns:
            Logits of shape ``(rows, num_classes)``, or means of shape ``(rows, num_targets)``. With ``variance``, as
            many columns of variances follow the means.
        """
        _check_width("num_features", features, self.feature_mean)
        standardised = (features - self.feature_mean) / self.feature_std
        outputs = self.layers(standardised).to(features.dtype)
        if self.output_kind == "logits":
            return outputs
        targets = len(self.target_mean)
        mean = outputs[:, :targets] * self.target_std + self.target_mean
        if self.output_kind == "mean":
            return mean
        variance = (F.softplus(outputs[:, targets:]) + LEAST_VARIANCE) * self.target_std**2
        return torch.cat([mean, variance], dim=1)

    def loss(self, outputs: Tensor, target: Tensor) -> Tensor:
        """Returns the mean cross-entropy, squared error or Gaussian loss, the last two in standardised units.

        The Gaussian loss is ``((mean - target) ** 2 / variance + log(variance)) / 2``. Training weights it by the
        predicted deviation (Seitzer et al., 2022), or rows that are fitted badly at first are explained away as noise.
        """
        if self.output_kind == "logits":
            return F.cross_entropy(outputs, self.labels(target, outputs))
        targets = len(self.target_mean)
        residuals = outputs[:, :targets] - target.reshape(len(target), -1)
        squares = (residuals / self.target_std).square()
        if self.output_kind == "mean":
            return squares.mean()
        variance = outputs[:, targets:] / self.target_std**2
        losses = (squares / variance + variance.log()) / 2
        if self.training:
            losses = losses * variance.detach().sqrt()
        return losses.mean()

    def on_fit_start(self) -> None:
        """Learns each column's mean and deviation from the training rows, unless an earlier fit has."""
        if self.scaled:
            return
        with own_randomness(self.device):
            loader = each_loader(internals.fit_loaders(self.trainer, "train"))[0]
            batches = list(whole(loader))
        _fit_scaling("num_features", [batch[0] for batch in batches], self.feature_mean, self.feature_std)
        if self.output_kind != "logits":
            _fit_scaling("num_targets", [batch[1] for batch in batches], self.target_mean, self.target_std)
        self.scaled.fill_(True)


def _fit_scaling(setting: str, parts: list[Tensor], mean: Tensor, std: Tensor) -> None:
    """Fills ``mean`` and ``std``. A constant column gets a deviation of 1."""
    values = torch.cat([part.reshape(len(part), -1) for part in parts]).double()
    _check_width(setting, values, mean)
    varies = values.amax(0) > values.amin(0)
    mean.copy_(values.mean(0))
    std.copy_(values.std(0, correction=0).where(varies, 1))


def _check_width(setting: str, values: Tensor, like: Tensor) -> None:
    if values.shape[1:] != like.shape:
        raise HumbleError(f"{setting} is {len(like)}, and the data's rows have shape {tuple(values.shape[1:])}.")
