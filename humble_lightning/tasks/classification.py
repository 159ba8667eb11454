"""Classification: the mean of the draws' probabilities, and the entropy split of its uncertainty.

With ``p_k`` the probabilities of draw ``k``, the prediction is ``p = mean_k p_k``. Its entropy ``H(p)`` splits into
the aleatoric ``mean_k H(p_k)`` and the epistemic rest, the mutual information (Depeweg et al., 2018).
"""

import functools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from humble_lightning.calibration.conformal import conformal_quantile, nonconformity, too_few_rows
from humble_lightning.calibration.temperature import fit_temperature
from humble_lightning.core.aims import Aims, Conformal
from humble_lightning.core.labels import check_probabilities, class_indices
from humble_lightning.core.task import Measures, Mixture, Scored, Task
from humble_lightning.core.tensors import at_least_float32, nearly_equal
from humble_lightning.core.trees import Rows
from humble_lightning.errors import HumbleError

# Stands for a logit of minus infinity, whose product with a probability of 0 would be NaN.
LOWEST_LOGIT = -1e30
ATTACK_GOALS = 3
DIAGRAM_BINS = 15


class ClassPrediction(NamedTuple):
    """One row for each input. A row whose outputs are not finite has the label -1 and is deferred."""

    #: ``(rows, classes)``.
    probs: Tensor
    label: Tensor
    confidence: Tensor
    score: Tensor
    deferred: Tensor
    #: The draws' mean entropy, in nats.
    aleatoric: Tensor
    #: The mutual information, in nats. NaN with one draw.
    epistemic: Tensor
    log_probs: Tensor
    #: ``(rows, classes)`` booleans, with conformal sets only.
    label_set: Tensor | None
    #: With temperature scaling only.
    unscaled_log_probs: Tensor | None


