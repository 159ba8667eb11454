"""Classification at many positions of a row: what multi-label, segmentation and tokens have in common.

Each position is pooled as in ``classification``. A row's loss is the share of its labelled positions that are wrong,
and its score the mean of its positions' scores, so that a person is handed whole rows. Inside, the classes are always
on the second axis: ``(rows, classes, *positions)``.
"""

import dataclasses
import functools
import math
from collections.abc import Iterator
from typing import Any, Literal, NamedTuple, Self

import torch
from torch import Tensor

from humble_lightning.calibration.conformal import conformal_quantile, nonconformity, too_few_rows
from humble_lightning.calibration.sampling import labelled_sample
from humble_lightning.calibration.temperature import fit_temperature
from humble_lightning.core.aims import Aims, Conformal
from humble_lightning.core.batch import Batch
from humble_lightning.core.digests import row_hashes
from humble_lightning.core.draws import Draws
from humble_lightning.core.labels import IGNORED, position_classes
from humble_lightning.core.task import Measures, Mixture, Scored, Task
from humble_lightning.core.trees import Inputs, Rows
from humble_lightning.errors import HumbleError
from humble_lightning.tasks import pooling, position_figures
from humble_lightning.tasks.classification import Classification
from humble_lightning.tasks.pooling import row_means
from humble_lightning.tasks.probabilities import is_class, of_class

#: How many positions of a step's prediction are compared with the network's.
PROBED_POSITIONS = 4096
#: Calibration keeps at most this many positions of a row, and this many of their numbers.
KEPT_POSITIONS = 256
KEPT_NUMBERS = 2**14


class PositionPrediction(NamedTuple):
    """``score`` and ``deferred`` have one entry a row. The others keep the positions, in the module's own layout."""

    probs: Tensor
    #: -1 where the outputs are not finite. Such a row is deferred.
    label: Tensor
    confidence: Tensor
    score: Tensor
    deferred: Tensor
    #: The draws' mean entropy, in nats.
    aleatoric: Tensor
    #: The mutual information, in nats. NaN with one draw.
    epistemic: Tensor
    #: ``(rows, classes, *positions)``.
    log_probs: Tensor
    #: Booleans shaped like ``probs``, with conformal sets only.
    label_set: Tensor | None
    #: Which positions are no padding, where the inputs have any.
    real: Tensor | None
    #: With ``novelty=`` only: how unlike the training rows it is, and whether that defers it.
    novelty: Tensor | None = None
    unfamiliar: Tensor | None = None


