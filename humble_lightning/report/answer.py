"""What one run shows, in a few sentences. The page's first screen and the terminal both say them."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from humble_lightning.evaluation.conditions import ATTACKS
from humble_lightning.evaluation.results import Results
from humble_lightning.report import wording
from humble_lightning.report.wording import stated

#: What each check looks for, by its name.
CHECKS = {
    "chance": "a model no better than chance",
    "score": "a score that misses errors",
    "invalid": "invalid outputs",
    "calibration": "rows unlike the calibration rows",
    "draws": "draws that hardly differ",
    "classes": "a class or range that fares much worse",
    "slices": "a slice that fares much worse",
    "masked": "masked gradients",
}


class Line(NamedTuple):
    """A sentence or two under a heading of a word or two."""

    topic: str
    text: str


def answer(results: Results) -> list[Line]:
    """At most seven lines."""
    parts = {
        "Answered": _answered(results),
        "Wrong": _wrong(results),
        "Promised": _promised(results),
        "Served worst": _served_worst(results),
        "Under attack": _attacked(results),
        "Unfamiliar": _unfamiliar(results),
        "Checked": _checked(results),
    }
    return [Line(topic, text) for topic, sentences in parts.items() if (text := " ".join(sentences))]


def findings(results: Results) -> list[str]:
    """All that the reader should be warned of."""
    return [*[wording.NOT_CHECKED] * wording.is_unchecked(results.summary), *results.warnings]


def _answered(results: Results) -> Iterator[str]:
    clean = results.conditions["clean"]
    deferral = results.estimate("clean", "deferral")
    rows = f"{clean['rows']:,} cases" + (f" from {clean['groups']:,} groups" if clean.get("groups") else "")
    yield f"Of {rows}, it answers {1 - deferral.value:.1%} and hands {stated('deferral', deferral)} to a person."


def _wrong(results: Results) -> Iterator[str]:
    metrics = results.conditions["clean"]["metrics"]
    risk = results.estimate("clean", "risk")
    if math.isnan(risk.value):
        yield "It gives no answers."
    elif "answered_rmse" in metrics:
        yield f"Its answers are typically off by {stated('rmse', results.estimate('clean', 'answered_rmse'))}, as RMSE."
        yield f"In {stated('risk', risk)} of them the truth lies outside the predicted range."
    else:
        what = "of its answers" if not results.summary.get("wrong_means") else "of an answered case's labels"
        without_gate = float(results.rows["clean"]["wrong"].double().mean())
        yield f"{stated('risk', risk)} {what} are wrong. Answering every case would make that {without_gate:.1%}."
    if "missed" in metrics:
        yield f"Its flags miss {stated('missed', results.estimate('clean', 'missed'))} of what is to be found."


def _promised(results: Results) -> Iterator[str]:
    fitted = results.summary["calibration"] or {}
    promises = []
    if fitted.get("max_risk"):
        promises.append(f"with {fitted['confidence']:.0%} confidence, the risk is at most {fitted['max_risk']:.2%}")
    if fitted.get("max_missed"):
        how = f"with {fitted['missed_confidence']:.0%} confidence" if fitted["missed_confidence"] else "on average"
        promises.append(f"{how}, its flags miss at most {fitted['max_missed']:.2%}")
    elif fitted.get("coverage"):
        kind = "predicted ranges" if "rmse" in results.conditions["clean"]["metrics"] else "sets of labels"
        promises.append(f"on average, its {kind} hold the truth at least {fitted['coverage']:.1%} of the time")
    if not promises:
        yield "No error rate is guaranteed. Set max_risk or max_missed for that."
    elif not fitted["guaranteed"]:
        yield f"Nothing is guaranteed, for a reason given below. The aim was that {' and '.join(promises)}."
    else:
        yield f"{wording.readable('; '.join(promises))}."
        yield "That holds for cases like the calibration cases, and not under attack or shift."
        yield from ["Each group weighs the same in it."] * bool(fitted.get("groups"))


def _served_worst(results: Results) -> Iterator[str]:
    kinds = {results.summary.get("part_name", "class"): results.by_class(), "slice": results.by_slice()}
    for kind, parts in kinds.items():
        for metric, words in (("rmse", "the RMSE is"), ("misses", "the share answered wrongly is")):
            values = {name: own[metric] for name, own in parts.items() if metric in own}
            if len(values) > 1 and any(each.value for each in values.values()):
                worst = max(values, key=lambda name: values[name].value)
                gated = "deferral" in parts[worst]
                what = words if gated else "the share missed with no gate is"
                yield f"For the {kind} '{worst}', {what} {stated(metric, values[worst])}."
                break
    deferrals = {name: own["deferral"] for name, own in results.by_class().items() if "deferral" in own}
    if len(deferrals) > 1 and deferrals[most := max(deferrals, key=lambda name: deferrals[name].value)].value:
        yield f"'{most}' is handed over most, in {stated('deferral', deferrals[most])} of its cases."


def _attacked(results: Results) -> Iterator[str]:
    names = [name for name, condition in results.conditions.items() if condition["threat"] in ("worst", *ATTACKS)]
    if names:
        # The first of each kind bears its plain name, and has the budget that the user set.
        name = "worst" if "worst" in names else names[0]
        condition = results.conditions[name]
        share = stated("wrong_answered", results.estimate(name, "wrong_answered"))
        yield f"{wording.title(condition)}: {share} of {condition['rows']:,} cases get a wrong answer."
        yield "A stronger attack may do more harm."


def _unfamiliar(results: Results) -> Iterator[str]:
    if "ood" in results.conditions:
        share = stated("deferral", results.estimate("ood", "deferral"))
        yield f"It hands over {share} of {results.conditions['ood']['rows']:,} inputs from other data."


def _checked(results: Results) -> Iterator[str]:
    clean = results.conditions["clean"]
    applies = {
        "calibration": "error" in (results.summary["calibration"] or {}),
        "draws": results.summary["draws"] > 1,
        "classes": any("deferral" in part["metrics"] for part in clean.get("classes", ())),
        "slices": "slices" in clean,
        "masked": bool(results.under("pgd") or results.under("adaptive")),
    }
    yield f"It was checked for {', '.join(words for name, words in CHECKS.items() if applies.get(name, True))}."
    count = len(findings(results))
    yield f"Findings: {count}." if count else "None was found."
