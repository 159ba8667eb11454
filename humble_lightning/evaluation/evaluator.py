"""Feeds test batches through every condition, and turns the scorecards into results."""

import dataclasses
import time
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from humble_lightning import metrics
from humble_lightning.attacks import PGD
from humble_lightning.core.batch import Batch
from humble_lightning.core.digests import digest
from humble_lightning.core.predictor import Predictor
from humble_lightning.core.task import Measures
from humble_lightning.core.trees import Rows, join_alike, join_rows, take_rows, to_device
from humble_lightning.errors import HumbleError
from humble_lightning.evaluation import breakdown
from humble_lightning.evaluation.checks import run_checks
from humble_lightning.evaluation.conditions import ATTACKS, Condition, attack_name, conditions_for
from humble_lightning.evaluation.gallery import Gallery
from humble_lightning.evaluation.results import Results
from humble_lightning.evaluation.scorecard import Scorecard, gate_measures
from humble_lightning.evaluation.shifts import Shift
from humble_lightning.metrics.deferral import worst_case
from humble_lightning.metrics.positions import Pooled

# Metrics are fed about this many numbers at a time: each update has a fixed cost, which small batches would multiply.
PENDING_LIMIT = 2**18
GRADIENT_PROBE_ROWS = 16
IDENTITY = ("position", "fingerprint", "group", "slice")


@dataclass
class Tally:
    """What one process has measured."""

    cards: dict[str, Scorecard]
    gallery: Gallery = field(default_factory=Gallery)
    #: For each probed row, whether its gradient is masked.
    masked: list[bool] = field(default_factory=list)
    #: Why the saved Predictor would refuse some of the inputs.
    refusal: str | None = None
    slice_names: dict[int, str] = field(default_factory=dict)
    #: What the Predictor took for the clean rows.
    seconds: float = 0.0

    def merge(self, other: Tally) -> None:
        """Adds another process's."""
        for name, card in other.cards.items():
            self.cards[name].merge(card)
        self.gallery.merge(other.gallery)
        self.masked += other.masked
        self.seconds += other.seconds
        self.slice_names |= other.slice_names
        self.refusal = self.refusal or other.refusal