class PositionTask(Task):
    """A subclass says where its outputs have their classes, and adds its field's metrics and columns.

    Besides the arguments of ``Task``, it takes what calibration fitted.

    Args:
        temperature: ``None`` where scaling is off. It leaves the labels and the gate's score as they are.
        set_threshold: The largest nonconformity of a class in the set.
        missing: Where the sets bound what they miss: of ``all`` true labels, or of the ``positives``.
    """

    scores = Classification.scores
    disagreement_scores = Classification.disagreement_scores
    likelihood = "categorical at positions"
    ungated = ("accuracy", "nll", "brier", "ece")
    error_name = "Error rate"

    def __init__(
        self,
        output: str = "logits",
        conformal: Conformal | dict[str, Any] | None = None,
        names: list[str] | None = None,
        temperature: float | None = None,
        set_threshold: float | None = None,
        ignore_index: int | None = None,
        missing: Literal["all", "positives"] | None = None,
    ) -> None:
        super().__init__(output, conformal, names, ignore_index)
        self.temperature = temperature
        self.set_threshold = set_threshold
        self.missing = missing

    @classmethod
    def aiming_at(cls, aims: Aims, output: str, names: list[str] | None, ignore_index: int | None) -> Self:
        if (aims.conformal and aims.conformal.per_class) or aims.temperature == "bias" or aims.costs:
            raise HumbleError(f'per_class sets, temperature="bias" and costs need one label a row, not {cls.kind}.')
        temperature = 1.0 if aims.temperature else None
        missing: Any = None if aims.max_missed is None else "all"
        return cls(output, aims.sets, names, temperature, ignore_index=ignore_index, missing=missing)

    def classes_second(self, outputs: Tensor) -> Tensor:
        """A view of one network's outputs as ``(rows, classes or 1, *positions)``. It refuses other shapes."""
        raise NotImplementedError

    def own_layout(self, values: Tensor) -> Tensor:
        """Values of shape ``(rows, classes, *positions)``, laid out as the module's outputs are."""
        return values

    def own_measures(self, prediction: PositionPrediction, target: Tensor) -> Measures:
        """The metrics of the task's own field."""
        raise NotImplementedError

    def covered(self, label_set: Tensor, target: Tensor) -> Tensor:
        """Whether the set at each position holds its target."""
        return of_class(self.classes_second(label_set), target)

    def set_positions(self, target: Tensor) -> Tensor:
        """The positions whose targets the sets are to hold."""
        return target == 1 if self.missing == "positives" else target != IGNORED

    # Reading a project

    def takes(self, outputs: Tensor, target: Any) -> bool:
        try:
            self._classes(target, self.classes_second(outputs))
        except HumbleError:
            return False
        return True

    def explains(self, outputs: Tensor, target: Any, scored: Scored) -> bool:
        own = self.classes_second(outputs)
        places = torch.arange(self._classes(target, own).numel(), device=own.device)
        if scored.counted is not None:
            if scored.counted.numel() != len(places):
                return False
            places = places[scored.counted.flatten()]
        probe = torch.arange(0, len(places), len(places) // PROBED_POSITIONS + 1, device=own.device)
        ours = _at(own, places[probe])
        return any(
            Classification(self.output).explains(ours, 0 * probe, dataclasses.replace(scored, values=_at(view, probe)))
            for view in _readings(scored, len(places), own.shape[1])
        )

    def check_outputs(self, outputs: Tensor, squashed: bool) -> None:
        own = self.classes_second(outputs)
        count = own[:, 0].numel()
        probe = torch.arange(0, count, count // PROBED_POSITIONS + 1, device=own.device)
        Classification(self.output).check_outputs(_at(own, probe), squashed)

    def adopt(self, outputs: Tensor) -> None:
        super().adopt(outputs)
        if self.missing and self.classes_second(outputs).shape[1] == 1:
            self.missing = "positives"

    def name_count(self, outputs: Tensor) -> int:
        return max(2, self.classes_second(outputs).shape[1])

    def observations(self, target: Any) -> float:
        return max(1.0, float((~self._unlabelled(target)).sum()) / len(target))

    def labelled(self, batch: Batch) -> tuple[Batch, Tensor | slice]:
        if not isinstance(batch.target, Tensor) or batch.target.ndim < 2:
            return batch, slice(None)
        rows = ~batch.select(self._unlabelled(batch.target).flatten(1).all(1)).cpu()
        return (batch, slice(None)) if rows.all() else (batch.take(rows), rows)

    def filled(self, target: Any) -> Any:
        return target

    def targets(self, target: Any, mixture: Mixture) -> Tensor:
        """Classes of shape ``(rows, *positions)``, with ``IGNORED`` where there is no label."""
        return self._classes(target, mixture["log_probs"])

    # Predicting

    def pool(self, draws: Draws, inputs: Inputs, score: str | None) -> Mixture:
        """A few draws at a time, since all their outputs may not fit in memory."""
        if draws.own_names:
            return super().pool(draws, inputs, score)
        sums = draws.summed(inputs, functools.partial(self._terms, draws.count, score))
        return pooling.pooled(sums, draws.count, score, self.real_positions(draws, inputs, sums["aleatoric"].shape))

    def real_positions(self, draws: Draws, inputs: Inputs, shape: torch.Size) -> Tensor | None:
        """Which positions are no padding, or ``None`` for all."""
        return None

    def mix(self, outputs: Tensor, own: dict[str, Tensor], score: str | None) -> Mixture:
        pooled = pooling.pooled(self._terms(len(outputs), score, outputs), len(outputs), score, None)
        return {name: values.mean(0) for name, values in own.items()} | pooled

    def log_probs(self, log_probs: Tensor) -> Tensor:
        """The mixture's, after the temperature."""
        return log_probs if self.temperature is None else (log_probs / self.temperature).log_softmax(1)

    def score(self, name: str, mixture: Mixture) -> Tensor:
        return mixture["score" if name in self.scores else name]

    def predict(self, mixture: Mixture, score: Tensor, deferred: Tensor) -> PositionPrediction:
        log_probs = self.log_probs(mixture["log_probs"])
        probs = log_probs.exp()
        invalid = mixture["aleatoric"].isnan()
        label = mixture["label"]
        label_set = None
        if self.conformal and self.set_threshold is not None:
            label_set = (nonconformity(log_probs, self.conformal.method) <= self.set_threshold) | invalid[:, None]
            if self.conformal.method == "aps":
                label_set = label_set | is_class(log_probs, label)
            if self.missing == "positives":
                label_set = torch.stack([(label != 1) | ~label_set[:, 1], label_set[:, 1]], dim=1)
        return PositionPrediction(
            probs=self.own_layout(probs),
            label=label,
            confidence=of_class(probs, label),
            score=score,
            deferred=deferred,
            aleatoric=mixture["aleatoric"],
            epistemic=mixture["epistemic"],
            log_probs=log_probs,
            label_set=None if label_set is None else self.own_layout(label_set),
            real=mixture.get("real"),
        )

    def wrong(self, mixture: Mixture, target: Tensor) -> Tensor:
        """The share of each row's labelled positions that are wrong."""
        return row_means(mixture["label"] != target, target != IGNORED)

    def uncertainty(self, prediction: PositionPrediction) -> Rows:
        return {name: row_means(getattr(prediction, name), prediction.real) for name in ("aleatoric", "epistemic")}

    def summary_columns(self, prediction: PositionPrediction) -> dict[str, Any]:
        """The columns of one number a row: the means over its positions, and the gate's."""
        columns = {"confidence": row_means(prediction.confidence, prediction.real), "score": prediction.score}
        return columns | self.uncertainty(prediction) | {"deferred": prediction.deferred}

    # Calibrating

    @property
    def tunes(self) -> bool:
        return self.temperature is not None

    def condensed(self, mixture: Mixture, target: Tensor, seeds: Tensor) -> Rows:
        """A row's scores and loss, and for the temperature and the sets a sample of its positions."""
        rows = {name: values for name, values in mixture.items() if values.ndim == 1}
        rows["target"] = self.wrong(mixture, target)
        log_probs = mixture["log_probs"].flatten(2)
        size = self.sample_size(log_probs)
        if self.tunes:
            rows |= labelled_sample("tuning", log_probs, target.flatten(1), target.flatten(1) != IGNORED, size, seeds)
        if self.conformal:
            order = None
            if log_probs.shape[1] == 2 or not self.tunes:  # then no temperature changes the positions' order
                order = of_class(nonconformity(log_probs, self.conformal.method), target.flatten(1)).argsort(1)
            wanted = self.set_positions(target).flatten(1)
            rows |= labelled_sample("set", log_probs, target.flatten(1), wanted, size, seeds, order)
        return rows

    def sample_size(self, log_probs: Tensor) -> int:
        """How many positions of a row calibration keeps. It is the same for every batch."""
        return min(KEPT_POSITIONS, max(1, KEPT_NUMBERS // log_probs.shape[1]))

    def outcomes(self, rows: Rows) -> Rows:
        loss = rows["target"]
        return {"wrong": loss, "error": loss, "loss": loss, "kind": torch.zeros(len(loss), dtype=torch.int64)}

    def watched_values(self, rows: Rows, score: Tensor) -> Rows:
        return {"score": score}

    def tune(self, mixture: Mixture, target: Tensor) -> list[str]:
        log_probs = mixture["tuning_log_probs"].movedim(1, 2)
        classes = mixture["tuning_target"]
        weights = mixture["tuning_weight"][:, None].expand_as(classes)
        valid = (classes != IGNORED) & ~log_probs.isnan().any(2)
        self.temperature, reason = fit_temperature(log_probs[valid], classes[valid], weights[valid])
        return [f"The temperature stays at 1: {reason}."] if reason else []

    def conformalise(self, mixture: Mixture, target: Tensor, confidence: float | None) -> list[str]:
        assert self.conformal is not None
        counted = mixture["set_target"] != IGNORED
        scores = nonconformity(self.log_probs(mixture["set_log_probs"]), self.conformal.method)
        scores = of_class(scores, mixture["set_target"])[counted]
        units = mixture.get("group", torch.arange(len(target)))[:, None].expand_as(counted)[counted]
        weights = (1 / counted.sum(1, keepdim=True)).expand_as(counted)[counted]
        coverage = self.conformal.coverage
        self.set_threshold = conformal_quantile(scores, coverage, units, weights, confidence)
        if math.isfinite(self.set_threshold):
            return []
        lack = too_few_rows(coverage, confidence, "group" in mixture)
        return [f"{lack} with a label to find, and there are {len(units.unique())}, so everything is flagged."]

    # Attacking

    def attack_loss(self, mixture: Mixture, target: Tensor) -> Tensor:
        """The mean of ``log(1 - p)`` of the true class, whose gradient lies on the positions that are still right."""
        log_probs = mixture["log_probs"]
        others = log_probs.masked_fill(is_class(log_probs, target), -math.inf).logsumexp(1)
        return row_means(others, target != IGNORED)

    def attack_goals(self, mixture: Mixture, target: Tensor) -> Iterator[Tensor]:
        log_probs = mixture["log_probs"]
        yield log_probs.masked_fill(is_class(log_probs, target), -math.inf).argmax(1).where(target != IGNORED, IGNORED)

    def goal_loss(self, mixture: Mixture, goal: Tensor) -> Tensor:
        return row_means(of_class(mixture["log_probs"], goal), goal != IGNORED)

    # Measuring

    def measures(self, prediction: PositionPrediction, target: Tensor) -> Measures:
        found = position_figures.measures(prediction, target)
        if prediction.label_set is not None:
            coverage = self._coverage(prediction.label_set, target)
            sizes = self.classes_second(prediction.label_set).sum(1)
            found |= position_figures.set_measures(coverage, sizes, target, bool(self.missing))
        return found | self.own_measures(prediction, target)

    def overlap(self, kind: Any, prediction: PositionPrediction, target: Tensor, background: bool = True) -> Any:
        """The measure of ``dice`` or ``iou``, over the classes that are not ignored, with class 0 or without."""
        from humble_lightning.metrics.positions import Overlap

        left_out = [label for label in (self.ignore_index, None if background else 0) if label is not None]
        make = functools.partial(Overlap, prediction.log_probs.shape[1], kind, left_out)
        return make, prediction.label.where(target != IGNORED, -1).flatten(1), target.clamp(min=-1).flatten(1)

    def row_values(self, prediction: PositionPrediction, target: Tensor) -> Rows:
        counted = target != IGNORED
        rows = self.uncertainty(prediction)
        if prediction.label_set is not None:
            rows["covered"] = self._coverage(prediction.label_set, target)
        return rows | {
            "error": row_means(prediction.label != target, counted),
            "nll": row_means(-of_class(prediction.log_probs, target), counted),
            "confidence": row_means(prediction.confidence, prediction.real),
            # A digest stands for the labels, by which runs on the same rows are recognised.
            "target": row_hashes([(target + 1).clamp(min=0).int()], len(target)),
        }

    def reliability(self, rows: Rows, metrics: dict[str, Any]) -> dict[str, Any]:
        return metrics["ece"].diagram() | {"axes": ["Confidence", "Accuracy"]}

    def part_figures(self, metrics: dict[str, Any]) -> list[dict[str, Any]]:
        overlap = next(metrics[name] for name in ("dice", "macro_f1") if name in metrics)
        return [
            {
                "name": self.names[label] if self.names else str(label),
                "rows": positions,
                "metrics": {name: estimate._asdict() for name, estimate in estimates.items()},
            }
            for label, positions, estimates in overlap.by_class()
        ]

    def caption(self, rows: Rows, row: int) -> str:
        return f"{rows['error'][row]:.1%} wrong\n{rows['confidence'][row]:.1%} sure"

    def _coverage(self, label_set: Tensor, target: Tensor) -> Tensor:
        """The share of each row's wanted labels that its sets hold. NaN for a row without any."""
        wanted = self.set_positions(target)
        return row_means(self.covered(label_set, target), wanted).where(wanted.flatten(1).any(1), math.nan)

    def _unlabelled(self, target: Tensor) -> Tensor:
        unlabelled = target.isnan() | (target.float() == IGNORED)
        return unlabelled if self.ignore_index is None else unlabelled | (target.float() == self.ignore_index)

    def _classes(self, target: Any, like: Tensor) -> Tensor:
        one_hot = isinstance(target, Tensor) and target.numel() == like.numel() and like.shape[1] > 1
        return position_classes(self.classes_second(target) if one_hot else target, like, self.ignore_index)

    def _terms(self, count: int, score: str | None, outputs: Tensor) -> Rows:
        values = self.classes_second(outputs.flatten(0, 1)).unflatten(0, (outputs.shape[0], -1))
        return pooling.terms(values, self.output, count, score)


def _at(values: Tensor, places: Tensor) -> Tensor:
    """``(places, classes)`` from ``(rows, classes, *positions)``, whose positions are counted through all rows."""
    return values.movedim(1, -1)[torch.unravel_index(places, values[:, 0].shape)]


def _readings(scored: Scored, count: int, classes: int) -> Iterator[Tensor]:
    """The step's values with their classes second, in each way that they could hold ``count`` positions."""
    values = scored.values
    if values.numel() == count and classes <= 2:
        yield values.reshape(count, 1)
    elif values.numel() == count * classes:
        if values.ndim > 2 and values.shape[1] == classes:
            yield values
        # torch's losses take the second axis for the classes, even if the last is as long.
        is_fixed = values.ndim > 2 and scored.expects in ("logits", "log_probs") and not scored.binary
        if values.shape[-1] == classes and not is_fixed:
            yield values.movedim(-1, 1)
