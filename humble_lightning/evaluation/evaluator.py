"""Feeds test batches through every condition, and turns the scorecards into results."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from humble_lightning import metrics as m
from humble_lightning.attacks import PGD
from humble_lightning.core.digests import digest, row_fingerprints
from humble_lightning.core.inputs import Inputs, join_rows, row_count, take_rows, to_device
from humble_lightning.core.predictor import Predictor
from humble_lightning.errors import HumbleError
from humble_lightning.evaluation.checks import run_checks
from humble_lightning.evaluation.conditions import ATTACKS, Condition, attack_name, conditions_for
from humble_lightning.evaluation.gallery import Gallery
from humble_lightning.evaluation.results import Results
from humble_lightning.evaluation.scorecards import Rows, Scorecard
from humble_lightning.evaluation.shifts import Shift
from humble_lightning.metrics.deferral import worst_case

# Metrics are fed about this many numbers at a time: each update has a fixed cost, which small batches would multiply.
PENDING_LIMIT = 2**18
GRADIENT_PROBE_ROWS = 16


@dataclass
class Tally:
    """What one process has measured."""

    cards: dict[str, Scorecard]
    gallery: Gallery = field(default_factory=Gallery)
    flat: list[bool] = field(default_factory=list)

    def merge(self, other: "Tally") -> None:
        for name, card in other.cards.items():
            self.cards[name].merge(card)
        self.gallery.merge(other.gallery)
        self.flat += other.flat


class Evaluator:
    """Evaluates a calibrated Predictor on one data set, keeping a few numbers for each row."""

    def __init__(self, predictor: Predictor, attacks: Sequence[PGD] = (), shifts: Sequence[Shift] = ()) -> None:
        self.predictor, self.conditions = predictor, conditions_for(predictor, attacks, shifts)
        self._direct = next((attack for attack in attacks if attack.condition != "transfer"), None)
        self._tally = Tally({condition.name: Scorecard.of(predictor.task) for condition in self.conditions})
        self._pending: dict[str, list[Rows]] = {condition.name: [] for condition in self.conditions}
        self._seen = self._waiting = 0

    @torch.no_grad()
    def update(self, inputs: Inputs, target: Any, positions: Tensor | None = None) -> Tensor:
        """``positions`` are the rows' places in the whole data set. Returns the rows' fingerprints."""
        predictor, count = self.predictor, row_count(inputs)
        positions = torch.arange(self._seen, self._seen + count) if positions is None else positions
        self._seen += count
        clean = predictor.observe(inputs)
        target, fingerprints = predictor.task.targets(target, clean), row_fingerprints(inputs)
        known = {"target": target, "position": positions, "fingerprint": fingerprints}
        for condition in self.conditions:
            rows = slice(count if condition.rows is None else int((positions < condition.rows).sum()))
            if rows.stop:
                altered = condition.alter(take_rows(inputs, rows), target[rows])
                mixture = clean if condition.threat == "clean" else predictor.observe(altered)
                self._pending[condition.name].append(mixture | take_rows(known, rows))
                self._waiting += sum(values.numel() for values in mixture.values())
        if self._tally.gallery.suits(inputs):
            self._tally.gallery.offer(inputs, positions, predictor.decide(clean), predictor.task.wrong(clean, target))
        if self._direct and (probe := slice(int((positions < GRADIENT_PROBE_ROWS).sum()))).stop:
            self._tally.flat += self._direct.flat_rows(predictor, take_rows(inputs, probe), target[probe]).tolist()
        if self._waiting > PENDING_LIMIT:
            self.tally()
        return fingerprints

    @torch.no_grad()
    def tally(self) -> Tally:
        for name, parts in self._pending.items():
            if parts:
                rows = join_rows(parts)
                prediction, wrong = self.predictor.decide(rows), self.predictor.task.wrong(rows, rows["target"])
                columns = {column: rows[column] for column in ("position", "fingerprint")}
                self._tally.cards[name].update(*to_device((prediction, rows["target"], wrong), "cpu"), **columns)
                parts.clear()
        self._waiting = 0
        return self._tally

    def results(self, others: Iterable[Tally] = (), unfamiliar: Rows | None = None, **about: Any) -> Results:
        """``others`` come from other processes, and ``unfamiliar`` from ``unfamiliar_rows``. Call it once."""
        tally, predictor = self.tally(), self.predictor
        for other in others:
            tally.merge(other)
        card = tally.cards["clean"]
        if not card.parts:
            raise HumbleError("The evaluation data has no rows.")
        rows = {condition.name: tally.cards[condition.name].rows() for condition in self.conditions}
        cards, conditions = dict(tally.cards), list(self.conditions)
        for condition, worst in _worst_cases(self.conditions, rows):
            cards[condition.name] = Scorecard.of(predictor.task)
            cards[condition.name].update_gate(worst["wrong"], worst["deferred"])
            rows[condition.name] = worst
            conditions.append(condition)
        if unfamiliar is not None:
            cards["ood"], rows["ood"] = Scorecard.of(predictor.task), unfamiliar
            _detect(cards["ood"], rows["clean"], unfamiliar)
            conditions.append(Condition("ood", "ood", {"data": digest(unfamiliar["fingerprint"])}))
        summary = about | {
            "draws": predictor.draws.count,
            "score": predictor.score_name,
            "threshold": predictor.threshold,
            "temperature": getattr(predictor.task, "temperature", None),
            "calibration": predictor.info.get("calibration"),
            "data": digest([rows["clean"]["fingerprint"], rows["clean"]["target"]]),
            "headline": card.headline,
            "error_name": card.error_name,
            "reliability": card.reliability(rows["clean"]),
            "conditions": {c.name: _describe(c, cards[c.name], rows[c.name]) for c in conditions},
        }
        results = Results(summary, rows, tally.gallery.captioned(card, rows["clean"], predictor.task.names))
        summary["checks"] = run_checks(results, card.beats_chance(rows["clean"]), tally.flat)
        return results


@torch.no_grad()
def unfamiliar_rows(predictor: Predictor, batches: Iterable[Inputs]) -> Rows:
    parts = []
    for inputs in batches:
        answer = predictor.decide(predictor.observe(inputs))
        split = {
            name: getattr(answer, name).reshape(len(answer.score), -1).sum(1) for name in ("aleatoric", "epistemic")
        }
        rows = split | {"score": answer.score, "deferred": answer.deferred, "fingerprint": row_fingerprints(inputs)}
        parts.append(to_device(rows, "cpu"))
    if not parts:
        raise HumbleError("The out-of-distribution data has no rows.")
    return join_rows(parts)


def _detect(card: Scorecard, familiar: Rows, unfamiliar: Rows) -> None:
    scores = torch.cat([familiar["score"], unfamiliar["score"]])
    flags = torch.arange(len(scores)) >= len(familiar["score"])
    card.feed("auroc", m.DetectionAUROC, scores, flags)
    card.feed("fpr95", m.FPRAt95, scores, flags)
    card.feed("deferral", m.DeferralRate, unfamiliar["deferred"])


def _worst_cases(conditions: list[Condition], rows: dict[str, Rows]) -> Iterable[tuple[Condition, Rows]]:
    """For each budget, every row's worst outcome when clean or under any attack within it, on the rows all share."""
    attacks, names = [condition for condition in conditions if condition.threat in ATTACKS], ["clean"]
    for norm, epsilon in dict.fromkeys((c.settings["norm"], c.settings["epsilon"]) for c in attacks):
        within = [c for c in attacks if c.settings["norm"] == norm and c.settings["epsilon"] <= epsilon]
        parts = [rows["clean"], *(rows[condition.name] for condition in within)]
        count = min(len(part["wrong"]) for part in parts)
        wrong, deferred = worst_case(*(torch.stack([part[c][:count] for part in parts]) for c in ("wrong", "deferred")))
        settings = {"epsilon": epsilon, "norm": norm, "attacks": [{"threat": c.threat} | c.settings for c in within]}
        names.append(attack_name("worst", settings, names))
        yield Condition(names[-1], "worst", settings), {"wrong": wrong, "deferred": deferred}


def _describe(condition: Condition, card: Scorecard, rows: Rows) -> dict[str, Any]:
    return {
        "threat": condition.threat,
        "settings": condition.settings,
        "rows": len(rows["deferred"]),
        "invalid": int(rows["score"].isnan().sum()) if "score" in rows else 0,
        "metrics": {name: estimate._asdict() for name, estimate in card.estimates().items()},
    }
