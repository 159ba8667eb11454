"""Classification: the mean of the draws' probabilities, and the entropy split of its uncertainty.

With ``p_k`` the probabilities of draw ``k``, the prediction is ``p = mean_k p_k``. Its entropy ``H(p)`` splits into
the aleatoric ``mean_k H(p_k)`` and the epistemic rest, the mutual information (Depeweg et al., 2018).
"""

import math
from collections.abc import Iterator
from typing import Any, Literal, NamedTuple, Self

import torch
from torch import Tensor

from humble_lightning.calibration.conformal import conformal_quantile, nonconformity, too_few_rows
from humble_lightning.calibration.temperature import fit_offsets, fit_temperature
from humble_lightning.core.aims import Aims, Conformal, Costs, as_costs
from humble_lightning.core.labels import class_indices
from humble_lightning.core.task import Measures, Mixture, Scored, Task
from humble_lightning.core.tensors import nearly_equal
from humble_lightning.core.trees import Rows
from humble_lightning.errors import HumbleError
from humble_lightning.tasks import class_figures
from humble_lightning.tasks.probabilities import draw_log_probs, entropy, is_class

ATTACK_GOALS = 3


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
    #: With ``novelty=`` only: how unlike the training rows it is, and whether that defers it.
    novelty: Tensor | None = None
    unfamiliar: Tensor | None = None
    #: With ``early_exit`` only: how many draws it used.
    draws: Tensor | None = None


