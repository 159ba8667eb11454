"""The page in headless Chromium, against the saved results."""

import json
import re
import shutil
from pathlib import Path

import pytest
from playwright.sync_api import sync_playwright

from humble_lightning import PGD
from humble_lightning.report.page import write_report
from tests.report.runs import classified, gaussians, overconfident, regressed, study

pytestmark = pytest.mark.slow

NAMES = ["</script><img src=x onerror=alert(1)>", "a_very_long_name_without_a_space" * 3, "eel"]
OPEN_ALL = "document.querySelectorAll('details').forEach(each => each.open = true)"


@pytest.fixture(scope="module")
def browser():
    path = shutil.which("chromium") or shutil.which("google-chrome")
    assert path, "These tests need chromium or google-chrome on the PATH."
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path)


@pytest.fixture(params=[1280, 390], ids=["desk", "phone"])
def visit(request, browser):
    """Opens the page of some runs. It must ask for nothing, log no error and be no wider than the screen."""
    trouble = []

    def opened(*runs, **options):
        write_report(runs, "page.html", NAMES[1])
        page = browser.new_page(viewport={"width": request.param, "height": 844}, offline=True, **options)
        page.on("console", lambda message: trouble.append(message.text))
        page.on("dialog", lambda dialog: (trouble.append(dialog.message), dialog.dismiss()))
        page.on("pageerror", trouble.append)
        page.goto(Path("page.html").resolve().as_uri())
        page.on("request", trouble.append)
        return page

    yield opened
    for context in browser.contexts:
        context.pages[0].evaluate(OPEN_ALL)
        assert context.pages[0].evaluate("document.documentElement.scrollWidth") <= request.param
        context.close()
    assert not trouble


def saved(results):
    return json.loads((results.folder / "results.json").read_text())["conditions"]


def assert_shows(locator, *values):
    """Each number in the text is the value, to the digits that it has."""
    shown = re.findall(r"-?\d+(?:\.\d+)?", locator.inner_text().replace(",", ""))
    assert len(shown) == len(values)
    for text, value in zip(shown, values, strict=True):
        assert float(text) == pytest.approx(value, abs=0.5001 * 10 ** -len(text.partition(".")[2]))


def percent(estimate):
    return [100 * estimate[key] for key in ("value", "low", "high")]


def assert_tables(rows, entries, headings):
    assert rows.count() == len(entries)
    for row, entry in zip(rows.all(), entries, strict=True):
        for metric, heading in headings.items():
            assert_shows(row.locator(f"[data-label='{heading}']"), *percent(entry["metrics"][metric]))


@pytest.mark.parametrize("scripts", [True, False])
def test_a_run_shows_its_saved_results(visit, scripts):
    results = classified(overconfident(600), names=NAMES, attacks=[PGD(0.5, 2, bounds=None)])
    conditions = saved(results)
    clean = conditions["clean"]
    page = visit(results, java_script_enabled=scripts)
    answered, wrong = page.locator(".answer dd").all()[:2]
    deferral = percent(clean["metrics"]["deferral"])
    assert_shows(answered, 600, 100 - deferral[0], *deferral)
    assert_shows(wrong, *percent(clean["metrics"]["risk"]), 100 - percent(clean["metrics"]["accuracy"])[0])
    assert wrong.bounding_box()["y"] < 600
    headings = {"deferral": "Deferred %", "risk": "Risk %"}
    assert_tables(page.locator(".conditions tbody tr"), [clean, conditions["pgd"]], headings | {"ece": "ECE %"})
    assert_tables(page.locator(".parts tbody tr"), clean["classes"], headings)
    assert page.locator(".parts tbody th").all_text_contents() == NAMES
    assert page.get_by_role("slider").is_visible() == scripts
    assert all(image.evaluate("image => image.naturalWidth") for image in page.locator("img").all())


def test_the_slider_shows_what_that_setting_would_fit(visit):
    test, names = overconfident(600), ["cat", "dog", "eel"]
    page = visit(classified(test, names=names))
    for step, rate in ((0, 0), (4, 0.1), (12, 0.5)):
        page.get_by_role("slider").fill(str(step))
        assert page.locator("[data-field=setting]").inner_text() == f"deferral={rate}"
        refitted = classified(test, test, names=names, deferral=rate, trust_split=True)
        clean = saved(refitted)["clean"]
        assert_tables(page.locator(".chosen tbody tr"), [clean, *clean["classes"]], {"risk": "Risk %"})
        if rate:
            assert_shows(page.locator("[data-field=threshold]"), refitted.summary["threshold"])


def test_a_regression_shows_its_ranges_in_the_dark(visit):
    results = regressed(gaussians(400))
    page = visit(results, color_scheme="dark")
    for row, part in zip(page.locator(".parts tbody tr").all(), saved(results)["clean"]["classes"], strict=True):
        assert_shows(row.locator("[data-label=RMSE]"), *part["metrics"]["rmse"].values())
    red = re.search(r"\d+", page.evaluate("getComputedStyle(document.body).backgroundColor"))[0]
    assert int(red) < 50


def test_a_study_shows_its_best_run_and_every_runs_figures(visit):
    runs = study(overconfident(600), dict(zip(NAMES, (0, 5, 9), strict=True)))
    page = visit(*runs)
    assert f"'{NAMES[0]}' has the lowest risk" in page.locator(".answer dd").first.inner_text()
    rows = page.locator(".threat > table tbody tr")
    assert_tables(rows, [saved(run)["clean"] for run in runs], {"risk": "Risk %", "accuracy": "Accuracy %"})
    assert not page.locator("#run-2").is_visible()
    page.locator("#costs a").nth(1).click()
    assert page.locator("#run-2").is_visible()
