"""Which metrics a task reports, fed batch by batch, and the few numbers that are kept for each row."""

from collections.abc import Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor

from humble_lightning import metrics as m
from humble_lightning.core.inputs import join_rows
from humble_lightning.core.task import Prediction, Task
from humble_lightning.metrics.classification import brier_losses, log_losses
from humble_lightning.metrics.regression import gaussian_losses, squared_errors

Rows = dict[str, Tensor]


class Scorecard:
    """Lives on the CPU and in one process; ``merge`` joins those of several.

    Every task's rows have ``wrong``, ``deferred``, ``score``, ``error``, ``nll``, ``aleatoric`` and ``epistemic``.
    """

    by_task: ClassVar[dict[str, type["Scorecard"]]] = {}
    #: The metrics that need no gate, those that tables show, and the meaning of a row's ``error``.
    ungated: ClassVar[tuple[str, ...]]
    headline: ClassVar[tuple[str, ...]]
    error_name: ClassVar[str]

    def __init_subclass__(cls, task: str) -> None:
        Scorecard.by_task[task] = cls

    def __init__(self, only: Sequence[str] | None = None) -> None:
        self.only = only
        self.metrics: dict[str, m.Estimator] = {}
        self.parts: list[Rows] = []

    @staticmethod
    def of(task: Task, gated: bool = True) -> "Scorecard":
        card = Scorecard.by_task[task.kind]
        return card(None if gated else card.ungated)

    def update(self, prediction: Prediction, target: Tensor, wrong: Tensor, **columns: Tensor) -> None:
        rows = self._measure(prediction, target)
        if self.only is None:
            self.update_gate(wrong, prediction.deferred)
            self.feed("aurc", m.AURC, prediction.score, wrong)
            self.parts.append(
                rows | columns | {"wrong": wrong, "deferred": prediction.deferred, "score": prediction.score}
            )

    def update_gate(self, wrong: Tensor, deferred: Tensor) -> None:
        self.feed("deferral", m.DeferralRate, deferred)
        self.feed("risk", m.Risk, wrong, deferred)
        self.feed("wrong_answered", m.WrongAnswered, wrong, deferred)

    def feed(self, name: str, metric: type[m.Estimator], *values: Tensor, **settings: Any) -> None:
        if self.only is None or name in self.only:
            if name not in self.metrics:
                self.metrics[name] = metric(sync_on_compute=False, **settings)
            self.metrics[name].update(*values)

    def merge(self, other: "Scorecard") -> None:
        for name, metric in other.metrics.items():
            if self.metrics.setdefault(name, metric) is not metric:
                self.metrics[name].merge_state(metric)
        self.parts += other.parts

    def estimates(self) -> dict[str, m.Estimate]:
        return {name: metric.estimate() for name, metric in self.metrics.items()}

    def rows(self) -> Rows:
        rows = join_rows(self.parts)
        order = rows["position"].argsort(stable=True)
        return {name: values[order] for name, values in rows.items()}

    def _measure(self, prediction: Prediction, target: Tensor) -> Rows:
        raise NotImplementedError

    def reliability(self, rows: Rows) -> dict[str, Any]:
        """What was stated against what was observed, with the rows behind each point."""
        raise NotImplementedError

    def beats_chance(self, rows: Rows) -> bool:
        """Whether the model is shown to do better than the best constant answer."""
        raise NotImplementedError

    def caption(self, rows: Rows, row: int, names: list[str] | None) -> str:
        raise NotImplementedError