class Classification(Task):
    """One class for each row, from outputs of shape ``(rows, classes)``. A single output means two classes.

    Besides the arguments of ``Task``, it takes what calibration fitted.

    Args:
        temperature: ``None`` where scaling is off.
        set_thresholds: The largest nonconformity of a class in the set: one for all classes, or one for each.
        offsets: What is added to each class's log-probability after the temperature, or ``None``.
        costs: What the label minimises, in place of the chance of an error.
        missing: Where the sets bound what they miss: of ``all`` true labels, or of the ``positives``.
    """

    kind = "classification"
    outputs = ("logits", "probs")
    scores = ("confidence", "entropy", "variance", "mutual_information")
    disagreement_scores = ("variance", "mutual_information")
    likelihood = "categorical"
    ungated = ("accuracy", "nll", "brier", "ece", "overconfidence")
    headline = ("accuracy", "ece", "deferral", "risk", "wrong_answered")
    error_name = "Error rate"
    watched = ("score", "label", "log_probs")
    set_thresholds: Tensor | None
    offsets: Tensor | None

    def __init__(
        self,
        output: str = "logits",
        conformal: Conformal | dict[str, Any] | None = None,
        names: list[str] | None = None,
        temperature: float | None = None,
        set_thresholds: Tensor | None = None,
        ignore_index: int | None = None,
        offsets: Tensor | None = None,
        costs: Costs | dict[str, Any] | None = None,
        missing: Literal["all", "positives"] | None = None,
    ) -> None:
        super().__init__(output, conformal, names, ignore_index)
        self.temperature = temperature
        self.costs = as_costs(costs)
        self.missing = missing
        self.register_buffer("set_thresholds", set_thresholds)
        self.register_buffer("offsets", offsets)

    @classmethod
    def aiming_at(cls, aims: Aims, output: str, names: list[str] | None, ignore_index: int | None) -> Self:
        return cls(
            output,
            aims.sets,
            names,
            temperature=1.0 if aims.temperature else None,
            ignore_index=ignore_index,
            offsets=torch.zeros(()) if aims.temperature == "bias" else None,
            costs=aims.costs,
            missing=None if aims.max_missed is None else "all",
        )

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

    def adopt(self, outputs: Tensor) -> None:
        super().adopt(outputs)
        classes = self.name_count(outputs)
        if self.costs and len(self.costs.errors) != classes:
            raise HumbleError(f"The costs are of {len(self.costs.errors)} classes, and the model has {classes}.")
        if self.missing and outputs.shape[1:].numel() == 1:
            self.missing = "positives"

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
        scaled = mixture["log_probs"] / self.temperature
        return (scaled if self.offsets is None else scaled + self.offsets).log_softmax(1)

    @property
    def default_score(self) -> str:
        return "cost" if self.costs else super().default_score

    def score(self, name: str, mixture: Mixture) -> Tensor:
        if name == "cost":
            return self._expected_costs(self.log_probs(mixture)).amin(1)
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
            if self.missing and log_probs.shape[1] == 2:  # what is not flagged is taken for negative
                label_set = torch.stack([label_set[:, 0] | ~label_set[:, 1], label_set[:, 1]], dim=1)
        label = self._label(log_probs)
        return ClassPrediction(
            probs=probs,
            label=label.masked_fill(invalid, -1),
            confidence=probs.gather(1, label[:, None])[:, 0].masked_fill(invalid, math.nan),
            score=score,
            deferred=deferred | invalid,
            aleatoric=mixture["aleatoric"],
            epistemic=mixture["epistemic"],
            log_probs=log_probs,
            label_set=label_set,
            unscaled_log_probs=None if self.temperature is None else mixture["log_probs"],
            draws=mixture.get("draws"),
        )

    def wrong(self, mixture: Mixture, target: Tensor) -> Tensor:
        log_probs = self.log_probs(mixture)
        return (self._label(log_probs) != target) | log_probs[:, 0].isnan()

    def columns(self, prediction: ClassPrediction) -> dict[str, Any]:
        names = [*self.labels(prediction.probs.shape[1]), ""]  # the last is for the label -1
        columns: dict[str, Any] = {"label": [names[label] for label in prediction.label.tolist()]}
        for name in ("confidence", "score", "aleatoric", "epistemic", "deferred"):
            columns[name] = getattr(prediction, name)
        if prediction.label_set is not None:
            sets = prediction.label_set.cpu().numpy()
            columns["label_set"] = [" | ".join(names[label] for label in row.nonzero()[0]) for row in sets]
        return columns if prediction.draws is None else columns | {"draws": prediction.draws}

    @property
    def tunes(self) -> bool:
        return self.temperature is not None

    def outcomes(self, rows: Rows) -> Rows:
        target = rows["target"]
        wrong = self.wrong(rows, target)
        loss = -rows["log_probs"].gather(1, target[:, None])[:, 0]
        return {"wrong": wrong, "error": wrong.float(), "loss": loss, "kind": target}

    def tune(self, mixture: Mixture, target: Tensor) -> list[str]:
        valid = ~mixture["log_probs"].isnan().any(1)
        if self.offsets is not None:
            self.temperature, self.offsets = fit_offsets(mixture["log_probs"][valid], target[valid])
            return []
        self.temperature, reason = fit_temperature(mixture["log_probs"][valid], target[valid])
        return [f"The temperature stays at 1: {reason}."] if reason else []

    def conformalise(self, mixture: Mixture, target: Tensor, confidence: float | None) -> list[str]:
        """Of two classes, neither is to be missed too often: on average, the rare one could be all the time."""
        assert self.conformal is not None
        log_probs = self.log_probs(mixture)
        classes = log_probs.shape[1]
        coverage = self.conformal.coverage
        groups = mixture.get("group")
        scores = nonconformity(log_probs, self.conformal.method).gather(1, target[:, None])[:, 0]
        per_class = self.conformal.per_class or (self.missing is not None and classes == 2)
        parts: list[Any] = [target == label for label in range(classes)] if per_class else [slice(None)]
        thresholds = [
            conformal_quantile(scores[part], coverage, None if groups is None else groups[part], None, confidence)
            for part in parts
        ]
        if self.missing == "positives":
            thresholds[0] = math.log(2)  # the negative class is in the set where it is the likelier
        self.set_thresholds = log_probs.new_tensor(thresholds)
        short = [self._name(label) for label, threshold in enumerate(thresholds) if threshold == math.inf]
        if not short:
            return []
        lack = too_few_rows(coverage, confidence, groups is not None)
        if per_class:
            return [f"{lack} of each class, so {len(short)} classes are in every set: {', '.join(short[:10])}."]
        return [f"{lack}, and there are fewer, so every set holds every class."]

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

    def winning_level(self, score: str, threshold: float, mixture: Mixture) -> float:
        """The log-odds that the top class of an answered row has at least."""
        if self.costs:
            return -math.inf
        least = 1 / mixture["log_probs"].shape[1]
        if score == "confidence":
            least = min(max(least, 1 - threshold), 1 - 1e-12)
        return math.log(least / (1 - least))

    def measures(self, prediction: ClassPrediction, target: Tensor) -> Measures:
        return class_figures.measures(prediction, target, self.costs, self.missing)

    def likeness(self, prediction: ClassPrediction, reference: ClassPrediction) -> Measures:
        from humble_lightning.metrics import Agreement, TotalVariation

        pair = (prediction.probs, reference.probs)
        return {"agreement": (Agreement, *pair), "total_variation": (TotalVariation, *pair)}

    def row_values(self, prediction: ClassPrediction, target: Tensor) -> Rows:
        return class_figures.row_values(prediction, target)

    def reliability(self, rows: Rows, metrics: dict[str, Any]) -> dict[str, Any]:
        return class_figures.reliability(rows)

    def parts(self, rows: Rows) -> tuple[Tensor, list[str]]:
        return rows["target"], self.labels(int(rows["target"].max()) + 1)

    def checks(self, rows: Rows, metrics: dict[str, Any]) -> Iterator[tuple[str, str]]:
        if (found := class_figures.misjudged_share(metrics["ece_classwise"].sums)) is not None:
            label, stated, actual = found
            advice = 'If training saw the classes in other shares, as with a balanced sampler, set temperature="bias".'
            if self.offsets is not None:
                advice = "Their shares here are not those of the calibration rows."
            figures = f"{stated:.1%} on average, and it is {actual:.1%} of the rows"
            yield "shares", f"The probability of the class {self._name(label)!r} is {figures}. {advice}"

    def beats_chance(self, rows: Rows, metrics: dict[str, Any]) -> bool:
        return class_figures.beats_chance(rows, len(metrics["ece_classwise"].sums[0]))

    def caption(self, rows: Rows, row: int) -> str:
        label = int(rows["label"][row])
        said = "nothing" if label < 0 else f"{self._name(label)} ({rows['confidence'][row]:.0%})"
        return f"says {said}\nis {self._name(int(rows['target'][row]))}"

    def _label(self, log_probs: Tensor) -> Tensor:
        return self._expected_costs(log_probs).argmin(1) if self.costs else log_probs.argmax(1)

    def _expected_costs(self, log_probs: Tensor) -> Tensor:
        """Of saying each class."""
        assert self.costs is not None
        return (log_probs.exp()[:, :, None] * log_probs.new_tensor(self.costs.errors)).sum(1)

    def _name(self, label: int) -> str:
        return self.names[label] if self.names else str(label)


def _centred(log_probs: Tensor) -> Tensor:
    """Relative to the top class, and cut off where single-precision probabilities end."""
    return (log_probs - log_probs.amax(1, keepdim=True)).clamp(min=-15)
