"""The sentences of the first screen say what the results show, and no more."""

import io

from rich.console import Console

from humble_lightning import PGD
from humble_lightning.report.answer import answer
from humble_lightning.report.tables import sections
from humble_lightning.report.terminal import print_answer
from humble_lightning.report.verdicts import study_answer
from tests.report.runs import classified, gaussians, overconfident, regressed, study


def test_the_figures_are_those_of_the_rows():
    logits, labels = overconfident(1200)
    results = classified((logits, labels), names=["cat", "dog", "eel"])
    answered = ~results.rows["clean"]["deferred"]
    wrong = logits.argmax(1) != labels
    misses = {
        name: (wrong & answered)[labels == label].double().mean() for label, name in enumerate(["cat", "dog", "eel"])
    }
    worst = max(misses, key=misses.get)
    lines = dict(answer(results))
    assert lines["Answered"].startswith(f"Of 1,200 cases, it answers {answered.double().mean():.1%} and")
    assert lines["Wrong"].startswith(f"{wrong[answered].double().mean():.1%} (")
    assert f"would make that {wrong.double().mean():.1%}" in lines["Wrong"]
    assert f"'{worst}', the share answered wrongly is {misses[worst]:.1%}" in lines["Served worst"]
    assert lines["Promised"].startswith("No error rate is guaranteed")
    assert "masked" not in lines["Checked"]
    assert lines.keys().isdisjoint({"Under attack", "Unfamiliar"})


def test_a_promise_stands_with_its_conditions_and_only_where_it_holds():
    results = classified(overconfident(300), overconfident(2000, sharpness=8), max_risk=0.2, confidence=0.9)
    assert (
        "With 90% confidence, the risk is at most 20.00%. That holds for cases like"
        in dict(answer(results))["Promised"]
    )
    results.summary["calibration"]["guaranteed"] = False
    assert dict(answer(results))["Promised"].startswith("Nothing is guaranteed")


def test_a_regression_says_what_its_ranges_aim_at():
    lines = dict(answer(regressed(gaussians(300))))
    assert "predicted ranges hold the truth at least 90.0%" in lines["Promised"]
    assert "outside the predicted range" in lines["Wrong"]


def test_a_study_names_the_best_and_those_that_cannot_be_told_from_it():
    runs = study(overconfident(2000, sharpness=4), {"exact": 0, "near": 0.2, "poor": 6}, deferral=0)
    best, other = sorted(runs[:2], key=lambda run: run["clean/risk"])
    (_, text), (_, caveat) = study_answer(sections(runs))
    assert text.startswith(f"Of 3, '{best.name}' has the lowest risk: {best['clean/risk']:.1%} (")
    assert text.endswith(f"). '{other.name}' cannot be told from it.")
    assert "trained once" in caveat
    assert "It beats all others" in study_answer(sections(runs[::2]))[0].text


def test_a_study_speaks_of_the_budget_that_was_set_and_not_of_a_sweep():
    attack = PGD(0.5, 2, bounds=None, sweep=[0.1, 0.9])
    runs = study(overconfident(100), {"exact": 0, "near": 0.2}, attacks=[attack])
    assert [topic for topic, _ in study_answer(sections(runs)) if "PGD" in topic] == ["Direct PGD, L∞ 0.5, 2 steps"]


def test_the_terminal_says_the_same_in_few_lines():
    results = classified(overconfident(300), names=["[bold]cat", "[/dog]", "[red]eel"])
    for number in range(20):
        results.warn("rows", f"Finding {number}.")
    print_answer([results], Console(file=(terminal := io.StringIO())))
    printed = terminal.getvalue().splitlines()
    assert len(printed) == 8
    assert printed[:5] == [f"{topic}: {text}" for topic, text in answer(results)]