class Evaluator:
    """Evaluates a Predictor on one data set, batch by batch, keeping a few numbers for each row."""

    def __init__(
        self,
        predictor: Predictor,
        attacks: Sequence[PGD] = (),
        shifts: Sequence[Shift] = (),
        reference: Predictor | None = None,
    ) -> None:
        if reference is not None and reference.task.kind != predictor.task.kind:
            raise HumbleError(f"The reference is of {reference.task.kind}, and the predictor of {predictor.task.kind}.")
        self.predictor = predictor
        self.reference = reference
        self.conditions = conditions_for(predictor, attacks, shifts)
        self._direct_attack = next((attack for attack in attacks if attack.condition != "transfer"), None)
        self._tally = Tally({condition.name: Scorecard() for condition in self.conditions})
        self._pending: dict[str, list[Rows]] = {condition.name: [] for condition in self.conditions}
        self._rows_seen = 0
        self._numbers_pending = 0

    @torch.no_grad()
    def update(self, batch: Batch, positions: Tensor | None = None) -> None:
        """Measures one batch. ``positions`` are its rows' places in the whole data set; by default, the next ones."""
        if positions is None:
            positions = torch.arange(self._rows_seen, self._rows_seen + len(batch))
        self._rows_seen += len(batch)
        batch, labelled = self.predictor.task.labelled(batch)
        positions = positions[labelled]
        if not len(positions):
            return
        self._check_inputs(batch)
        spans = self.predictor.draws.network.architecture.spans(batch)
        for span in spans:
            self._measure(batch if len(spans) == 1 else batch.take(span), positions[span])
            if self._numbers_pending > PENDING_LIMIT:
                self.tally()

    def _measure(self, batch: Batch, positions: Tensor) -> None:
        predictor = self.predictor
        start = time.perf_counter()
        clean = predictor.observe(batch.inputs)
        next(iter(clean.values())).flatten()[:1].cpu()  # waits for the device
        self._tally.seconds += time.perf_counter() - start
        batch = dataclasses.replace(batch, target=predictor.task.targets(batch.target, clean))
        clean = batch.select(clean)
        known = {"target": batch.select(batch.target), "position": positions, "fingerprint": batch.fingerprints()}
        known |= batch.select(batch.tags.rows)
        self._tally.slice_names |= batch.tags.slice_names
        self._keep("clean", clean | known)
        if self.reference is not None:
            answers = (predictor.decide(clean), batch.select(self.reference(batch.inputs)))
            self._tally.cards["clean"].feed(predictor.task.likeness(*to_device(answers, "cpu")))
        for condition in self.conditions[1:]:
            if count := _count_before(positions, condition.rows):
                part = batch.take(slice(count))
                mixture = part.select(predictor.observe(condition.alter(part)))
                self._keep(condition.name, mixture | take_rows(known, slice(count)))
        self._tally.gallery.offer(predictor, batch, clean, positions)
        if self._direct_attack and (count := _count_before(positions, GRADIENT_PROBE_ROWS)):
            part = batch.take(slice(count))
            masked = self._direct_attack.masked_rows(predictor, part.inputs, part.target)
            self._tally.masked += part.select(masked).tolist()

    @torch.no_grad()
    def tally(self) -> Tally:
        """All that has been measured so far."""
        task = self.predictor.task
        for name, parts in self._pending.items():
            for rows in join_alike(parts):
                outcome = (self.predictor.decide(rows), rows["target"], task.wrong(rows, rows["target"]))
                columns = {column: rows[column] for column in IDENTITY if column in rows}
                self._tally.cards[name].update(task, *to_device((*outcome, columns), "cpu"))
            parts.clear()
        self._numbers_pending = 0
        return self._tally

    def results(self, others: Iterable[Tally] = (), unfamiliar: Rows | None = None, **about: Any) -> Results:
        """``others`` come from other processes, and ``unfamiliar`` from ``unfamiliar_rows``. Call it once."""
        predictor = self.predictor
        task = predictor.task
        tally = self.tally()
        for other in others:
            tally.merge(other)
        if not tally.cards["clean"].parts:
            raise HumbleError("The evaluation data has no rows.")
        conditions = [condition for condition in self.conditions if tally.cards[condition.name].parts]
        cards = dict(tally.cards)
        rows = {condition.name: cards[condition.name].rows() for condition in conditions}
        clean = rows["clean"]

        def add(condition: Condition, its_rows: Rows, measures: Measures) -> None:
            conditions.append(condition)
            rows[condition.name] = its_rows
            cards[condition.name] = Scorecard()
            cards[condition.name].feed(measures)

        for condition, worst in list(_worst_cases(conditions, rows)):
            add(condition, worst, gate_measures(worst["wrong"], worst["deferred"]))
        if unfamiliar is not None:
            condition = Condition("ood", "ood", {"data": digest(unfamiliar["fingerprint"])})
            add(condition, unfamiliar, _detection_measures(clean, unfamiliar))
        summary = about | {
            "task": task.kind,
            "adapter": predictor.info.get("adapter"),
            "draws": predictor.draws.count,
            "score": predictor.score_name,
            "threshold": predictor.threshold,
            "novelty": predictor.detector
            and vars(predictor.aims.novelty) | {"threshold": predictor.detector.threshold},
            "methods": predictor.info.get("methods", []),
            "seconds": about.get("seconds", {}) | {"row": tally.seconds / len(clean["score"])},
            "diagnostics": predictor.info.get("diagnostics", {}),
            "temperature": getattr(task, "temperature", None),
            "calibration": predictor.info.get("calibration"),
            "data": digest([clean[name] for name in ("fingerprint", "target", "group") if name in clean]),
            "headline": [*task.headline, *(name for name in ("missed", "cost") if name in cards["clean"].metrics)],
            "error_name": task.error_name,
            "wrong_means": task.wrong_means,
            "reliability": task.reliability(clean, cards["clean"].metrics),
            "part_name": task.part_name,
            "conditions": {each.name: self._describe(each, cards[each.name], rows[each.name]) for each in conditions},
        }
        results = Results(summary, rows, tally.gallery.captioned(task, clean))
        summary["checks"] = run_checks(results, task, cards["clean"].metrics, tally.masked)
        if tally.refusal:
            results.warn(
                "inputs", [f"Some rows are unlike the calibration rows, and would be refused. {tally.refusal}"]
            )
        return results

    def _describe(self, condition: Condition, card: Scorecard, rows: Rows) -> dict[str, Any]:
        task = self.predictor.task
        estimates = card.estimates()
        described: dict[str, Any] = {
            "threat": condition.threat,
            "settings": condition.settings,
            "rows": len(rows["deferred"]),
            "invalid": int(rows["score"].isnan().sum()) if "score" in rows else 0,
        }
        if "group" in rows:
            described["groups"] = len(rows["group"].unique())
            done = [name for name, metric in card.metrics.items() if isinstance(metric, Pooled)]
            estimates = breakdown.counting_groups(estimates, rows, done)
        if "target" in rows:
            parts = task.parts(rows)
            described["classes"] = task.part_figures(card.metrics) if parts is None else breakdown.by_part(rows, *parts)
        if "slice" in rows:
            described["slices"] = breakdown.by_slice(rows, self._tally.slice_names)
        return described | {"metrics": {name: estimate._asdict() for name, estimate in estimates.items()}}

    def _keep(self, condition: str, rows: Rows) -> None:
        self._pending[condition].append(rows)
        self._numbers_pending += sum(values.numel() for values in rows.values())

    def _check_inputs(self, batch: Batch) -> None:
        try:
            self.predictor.inputs.check(batch.inputs)
        except HumbleError as error:
            self._tally.refusal = self._tally.refusal or str(error)