class Classification(Task):
    """One class for each row, from outputs of shape ``(rows, classes)``. A single output means two classes.

    Besides the arguments of ``Task``, it takes what calibration fitted.

    Args:
        temperature: ``None`` where scaling is off.
        set_thresholds: The largest nonconformity of a class in the set: one for all classes, or one for each.
    """

    kind = "classification"
    outputs = ("logits", "probs")
    scores = ("confidence", "entropy", "variance", "mutual_information")
    disagreement_scores = ("variance", "mutual_information")
    likelihood = "categorical"
    ungated = ("accuracy", "nll", "brier", "ece")
    headline = ("accuracy", "ece", "deferral", "risk", "wrong_answered")
    error_name = "Error rate"
    set_thresholds: Tensor | None

    def __init__(
        self,
        output: str = "logits",
        conformal: Conformal | dict[str, Any] | None = None,
        names: list[str] | None = None,
        temperature: float | None = None,
        set_thresholds: Tensor | None = None,
        ignore_index: int | None = None,
    ) -> None:
        super().__init__(output, conformal, names, ignore_index)
        self.temperature = temperature
        self.register_buffer("set_thresholds", set_thresholds)

    @classmethod
    def aiming_at(cls, aims: Aims, output: str, names: list[str] | None, ignore_index: int | None) -> Self:
        temperature = 1.0 if aims.temperature else None
        return cls(output, aims.conformal, names, temperature, ignore_index=ignore_index)

    def takes(self, outputs: Tensor, target: Any) -> bool:
        try:
            class_indices(self.filled(target), draw_log_probs(outputs[None])[0])
        except HumbleError:
            return False
        return True

    def explains(self, outputs: Tensor, target: Any, scored: Scored) -> bool:
        class_indices(self.filled(target), draw_log_probs(outputs[None])[0])
        own = draw_log_probs(outputs[None], self.output)[0]
        if scored.values.numel() not in (len(own), own.numel()):
            return False
        values = scored.values.reshape(len(own), -1)
        as_logits = draw_log_probs(values[None])[0]
        as_probs = torch.cat([1 - values, values], dim=1) if values.shape[1] == 1 else values
        # Compared as logarithms, in which a small factor still shows on the faint logits of an untrained network.
        same_logits = nearly_equal(_centred(as_logits).to(values.dtype), _centred(own))
        same_probs = nearly_equal(as_probs, own.exp())
        columns = outputs.reshape(len(own), -1)
        unchanged = nearly_equal(values, columns) or nearly_equal(values, columns[:, -1:])
        match scored.expects:
            case "logits" | "log_probs":
                return same_logits or (unchanged and self.output == "probs")
            case "probs":
                return same_probs
            case "mean":
                return same_probs or (same_logits and values.shape[1] > 1)
            case "ranks" if values.shape[1] > 1:
                return same_logits or same_probs or torch.equal(values.argmax(1), own.argmax(1))
        return same_logits or same_probs or unchanged

    def check_outputs(self, outputs: Tensor, squashed: bool) -> None:
        draw_log_probs(outputs[None], self.output)
        if self.output != "logits":
            return
        many_rows = outputs.ndim == 2 and len(outputs) > 3
        sum_to_one = many_rows and ((outputs.float().sum(1) - 1).abs() < 1e-4).all()
        if squashed or (sum_to_one and (outputs >= 0).all()):
            raise HumbleError('The module returns probabilities, but output="logits" is declared. Set output="probs".')

    def name_count(self, outputs: Tensor) -> int:
        return max(2, outputs.shape[1:].numel())

    def targets(self, target: Any, mixture: Mixture) -> Tensor:
        return class_indices(target, mixture["log_probs"])

    def mix(self, outputs: Tensor, own: dict[str, Tensor], score: str | None) -> Mixture:
        logs = draw_log_probs(outputs, self.output)
        probs = logs.exp()
        draws = len(logs)
        # Taken around the largest draw, so that nothing underflows and equal draws give their own value exactly.
        largest = logs.detach().amax(0)
        mean = logs[0] if draws == 1 else largest + (logs - largest).exp().mean(0).log()
        mixture = {name: values.mean(0) for name, values in own.items()} | {"log_probs": mean}
        if "aleatoric" in own:
            mixture["epistemic"] = (entropy(mean) - mixture["aleatoric"]).clamp(min=0)
        else:
            mixture["aleatoric"] = -(probs * logs).sum(2).mean(0)
            divergence = (probs * (logs - mean)).sum(2).mean(0).clamp(min=0)
            mixture["epistemic"] = divergence if draws > 1 else torch.full_like(divergence, math.nan)
        if score == "variance":
            mixture["variance"] = ((probs - mean.exp()).square().sum(0) / (draws - 1)).amax(1)
        return mixture

    def log_probs(self, mixture: Mixture) -> Tensor:
        """``(rows, classes)``, after the temperature."""
        if self.temperature is None:
            return mixture["log_probs"]
        return (mixture["log_probs"] / self.temperature).log_softmax(1)

    def score(self, name: str, mixture: Mixture) -> Tensor:
        if name == "confidence":
            # The other classes' sum: one minus the top probability would round to a tie at 0.
            log_probs = self.log_probs(mixture)
            return (log_probs.exp() * ~is_class(log_probs, log_probs.argmax(1))).sum(1)
        if name == "entropy":
            return entropy(self.log_probs(mixture))
        return mixture["epistemic" if name == "mutual_information" else name]

    def predict(self, mixture: Mixture, score: Tensor, deferred: Tensor) -> ClassPrediction:
        log_probs = self.log_probs(mixture)
        probs = log_probs.exp()
        invalid = log_probs.sum(1).isnan()
        label_set = None
        if self.conformal and self.set_thresholds is not None:
            label_set = (nonconformity(log_probs, self.conformal.method) <= self.set_thresholds) | invalid[:, None]
            if self.conformal.method == "aps":  # the surest inputs would otherwise get empty sets
                label_set = label_set | is_class(log_probs, log_probs.argmax(1))
        return ClassPrediction(
            probs=probs,
            label=log_probs.argmax(1).masked_fill(invalid, -1),
            confidence=probs.amax(1).masked_fill(invalid, math.nan),
            score=score,
            deferred=deferred | invalid,
            aleatoric=mixture["aleatoric"],
            epistemic=mixture["epistemic"],
            log_probs=log_probs,
            label_set=label_set,
            unscaled_log_probs=None if self.temperature is None else mixture["log_probs"],
        )

    def wrong(self, mixture: Mixture, target: Tensor) -> Tensor:
        return (mixture["log_probs"].argmax(1) != target) | mixture["log_probs"].isnan().any(1)

    def columns(self, prediction: ClassPrediction) -> dict[str, Any]:
        names = [*(self.names or map(str, range(prediction.probs.shape[1]))), ""]  # the last is for the label -1
        columns: dict[str, Any] = {"label": [names[label] for label in prediction.label.tolist()]}
        for name in ("confidence", "score", "aleatoric", "epistemic", "deferred"):
            columns[name] = getattr(prediction, name)
        if prediction.label_set is not None:
            sets = prediction.label_set.cpu().numpy()
            columns["label_set"] = [" | ".join(names[label] for label in row.nonzero()[0]) for row in sets]
        return columns

    @property
    def tunes(self) -> bool:
        return self.temperature is not None

    def tune(self, mixture: Mixture, target: Tensor) -> list[str]:
        valid = ~mixture["log_probs"].isnan().any(1)
        self.temperature, reason = fit_temperature(mixture["log_probs"][valid], target[valid])
        return [f"The temperature stays at 1: {reason}."] if reason else []

    def conformalise(self, mixture: Mixture, target: Tensor) -> list[str]:
        assert self.conformal is not None
        log_probs = self.log_probs(mixture)
        coverage = self.conformal.coverage
        scores = nonconformity(log_probs, self.conformal.method).gather(1, target[:, None])[:, 0]
        groups = [scores]
        if self.conformal.per_class:
            groups = [scores[target == label] for label in range(log_probs.shape[1])]
        self.set_thresholds = log_probs.new_tensor([conformal_quantile(group, coverage) for group in groups])
        if not (short := int(self.set_thresholds.isinf().sum())):
            return []
        if self.conformal.per_class:
            return [f"{too_few_rows(coverage)} of each class, so {short} classes are in every set."]
        return [f"{too_few_rows(coverage)}, and there are {len(target)}, so every set holds every class."]

    def attack_loss(self, mixture: Mixture, target: Tensor) -> Tensor:
        """The log-odds against the true class. Its gradient points where cross-entropy's does, and never vanishes."""
        return -self.goal_loss(mixture, target)

    def attack_goals(self, mixture: Mixture, target: Tensor) -> Iterator[Tensor]:
        log_probs = mixture["log_probs"]
        others = log_probs.masked_fill(is_class(log_probs, target), -math.inf)
        yield from others.topk(min(ATTACK_GOALS, log_probs.shape[1] - 1), dim=1).indices.T

    def goal_loss(self, mixture: Mixture, goal: Tensor) -> Tensor:
        log_probs = self.log_probs(mixture)
        others = log_probs.masked_fill(is_class(log_probs, goal), -math.inf).logsumexp(1)
        return log_probs.gather(1, goal[:, None])[:, 0] - others

    def measures(self, prediction: ClassPrediction, target: Tensor) -> Measures:
        from humble_lightning import metrics  # torchmetrics is slow to import, and a deployed Predictor needs none

        probs = prediction.probs
        log_loss = functools.partial(metrics.NegativeLogLikelihood, log=True)
        classwise = functools.partial(metrics.ClasswiseCalibrationError, num_classes=probs.shape[1])
        found: Measures = {
            "accuracy": (metrics.Accuracy, probs, target),
            "nll": (log_loss, prediction.log_probs, target),
            "brier": (metrics.BrierScore, probs, target),
            "ece": (metrics.ExpectedCalibrationError, probs, target),
            "ece_equal_mass": (functools.partial(metrics.ExpectedCalibrationError, binning="mass"), probs, target),
            "ece_classwise": (classwise, probs, target),
        }
        if (unscaled := prediction.unscaled_log_probs) is not None:
            found["ece_unscaled"] = (metrics.ExpectedCalibrationError, unscaled.exp(), target)
            found["nll_unscaled"] = (log_loss, unscaled, target)
        if prediction.label_set is not None:
            found["set_coverage"] = (metrics.SetCoverage, prediction.label_set, target)
            found["set_size"] = (metrics.SetSize, prediction.label_set)
        return found

    def row_values(self, prediction: ClassPrediction, target: Tensor) -> Rows:
        from humble_lightning.metrics.classification import brier_losses, log_losses

        return {
            "error": (prediction.label != target).float(),
            "nll": log_losses(prediction.log_probs, target),
            "brier": brier_losses(prediction.probs, target),
            "target": target,
            **{name: getattr(prediction, name) for name in ("label", "confidence", "aleatoric", "epistemic")},
        }

    def reliability(self, rows: Rows, metrics: dict[str, Any]) -> dict[str, Any]:
        from humble_lightning.metrics.calibration import bin_sums, equal_width_edges

        valid = ~rows["confidence"].isnan()
        right = rows["error"][valid, None] == 0
        sums = bin_sums(rows["confidence"][valid, None], right, equal_width_edges(DIAGRAM_BINS))[:, 0]
        count, confidence, hits, _ = sums[:, sums[0] > 0]
        return {
            "stated": (confidence / count).tolist(),
            "hits": hits.tolist(),
            "rows": count.tolist(),
            "axes": ["Confidence", "Accuracy"],
        }

    def beats_chance(self, rows: Rows, metrics: dict[str, Any]) -> bool:
        from humble_lightning.metrics.intervals import rate_estimate

        total = len(rows["target"])
        accuracy = rate_estimate(int((rows["error"] == 0).sum()), total)
        return accuracy.low > float(rows["target"].bincount().max()) / total

    def caption(self, rows: Rows, row: int) -> str:
        label = int(rows["label"][row])
        said = "nothing" if label < 0 else f"{self._name(label)} ({rows['confidence'][row]:.0%})"
        return f"says {said}\nis {self._name(int(rows['target'][row]))}"

    def _name(self, label: int) -> str:
        return self.names[label] if self.names else str(label)


