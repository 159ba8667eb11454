import base64
import html
import io
import re
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from rich.console import Console

from humble_lightning.evaluation import Results
from humble_lightning.report import figures
from humble_lightning.report.page import write_report
from humble_lightning.report.tables import print_results
from tests.report.runs import classified, overconfident


@pytest.fixture
def results():
    return classified(overconfident(300), name="first")


def page_of(*runs):
    write_report(runs, Path("page.html"), "Title")
    return Path("page.html").read_text()


def images_of(page):
    found = re.findall(r'<img [^>]*alt="([^"]+)" src="data:image/webp;base64,([^"]+)"', page)
    return {name: pixels(base64.b64decode(content)) for name, content in found}


def pixels(content):
    return np.asarray(Image.open(io.BytesIO(content)).convert("RGB"), dtype=float)


@pytest.mark.slow
def test_a_stored_reliability_diagram_is_never_shown_and_stored_galleries_are(results):
    (results.folder / "figures").mkdir()
    (results.folder / "figures" / "reliability.png").write_bytes(b"a bare diagonal")
    Image.new("RGB", (8, 8), (200, 20, 20)).save(results.folder / "figures" / "deferred.png")
    saved = Results.load(results.folder)
    images = images_of(page_of(saved))
    assert abs(images["reliability"] - pixels(figures.as_png(figures.reliability(results)))).mean() < 0.5
    assert abs(images["deferred"] - (200, 20, 20)).max() < 5
    saved.summary["reliability"] |= {"stated": [], "hits": [], "rows": []}
    assert list(images_of(page_of(saved))) == ["risk coverage", "confusions", "scores", "deferred"]


@pytest.mark.slow
def test_each_run_says_what_was_measured_and_whether_it_was_checked(results):
    def named(name, **additions):
        summary = {key: value for key, value in results.summary.items() if key != "adapter"}
        return Results(summary | {"name": name} | additions, results.rows)

    page = page_of(
        named("checked", adapter={"description": "The network is <b>ema</b>.", "checked": True}),
        named("guessed", adapter={"description": "The network is forward.", "checked": False}),
        named("none", adapter=None),
        named("absent"),
    )
    assert "<b>ema" not in page
    _, checked, guessed, *older = html.unescape(page).split('<details class="run">')
    assert "The network is <b>ema</b>. This was checked against the project's own step." in checked
    assert "The network is forward. This was not checked against the project's own step." in guessed
    assert ["<li>What was measured was not checked" in part for part in (checked, guessed)] == [False, True]
    assert [part for part in older if "own step" in part] == []


@pytest.mark.slow
def test_the_meaning_of_wrong_comes_from_the_results(results):
    results.summary["wrong_means"] = "A row is wrong when it is < 1."
    assert "A row is wrong when it is &lt; 1." in page_of(results)
    del results.summary["wrong_means"]
    assert "None" not in page_of(results).replace("None was found", "")


@pytest.mark.slow
def test_unknown_metrics_are_shown_as_plain_numbers(results):
    clean = results.conditions["clean"]
    clean["metrics"]["mean_overlap"] = {"value": 0.625, "low": 0.5, "high": 0.75}
    clean["metrics"]["edge_error"] = {"value": 0.375, "low": None, "high": None}
    results.conditions["fog"] = clean | {"threat": "shift", "settings": {"shift": "fog", "severity": 2}}
    results.rows["fog"] = results.rows["clean"]
    results.summary["headline"] = ["mean_overlap", "accuracy"]

    main, more = page_of(results).split("every metric")[:2]
    assert "<th>Mean overlap</th><th>Accuracy %</th>" in main
    assert "<span>0.625</span> <small>0.500 to 0.750</small>" in main
    assert "<th>Edge error</th>" in more
    assert "<span>0.375</span>" in more
    assert figures.shift(results).axes[0].get_ylabel() == "Mean overlap"
    print_results([results], Console(file=(terminal := io.StringIO())))
    assert "0.625  0.500 to 0.750" in terminal.getvalue()


def test_released_results_get_every_figure_that_their_rows_allow():
    released = Results.load(Path(__file__).parents[1] / "formats" / "version_1")
    assert list(images_of(page_of(released))) == ["reliability", "risk coverage", "scores", "uncertainty split"]