@torch.no_grad()
def unfamiliar_rows(predictor: Predictor, batches: Iterable[Batch]) -> Rows:
    """The score, the decision and the uncertainty of each input. They need no target."""
    parts = []
    for batch in batches:
        answer = predictor.decide(predictor.observe(batch.inputs))
        rows = predictor.task.uncertainty(answer) | {
            "score": answer.score,
            "deferred": answer.deferred,
            "fingerprint": dataclasses.replace(batch, size=len(answer.score)).fingerprints(),
        }
        if answer.novelty is not None:
            rows |= {"novelty": answer.novelty, "unfamiliar": answer.unfamiliar}
        parts.append(to_device(rows, "cpu"))
    if not parts:
        raise HumbleError("The out-of-distribution data has no rows.")
    return join_rows(parts)


def _count_before(positions: Tensor, limit: int | None) -> int:
    return len(positions) if limit is None else int((positions < limit).sum())


def _detection_measures(familiar: Rows, unfamiliar: Rows) -> Measures:
    name = "novelty" if "novelty" in familiar else "score"
    scores = torch.cat([familiar[name], unfamiliar[name]])
    flags = torch.arange(len(scores)) >= len(familiar["score"])
    flagged: Measures = {"unfamiliar": (metrics.DeferralRate, unfamiliar["unfamiliar"])} if name == "novelty" else {}
    return flagged | {
        "auroc": (metrics.DetectionAUROC, scores, flags),
        "fpr95": (metrics.FPRAt95, scores, flags),
        "deferral": (metrics.DeferralRate, unfamiliar["deferred"]),
    }


def _worst_cases(conditions: list[Condition], rows: dict[str, Rows]) -> Iterator[tuple[Condition, Rows]]:
    """For each budget, every row's worst outcome when clean or under any attack within it, on the rows all share."""
    attacks = [condition for condition in conditions if condition.threat in ATTACKS]
    names = ["clean"]
    for norm, epsilon in dict.fromkeys((each.settings["norm"], each.settings["epsilon"]) for each in attacks):
        within = [each for each in attacks if each.settings["norm"] == norm and each.settings["epsilon"] <= epsilon]
        parts = [rows["clean"], *(rows[condition.name] for condition in within)]
        count = min(len(part["wrong"]) for part in parts)
        all_wrong = torch.stack([part["wrong"][:count] for part in parts])
        all_deferred = torch.stack([part["deferred"][:count] for part in parts])
        wrong, deferred = worst_case(all_wrong, all_deferred)
        described = [{"threat": each.threat} | each.settings for each in within]
        settings = {"epsilon": epsilon, "norm": norm, "attacks": described}
        names.append(attack_name("worst", settings, names))
        tags = {name: values[:count] for name, values in rows["clean"].items() if name in ("group", "slice")}
        yield Condition(names[-1], "worst", settings), tags | {"wrong": wrong, "deferred": deferred}
