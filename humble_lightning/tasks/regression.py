"""Regression: a mixture of the draws' Gaussians, split by the law of total variance.

With ``m_k`` and ``v_k`` the mean and variance of draw ``k``, the prediction is ``m = mean_k m_k``. Its variance is the
aleatoric ``mean_k v_k`` plus the epistemic ``mean_k (m_k - m)^2`` (Kendall and Gal, 2017).
"""

import itertools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from humble_lightning.calibration.conformal import conformal_quantile, too_few_rows
from humble_lightning.core.aims import Aims, Conformal
from humble_lightning.core.labels import target_tensor
from humble_lightning.core.task import Measures, Mixture, Scored, Task
from humble_lightning.core.tensors import at_least_float32, nearly_equal
from humble_lightning.core.trees import Rows
from humble_lightning.errors import HumbleError

RANGES = 5
DIAGRAM_LEVELS = (0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95)


class RegressionPrediction(NamedTuple):
    """In the targets' units, of shape ``(rows, targets)``; ``score`` and ``deferred`` have one entry a row."""

    mean: Tensor
    variance: Tensor
    aleatoric: Tensor
    #: NaN with one draw.
    epistemic: Tensor
    lower: Tensor
    upper: Tensor
    score: Tensor
    deferred: Tensor
    #: ``(rows, draws, targets)``.
    draw_means: Tensor
    draw_variances: Tensor
    #: With ``novelty=`` only: how unlike the training rows it is, and whether that defers it.
    novelty: Tensor | None = None
    unfamiliar: Tensor | None = None


