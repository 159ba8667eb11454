"""Classification: the mean of the draws' probabilities, and the entropy split of its uncertainty."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from humble_lightning.calibration.conformal import Conformal, conformal_quantile, nonconformity, too_few_rows
from humble_lightning.calibration.temperature import fit_temperature
from humble_lightning.core.labels import check_probabilities, class_indices
from humble_lightning.core.task import Mixture, Task, at_least_float32
from humble_lightning.errors import HumbleError

# Stands for a logit of minus infinity, whose product with a probability of 0 would be NaN.
LOWEST_LOGIT = -1e30
ATTACK_GOALS = 3


class ClassPrediction(NamedTuple):
    """One row for each input. A row whose outputs are not finite has the label -1 and is deferred."""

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
    """``temperature`` is ``None`` where scaling is off."""

    kind = "classification"
    scores = ("confidence", "entropy", "variance", "mutual_information")
    disagreement_scores = ("variance", "mutual_information")
    set_thresholds: Tensor | None

    def __init__(
        self,
        output: str = "logits",
        conformal: Conformal | dict[str, Any] | None = None,
        names: list[str] | None = None,
        temperature: float | None = None,
        set_thresholds: Tensor | None = None,
    ) -> None:
        super().__init__(output, conformal, names)
        self.temperature = temperature
        self.register_buffer("set_thresholds", set_thresholds)

    @property
    def tunes(self) -> bool:
        return self.temperature is not None

    def draw_log_probs(self, outputs: Tensor) -> Tensor:
        """``(draws, rows, classes)``. A single output is the second class's logit or probability."""
        if outputs.ndim > 3:
            raise HumbleError(
                f"The module's output has shape {tuple(outputs.shape[1:])}, and (rows, classes) is needed: one label "
                "for each input. Choose the right part with `adapter=Adapter(output=...)`."
            )
        values = at_least_float32(outputs if outputs.ndim == 3 else outputs.unsqueeze(2))
        if values.shape[2] == 1:
            values = torch.cat([1 - values if self.output == "probs" else torch.zeros_like(values), values], dim=2)
        if self.output == "probs":
            if not torch.compiler.is_exporting():
                check_probabilities(values, 'output="probs" is declared, but')
            values = values.clamp(min=torch.finfo(torch.float32).tiny).log()
        return values.clamp(min=LOWEST_LOGIT).log_softmax(2)

    def mix(self, outputs: Tensor, own: dict[str, Tensor], score: str | None) -> Mixture:
        logs = self.draw_log_probs(outputs)
        probs = logs.exp()
        # Taken around the largest draw, so that nothing underflows and equal draws give their own value exactly.
        largest = logs.detach().amax(0)
        mean = logs[0] if len(logs) == 1 else largest + (logs - largest).exp().mean(0).log()
        mixture = {name: values.mean(0) for name, values in own.items()} | {"log_probs": mean}
        if "aleatoric" in own:
            mixture["epistemic"] = (_entropy(mean) - mixture["aleatoric"]).clamp(min=0)
        else:
            mixture["aleatoric"] = -(probs * logs).sum(2).mean(0)
            divergence = (probs * (logs - mean)).sum(2).mean(0).clamp(min=0)
            mixture["epistemic"] = divergence if len(logs) > 1 else torch.full_like(divergence, math.nan)
        if score == "variance":
            mixture["variance"] = ((probs - mean.exp()).square().sum(0) / (len(logs) - 1)).amax(1)
        return mixture

    def log_probs(self, mixture: Mixture) -> Tensor:
        if self.temperature is None:
            return mixture["log_probs"]
        return (mixture["log_probs"] / self.temperature).log_softmax(1)

    def score(self, name: str, mixture: Mixture) -> Tensor:
        if name == "confidence":
            # The other classes' sum: one minus the top probability would round to a tie at 0.
            log_probs = self.log_probs(mixture)
            return (log_probs.exp() * ~_is_class(log_probs, log_probs.argmax(1))).sum(1)
        if name == "entropy":
            return _entropy(self.log_probs(mixture))
        return mixture["epistemic" if name == "mutual_information" else name]

    def predict(self, mixture: Mixture, score: Tensor, deferred: Tensor) -> ClassPrediction:
        log_probs = self.log_probs(mixture)
        probs, invalid = log_probs.exp(), log_probs.sum(1).isnan()
        label_set = None
        if self.conformal and self.set_thresholds is not None:
            label_set = (nonconformity(log_probs, self.conformal.method) <= self.set_thresholds) | invalid[:, None]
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

    def check_outputs(self, outputs: Tensor, squashed: bool) -> None:
        classes = self.draw_log_probs(outputs[None]).shape[2]
        if self.names is not None and len(self.names) != classes:
            self.names = [*self.names, *map(str, range(len(self.names), classes))][:classes]
        if self.output != "logits":
            return
        sum_to_one = outputs.ndim == 2 and len(outputs) > 3 and ((outputs.float().sum(1) - 1).abs() < 1e-4).all()
        if squashed or (sum_to_one and (outputs >= 0).all()):
            raise HumbleError('The module returns probabilities, but output="logits" is declared. Set output="probs".')

    def targets(self, target: Any, mixture: Mixture) -> Tensor:
        return class_indices(target, mixture["log_probs"])

    def tune(self, mixture: Mixture, target: Tensor) -> list[str]:
        valid = ~mixture["log_probs"].isnan().any(1)
        self.temperature, reason = fit_temperature(mixture["log_probs"][valid], target[valid])
        return [f"The temperature stays at 1: {reason}."] if reason else []

    def conformalise(self, mixture: Mixture, target: Tensor) -> list[str]:
        assert self.conformal is not None
        log_probs, coverage = self.log_probs(mixture), self.conformal.coverage
        scores = nonconformity(log_probs, self.conformal.method).gather(1, target[:, None])[:, 0]
        groups = (
            [scores[target == label] for label in range(log_probs.shape[1])] if self.conformal.per_class else [scores]
        )
        self.set_thresholds = log_probs.new_tensor([conformal_quantile(group, coverage) for group in groups])
        if not (short := int(self.set_thresholds.isinf().sum())):
            return []
        if self.conformal.per_class:
            return [f"{too_few_rows(coverage)} of each class, so {short} classes are in every set."]
        return [f"{too_few_rows(coverage)}, and there are {len(target)}, so every set holds every class."]

    def wrong(self, mixture: Mixture, target: Tensor) -> Tensor:
        return (mixture["log_probs"].argmax(1) != target) | mixture["log_probs"].isnan().any(1)

    def attack_loss(self, mixture: Mixture, target: Tensor) -> Tensor:
        """The log-odds against the true class. Its gradient points where cross-entropy's does, and never vanishes."""
        return -self.goal_loss(mixture, target)

    def attack_goals(self, mixture: Mixture, target: Tensor) -> Iterator[Tensor]:
        log_probs = mixture["log_probs"]
        others = log_probs.masked_fill(_is_class(log_probs, target), -math.inf)
        yield from others.topk(min(ATTACK_GOALS, log_probs.shape[1] - 1), dim=1).indices.T

    def goal_loss(self, mixture: Mixture, goal: Tensor) -> Tensor:
        log_probs = self.log_probs(mixture)
        others = log_probs.masked_fill(_is_class(log_probs, goal), -math.inf).logsumexp(1)
        return log_probs.gather(1, goal[:, None])[:, 0] - others

    def columns(self, prediction: ClassPrediction) -> dict[str, Any]:
        names = [*(self.names or map(str, range(prediction.probs.shape[1]))), ""]  # the last is for the label -1
        columns: dict[str, Any] = {"label": [names[label] for label in prediction.label.tolist()]}
        for name in ("confidence", "score", "aleatoric", "epistemic", "deferred"):
            columns[name] = getattr(prediction, name)
        if prediction.label_set is not None:
            sets = prediction.label_set.cpu().numpy()
            columns["label_set"] = [" | ".join(names[label] for label in row.nonzero()[0]) for row in sets]
        return columns

    def arguments(self) -> dict[str, Any]:
        return self._common_arguments() | {"temperature": self.temperature, "set_thresholds": self.set_thresholds}


def _entropy(log_probs: Tensor) -> Tensor:
    return -(log_probs.exp() * log_probs).sum(1)


def _is_class(like: Tensor, label: Tensor) -> Tensor:
    return torch.arange(like.shape[1], device=like.device) == label[:, None]