class ClassificationScorecard(Scorecard, task="classification"):
    ungated = ("accuracy", "nll", "brier", "ece")
    headline = ("accuracy", "ece", "deferral", "risk", "wrong_answered")
    error_name = "Error rate"

    def _measure(self, prediction: Prediction, target: Tensor) -> Rows:
        probs = prediction.probs
        self.feed("accuracy", m.Accuracy, probs, target)
        self.feed("nll", m.NegativeLogLikelihood, prediction.log_probs, target, log=True)
        self.feed("brier", m.BrierScore, probs, target)
        self.feed("ece", m.ExpectedCalibrationError, probs, target)
        self.feed("ece_equal_mass", m.ExpectedCalibrationError, probs, target, binning="mass")
        self.feed("ece_classwise", m.ClasswiseCalibrationError, probs, target, num_classes=probs.shape[1])
        if (unscaled := prediction.unscaled_log_probs) is not None:
            self.feed("ece_unscaled", m.ExpectedCalibrationError, unscaled.exp(), target)
            self.feed("nll_unscaled", m.NegativeLogLikelihood, unscaled, target, log=True)
        if prediction.label_set is not None:
            self.feed("set_coverage", m.SetCoverage, prediction.label_set, target)
            self.feed("set_size", m.SetSize, prediction.label_set)
        return {
            "error": (prediction.label != target).float(),
            "nll": log_losses(prediction.log_probs, target),
            "brier": brier_losses(probs, target),
            "target": target,
            **{name: getattr(prediction, name) for name in ("label", "confidence", "aleatoric", "epistemic")},
        }

    def reliability(self, rows: Rows) -> dict[str, Any]:
        count, confidence, hits, _ = self.metrics["ece"].binned()[:, 0]  # type: ignore[operator]
        count, confidence, hits = (values[count > 0] for values in (count, confidence, hits))
        curve = {"stated": (confidence / count).tolist(), "hits": hits.tolist(), "rows": count.tolist()}
        return curve | {"axes": ["Confidence", "Accuracy"]}

    def beats_chance(self, rows: Rows) -> bool:
        return self.metrics["accuracy"].estimate().low > float(rows["target"].bincount().max()) / len(rows["target"])

    def caption(self, rows: Rows, row: int, names: list[str] | None) -> str:
        label, target = (int(rows[column][row]) for column in ("label", "target"))
        said = "nothing" if label < 0 else f"{names[label] if names else label} ({rows['confidence'][row]:.0%})"
        return f"says {said}\nis {names[target] if names else target}"


class RegressionScorecard(Scorecard, task="regression"):
    ungated = ("rmse",)
    headline = ("rmse", "nll", "interval_coverage", "interval_width", "deferral", "answered_rmse")
    error_name = "Mean absolute error"

    def _measure(self, prediction: Prediction, target: Tensor) -> Rows:
        mean, means, variances = prediction.mean, prediction.draw_means, prediction.draw_variances
        self.feed("rmse", m.RMSE, mean, target)
        self.feed("nll", m.GaussianNLL, means, variances, target)
        self.feed("interval_coverage", m.IntervalCoverage, prediction.lower, prediction.upper, target)
        self.feed("interval_width", m.IntervalWidth, prediction.lower, prediction.upper)
        self.feed("answered_rmse", m.RMSE, mean[~prediction.deferred], target[~prediction.deferred])
        return {
            "error": (mean - target).abs().mean(1),
            "mse": squared_errors(mean, target).float(),
            "nll": gaussian_losses(means, variances, target).float(),
            "quantile": torch.special.ndtr((target[:, None] - means) / variances.sqrt()).mean(1),
            "target": target,
            "mean": mean,
            "aleatoric": prediction.aleatoric.sum(1),
            "epistemic": prediction.epistemic.sum(1),
        }

    def reliability(self, rows: Rows) -> dict[str, Any]:
        levels = [level / 10 for level in range(1, 10)] + [0.95]
        hits = [float(((2 * rows["quantile"] - 1).abs() <= level).double().mean(1).sum()) for level in levels]
        curve = {"stated": levels, "hits": hits, "rows": [len(rows["quantile"])] * len(levels)}
        return curve | {"axes": ["Central mass of the predicted distribution", "Share of targets inside"]}

    def beats_chance(self, rows: Rows) -> bool:
        target = rows["target"]
        gain = (squared_errors(target.mean(0).expand_as(target), target) - rows["mse"]).nan_to_num(0)
        return len(gain) > 1 and bool(gain.mean() > 2 * gain.std() / len(gain) ** 0.5)

    def caption(self, rows: Rows, row: int, names: list[str] | None) -> str:
        return f"says {rows['mean'][row, 0]:.3g}\nis {rows['target'][row, 0]:.3g}"