class Regression(Task):
    """Real-valued targets, from ``(rows, targets)`` means, or from all means and then all spreads.

    Besides the arguments of ``Task``, it takes what calibration fitted.

    Args:
        noise: Each target's variance, for a module that gives only a mean.
        widths: Half of each target's interval, in standard deviations.
    """

    kind = "regression"
    outputs = ("mean", "mean_var", "mean_logvar")
    scores = ("variance", "epistemic", "aleatoric")
    disagreement_scores = ("epistemic",)
    likelihood = "gaussian"
    ungated = ("rmse",)
    headline = ("rmse", "nll", "interval_coverage", "interval_width", "deferral", "answered_rmse")
    error_name = "Mean absolute error"
    wrong_means = "A row is wrong when a target lies outside its interval."
    watched = ("score", "mean")
    part_name = "range"
    noise: Tensor
    widths: Tensor

    def __init__(
        self,
        output: str = "mean",
        conformal: Conformal | dict[str, Any] | None = None,
        names: list[str] | None = None,
        noise: Tensor | None = None,
        widths: Tensor | None = None,
        ignore_index: int | None = None,
    ) -> None:
        super().__init__(output, conformal or Conformal(), names, ignore_index)
        self.register_buffer("noise", torch.zeros(()) if noise is None else noise)
        self.register_buffer("widths", torch.tensor(math.inf) if widths is None else widths)

    @classmethod
    def aiming_at(cls, aims: Aims, output: str, names: list[str] | None, ignore_index: int | None) -> Self:
        if aims.temperature:
            raise HumbleError(
                "Temperature scaling is for classification. Regression intervals are calibrated conformally."
            )
        if aims.max_missed is not None or aims.costs or (aims.conformal and aims.conformal.per_class):
            raise HumbleError(
                "max_missed, costs and per_class need classes. In regression, conformal= sets the intervals' coverage."
            )
        return cls(output, aims.conformal, names, ignore_index=ignore_index)

    @property
    def paired(self) -> bool:
        return self.output != "mean"

    def explains(self, outputs: Tensor, target: Any, scored: Scored) -> bool:
        if scored.expects not in (None, "mean", "ranks"):
            return False
        means, variances = (part[0] for part in self.gaussians(outputs[None]))
        target = self.targets(target, {"mean": means})
        if scored.expects != "mean" and ((target == 0) | (target == 1)).all():  # labels, to all appearances
            return False
        if scored.values.numel() != means.numel() or not nearly_equal(scored.values.reshape(means.shape), means):
            return False
        if (theirs := scored.variance) is None:
            return True
        theirs = theirs.reshape(len(means), -1) if theirs.shape[:1] == means.shape[:1] else theirs
        return self.paired and nearly_equal(theirs.expand_as(variances), variances)

    def name_count(self, outputs: Tensor) -> int:
        return self.gaussians(outputs[None])[0].shape[2]

    def targets(self, target: Any, mixture: Mixture) -> Tensor:
        mean = mixture["mean"]
        target = target_tensor(target, mean)
        if target.shape[1:].numel() != mean.shape[1]:
            raise HumbleError(
                f'With output="{self.output}" the module predicts {mean.shape[1]} targets, but the batch has '
                f"{target.shape[1:].numel()}."
            )
        if not target.isfinite().all():
            raise HumbleError("A target is NaN or infinite. Rows without a known value cannot be evaluated.")
        return target.reshape(mean.shape).to(mean.dtype)

    def gaussians(self, outputs: Tensor) -> tuple[Tensor, Tensor]:
        """The means and the module's own variances, each ``(draws, rows, targets)``."""
        values = at_least_float32(outputs.flatten(2) if outputs.ndim > 2 else outputs.reshape(len(outputs), -1, 1))
        if not self.paired:
            return values, torch.zeros_like(values)
        if values.shape[2] % 2 or outputs.ndim > 3:
            raise HumbleError(
                f'output="{self.output}" needs a pair of tensors, or one with all the means and then all the spreads; '
                f"the module's output has shape {tuple(outputs.shape[1:])}."
            )
        means, spreads = values.chunk(2, dim=2)
        if self.output == "mean_logvar":
            return means, spreads.exp()
        if not torch.compiler.is_exporting() and (spreads < 0).any():
            raise HumbleError('output="mean_var" is declared, but a variance is negative. Is it "mean_logvar"?')
        return means, spreads

    def mix(self, outputs: Tensor, own: dict[str, Tensor], score: str | None) -> Mixture:
        means, variances = self.gaussians(outputs)
        mean = means.mean(0)
        return {name: values.mean(0) for name, values in own.items()} | {
            "mean": mean,
            "spread": (means - mean).square().mean(0),
            "draw_means": means.transpose(0, 1),
            "draw_variances": variances.transpose(0, 1),
        }

    def score(self, name: str, mixture: Mixture) -> Tensor:
        parts = {"aleatoric": self._aleatoric(mixture), "epistemic": mixture["spread"]}
        parts["variance"] = parts["aleatoric"] + parts["epistemic"]
        return parts[name].sum(1) if name in parts else mixture[name]

    def predict(self, mixture: Mixture, score: Tensor, deferred: Tensor) -> RegressionPrediction:
        mean = mixture["mean"]
        spread = mixture["spread"]
        aleatoric = self._aleatoric(mixture)
        reach = self.widths * self._deviation(mixture)
        several_draws = mixture["draw_means"].shape[1] > 1
        return RegressionPrediction(
            mean=mean,
            variance=aleatoric + spread,
            aleatoric=aleatoric,
            epistemic=spread if several_draws else torch.full_like(spread, math.nan),
            lower=mean - reach,
            upper=mean + reach,
            score=score,
            deferred=deferred | ~(mean + aleatoric + spread).sum(1).isfinite(),
            draw_means=mixture["draw_means"],
            draw_variances=mixture["draw_variances"] + self.noise,
        )

    def wrong(self, mixture: Mixture, target: Tensor) -> Tensor:
        """Whether any target lies outside its interval."""
        return ~((target - mixture["mean"]).abs() <= self.widths * self._deviation(mixture)).all(1)

    def columns(self, prediction: RegressionPrediction) -> dict[str, Any]:
        count = prediction.mean.shape[1]
        prefixes = [""] if count == 1 else [f"{name} " for name in self.names or range(count)]
        columns = {
            prefix + name: getattr(prediction, name)[:, index]
            for index, prefix in enumerate(prefixes)
            for name in ("mean", "lower", "upper", "aleatoric", "epistemic")
        }
        return columns | {"score": prediction.score, "deferred": prediction.deferred}

    @property
    def tunes(self) -> bool:
        return not self.paired

    def outcomes(self, rows: Rows) -> Rows:
        """Data may be sorted by its target, so rows are of one kind if their targets are near."""
        target = rows["target"]
        error = (rows["mean"] - target).abs().mean(1)
        kinds = torch.bucketize(target[:, 0].contiguous(), _edges(target[:, 0], max(2, min(50, len(target) // 20))))
        return {"wrong": self.wrong(rows, target), "error": error, "loss": error, "kind": kinds}

    def tune(self, mixture: Mixture, target: Tensor) -> list[str]:
        """Finds, for each target, the noise under which the mixture is likeliest."""
        from scipy.optimize import minimize_scalar

        valid = mixture["mean"].isfinite().all(1)
        squares = (mixture["draw_means"] - target[:, None])[valid].double().square()
        if not len(squares):
            raise HumbleError("No calibration row has a finite prediction, so the noise cannot be fitted.")

        def nll(log_variance: float, squared: Tensor) -> float:
            return log_variance / 2 - float((-squared / (2 * math.exp(log_variance))).logsumexp(1).mean())

        noise = []
        for squared in squares.unbind(2):
            top = math.log(float(squared.mean()) + 1e-30)
            noise.append(math.exp(minimize_scalar(nll, bounds=(top - 12, top + 1), args=(squared,)).x))
        self.noise = target.new_tensor(noise)
        return []

    def conformalise(self, mixture: Mixture, target: Tensor, confidence: float | None) -> list[str]:
        assert self.conformal is not None
        residuals = (target - mixture["mean"]).abs() / self._deviation(mixture)
        coverage = self.conformal.coverage
        groups = mixture.get("group")
        self.widths = target.new_tensor([conformal_quantile(column, coverage, groups) for column in residuals.T])
        if self.widths.isinf().any():
            lack = too_few_rows(coverage, None, groups is not None)
            return [f"{lack}, and there are fewer, so every interval is unbounded."]
        return []

    def attack_loss(self, mixture: Mixture, target: Tensor) -> Tensor:
        return (mixture["mean"] - target).square().sum(1)

    def attack_goals(self, mixture: Mixture, target: Tensor) -> Iterator[Tensor]:
        for column in range(target.shape[1]):
            for sign in (1, -1):
                direction = torch.zeros_like(target)
                direction[:, column] = sign
                yield torch.stack([target, direction], dim=1)

    def goal_loss(self, mixture: Mixture, goal: Tensor) -> Tensor:
        target, direction = goal.unbind(1)
        return (direction * (mixture["mean"] - target) / self._deviation(mixture)).sum(1)

    def measures(self, prediction: RegressionPrediction, target: Tensor) -> Measures:
        from humble_lightning import metrics  # torchmetrics is slow to import, and a deployed Predictor needs none

        answered = ~prediction.deferred
        return {
            "rmse": (metrics.RMSE, prediction.mean, target),
            "nll": (metrics.GaussianNLL, prediction.draw_means, prediction.draw_variances, target),
            "interval_coverage": (metrics.IntervalCoverage, prediction.lower, prediction.upper, target),
            "interval_width": (metrics.IntervalWidth, prediction.lower, prediction.upper),
            "answered_rmse": (metrics.RMSE, prediction.mean[answered], target[answered]),
        }

    def likeness(self, prediction: RegressionPrediction, reference: RegressionPrediction) -> Measures:
        from humble_lightning.metrics.deferral import MeanShare
        from humble_lightning.metrics.reference import mixture_distances

        mixtures = [(each.draw_means, each.draw_variances) for each in (prediction, reference)]
        return {"total_variation": (MeanShare, mixture_distances(*mixtures))}

    def row_values(self, prediction: RegressionPrediction, target: Tensor) -> Rows:
        from humble_lightning.metrics.regression import gaussian_losses, squared_errors

        means = prediction.draw_means
        variances = prediction.draw_variances
        return self.uncertainty(prediction) | {
            "error": (prediction.mean - target).abs().mean(1),
            "mse": squared_errors(prediction.mean, target).float(),
            "nll": gaussian_losses(means, variances, target).float(),
            "quantile": torch.special.ndtr((target[:, None] - means) / variances.sqrt()).mean(1),
            "target": target,
            "covered": ((prediction.lower <= target) & (target <= prediction.upper)).all(1),
            "mean": prediction.mean,
        }

    def reliability(self, rows: Rows, metrics: dict[str, Any]) -> dict[str, Any]:
        valid = ~rows["quantile"].isnan().any(1)
        central_mass = (2 * rows["quantile"][valid] - 1).abs()
        return {
            "stated": list(DIAGRAM_LEVELS),
            "hits": [float((central_mass <= level).double().mean(1).sum()) for level in DIAGRAM_LEVELS],
            "rows": [len(central_mass)] * len(DIAGRAM_LEVELS),
            "axes": ["Central mass of the predicted distribution", "Share of targets inside"],
        }

    def parts(self, rows: Rows) -> tuple[Tensor, list[str]]:
        """Fifths of the rows, by the first target's predicted value."""
        predicted = rows["mean"][:, 0].nan_to_num()
        edges = _edges(predicted, RANGES)
        ends = [float(predicted.min()), *edges.tolist(), float(predicted.max())]
        return torch.bucketize(predicted, edges), [f"{low:.4g} to {high:.4g}" for low, high in itertools.pairwise(ends)]

    def beats_chance(self, rows: Rows, metrics: dict[str, Any]) -> bool:
        target = rows["target"].double()
        constant_errors = (target - target.mean(0)).square().mean(1)
        gain = (constant_errors - rows["mse"]).nan_to_num(0)
        return len(gain) > 1 and bool(gain.mean() > 2 * gain.std() / len(gain) ** 0.5)

    def caption(self, rows: Rows, row: int) -> str:
        return f"says {rows['mean'][row, 0]:.3g}\nis {rows['target'][row, 0]:.3g}"

    def _aleatoric(self, mixture: Mixture) -> Tensor:
        return mixture["draw_variances"].mean(1) + self.noise

    def _deviation(self, mixture: Mixture) -> Tensor:
        return (self._aleatoric(mixture) + mixture["spread"]).clamp(min=1e-30).sqrt()


def _edges(values: Tensor, parts: int) -> Tensor:
    """The distinct inner edges that cut ``values`` into about equal parts."""
    return values.sort().values[torch.arange(1, parts) * len(values) // parts].unique()