def draw_log_probs(outputs: Tensor, kind: str = "logits") -> Tensor:
    """Each draw's log-probabilities, ``(draws, rows, classes)``. A single output is the second class's."""
    if outputs.ndim not in (2, 3):
        raise HumbleError(
            f"The module's output has shape {tuple(outputs.shape[1:])}, and (rows, classes) is needed: one label "
            "for each input. Choose the right part with `adapter=Adapter(output=...)`."
        )
    values = outputs if outputs.ndim == 3 else outputs.unsqueeze(2)
    return log_probs_of(values, kind, axis=2)


def log_probs_of(values: Tensor, kind: str, axis: int = 1) -> Tensor:
    """From ``logits`` or ``probs`` with the classes along ``axis``. A single value there is the second class's."""
    values = at_least_float32(values)
    if values.shape[axis] == 1:
        first_class = 1 - values if kind == "probs" else torch.zeros_like(values)
        values = torch.cat([first_class, values], dim=axis)
    if kind == "probs":
        if not torch.compiler.is_exporting():
            check_probabilities(values.movedim(axis, -1), 'output="probs" is declared, but')
        values = values.clamp(min=torch.finfo(torch.float32).tiny).log()
    return values.clamp(min=LOWEST_LOGIT).log_softmax(axis)


def _centred(log_probs: Tensor) -> Tensor:
    """Relative to the top class, and cut off where single-precision probabilities end."""
    return (log_probs - log_probs.amax(1, keepdim=True)).clamp(min=-15)


def entropy(log_probs: Tensor) -> Tensor:
    """In nats, over the second axis."""
    return -(log_probs.exp() * log_probs).sum(1)


def is_class(like: Tensor, label: Tensor) -> Tensor:
    """Booleans shaped ``like`` a tensor of ``(rows, classes, ...)``, true at each ``label``."""
    classes = torch.arange(like.shape[1], device=like.device)
    return classes.reshape(-1, *[1] * (like.ndim - 2)) == label[:, None]
