"""Each figure's artists, against values worked out from the inputs or the predictor's answers."""

import math
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from scipy import special, stats
from sklearn.calibration import calibration_curve
from torch import nn

from humble_lightning import PGD, AdaptivePGD, MCDropout, Shift
from humble_lightning.evaluation import Results
from humble_lightning.report import figures
from tests.helpers import Project, blobs, trained
from tests.report.runs import Gaussian, batches, classified, gaussians, overconfident, regressed, run_test

IMAGES = {"shape": (1, 4, 4), "noise": 0.6}
NAMES = ["cat", "dog", "eel"]


def image_run(folder, module, test, calibration, **options):
    unfamiliar = blobs(60, 9, shape=(1, 4, 4), noise=3)
    attacks = [PGD(8 / 255, 2, sweep=[16 / 255, 2 / 255]), AdaptivePGD(8 / 255, 2, rows=40), PGD(0.5, 2, norm="l2")]
    shifts = [Shift("noise", (5, 1)), Shift("contrast", (2, 4))]
    options |= {"attacks": attacks, "shifts": shifts, "ood": batches(*unfamiliar), "output_dir": folder}
    watch = run_test(module, calibration, test, MCDropout(5), **options)
    return SimpleNamespace(
        results=watch.results[0], predictor=watch.predictor, x=test[0], y=test[1], unfamiliar=unfamiliar[0]
    )


@pytest.fixture(scope="module")
def classifier(tmp_path_factory):
    torch.manual_seed(0)
    net = trained(nn.Sequential(nn.Flatten(), nn.Dropout(0.1), nn.Linear(16, 3)), **IMAGES)
    run = image_run(
        tmp_path_factory.mktemp("run"), Project(net), blobs(300, 3, **IMAGES), blobs(200, 2, **IMAGES), names=NAMES
    )

    def outcome(x):
        answer = run.predictor(x)
        wrong = (answer.label != run.y[: len(x)]).numpy()
        return SimpleNamespace(answer=answer, wrong=wrong, error=wrong.astype(float), deferred=answer.deferred.numpy())

    run.outcome = torch.no_grad()(outcome)
    return run


@pytest.fixture(scope="module")
def regressor(tmp_path_factory):
    class Net(nn.Sequential):
        def forward(self, x):
            mean, spread = super().forward(x).chunk(2, 1)
            return torch.cat([mean, spread.exp()], 1)

    def rows(count, seed):
        x = blobs(count, seed, **IMAGES)[0]
        return x, x.flatten(1)[:, :2] + 0.3 * torch.randn(count, 2)

    torch.manual_seed(0)
    module = Gaussian(Net(nn.Flatten(), nn.Dropout(0.1), nn.Linear(16, 4)))
    run = image_run(tmp_path_factory.mktemp("run"), module, rows(300, 3), rows(200, 2), output="mean_var")

    def outcome(x):
        answer = run.predictor(x)
        y = run.y[: len(x)]
        wrong = ((y < answer.lower) | (y > answer.upper)).any(1).numpy()
        error = (answer.mean - y).abs().mean(1).numpy()
        return SimpleNamespace(answer=answer, wrong=wrong, error=error, deferred=answer.deferred.numpy())

    run.outcome = torch.no_grad()(outcome)
    return run


@pytest.fixture(params=["classifier", "regressor"])
def run(request):
    return request.getfixturevalue(request.param)


def labelled(axes):
    """Each line of the legend, as its x and y."""
    return {line.get_label(): line.get_xydata().T for line in axes.lines if not line.get_label().startswith("_")}


def exact_interval(hits, rows):
    return tuple(stats.binomtest(int(hits), int(rows)).proportion_ci())


def band_at(axes, number, x):
    vertices = axes.collections[number].get_paths()[0].vertices
    heights = vertices[np.isclose(vertices[:, 0], x), 1]
    return heights.min(), heights.max()


def reliability_points(results):
    """Returns the points' x and y, the ends of their bars, and the counts under them."""
    (axes,) = figures.reliability(results).axes
    points, _, (bars,) = axes.containers[0]
    ends = np.array(bars.get_segments())[:, :, 1]
    return *points.get_xydata().T, ends, [int(text.get_text()) for text in axes.texts]


@pytest.mark.slow
@pytest.mark.parametrize("rows", [20, 1500, 45_000])
def test_the_reliability_diagram_holds_every_row(rows):
    logits, labels = overconfident(rows)
    confidence = special.softmax(logits.double().numpy(), axis=1).max(1)
    right = (logits.argmax(1) == labels).numpy()
    accuracy, mean_confidence = calibration_curve(right, confidence, n_bins=15, strategy="uniform")
    counts = np.histogram(confidence, 15, (0, 1))[0]
    counts = counts[counts > 0]

    stated, observed, ends, shown_counts = reliability_points(classified((logits, labels)))
    assert shown_counts == counts.tolist()
    assert sum(shown_counts) == rows
    assert_allclose(stated, mean_confidence, atol=1e-6)
    assert_allclose(observed, accuracy, atol=1e-9)
    assert_allclose(ends, [exact_interval(round(a * n), n) for a, n in zip(accuracy, counts, strict=True)], atol=1e-8)


def test_regression_reliability_is_the_share_inside_each_central_interval(regressor):
    answer = regressor.outcome(regressor.x).answer
    quantile = stats.norm.cdf(regressor.y[:, None], answer.draw_means, answer.draw_variances.sqrt()).mean(1)
    stated, observed, ends, counts = reliability_points(regressor.results)
    assert_allclose(stated, [0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95])
    assert_allclose(observed, [np.mean(abs(quantile - 0.5) <= level / 2) for level in stated])
    assert ((ends[:, 0] <= observed) & (observed <= ends[:, 1])).all()
    assert counts == [300] * 10


def test_an_empty_reliability_curve_draws_nothing():
    results = classified(overconfident(30))
    results.summary["reliability"] |= {"stated": [], "hits": [], "rows": []}
    assert figures.reliability(results) is None
    assert "reliability" not in dict(figures.all_figures(results))


def test_risk_against_coverage_and_the_gates_dot(run):
    (axes,) = figures.risk_coverage(run.results).axes
    inputs = {
        "Clean": run.x,
        "Direct PGD, L∞ 8/255": PGD(8 / 255, 2)(run.predictor, run.x, run.y),
    }
    curves = labelled(axes)
    evaded = run.outcome(AdaptivePGD(8 / 255, 2)(run.predictor, run.x[:40], run.y[:40]))
    only_the_gate = [[1 - evaded.deferred.mean()], [evaded.error[~evaded.deferred].mean()]]
    assert_allclose(curves.pop("Adaptive PGD, L∞ 8/255"), only_the_gate, atol=1e-5)
    assert list(curves) == list(inputs)
    for (label, x), dot in zip(inputs.items(), axes.lines[1::2], strict=True):
        outcome = run.outcome(x)
        surest_first = outcome.error[outcome.answer.score.argsort()]
        answered = np.arange(10, len(x) + 1)
        assert_allclose(curves[label], [answered / len(x), [surest_first[:n].mean() for n in answered]], atol=1e-5)
        gate = [1 - outcome.deferred.mean(), outcome.error[~outcome.deferred].mean()]
        assert_allclose(dot.get_xydata(), [gate], atol=1e-5)


def test_rows_without_an_answer_do_not_lower_the_error_curve():
    outputs, target = gaussians(1000)
    outputs[-200:] = math.nan
    coverage, error = labelled(figures.risk_coverage(regressed((outputs, target))).axes[0])["Clean"]
    assert coverage[-1] == 0.8
    assert error[-1] == pytest.approx(float((outputs[:800, :2] - target[:800]).abs().mean()))


def test_a_handful_of_rows_still_gives_a_curve():
    coverage, _ = labelled(figures.risk_coverage(classified(overconfident(6))).axes[0])["Clean"]
    assert_allclose(coverage, [3 / 6, 4 / 6, 5 / 6, 1])


def test_score_histograms_count_each_conditions_rows(run):
    panels = figures.scores(run.results).axes
    inputs = {
        "Clean": run.x,
        "Direct PGD, L∞ 8/255": PGD(8 / 255, 2)(run.predictor, run.x, run.y),
        "Adaptive PGD, L∞ 8/255": AdaptivePGD(8 / 255, 2)(run.predictor, run.x[:40], run.y[:40]),
        "Unfamiliar inputs": run.unfamiliar,
    }
    for axes, (label, x) in zip(panels, inputs.items(), strict=True):
        answer = run.outcome(x).answer
        counts, edges, _ = axes.patches[0].get_data()
        assert_array_equal(counts, np.histogram(answer.score.double().clamp(edges[0], edges[-1]), edges)[0])
        assert axes.texts[0].get_text() == f"{label}: {answer.deferred.double().mean():.0%} deferred"
        assert axes.lines[0].get_xdata()[0] == run.predictor.threshold


@pytest.mark.parametrize("sharpness", [1e-12, 2, 60, 3000], ids=["all tied", "spread", "many decades", "mostly zero"])
def test_the_bars_right_of_the_threshold_are_the_deferred_rows(sharpness):
    results = classified(overconfident(500, sharpness), overconfident(200, sharpness))
    (axes,) = figures.scores(results).axes
    counts, edges, _ = axes.patches[0].get_data()
    threshold = axes.lines[0].get_xdata()[0]
    deferred = int(results.rows["clean"]["deferred"].sum())
    assert counts[edges[:-1] >= threshold].sum() == deferred
    assert counts[edges[1:] <= threshold].sum() == 500 - deferred
    assert axes.get_xlim()[0] <= threshold <= axes.get_xlim()[1]
    assert "one minus confidence" in axes.get_xlabel()


def test_a_gate_that_defers_everything_has_no_threshold_dot_or_risk_to_draw():
    results = classified(overconfident(50), overconfident(20), max_risk=0.001, attacks=[PGD(0.1, 1, bounds=None)])
    axes = figures.scores(results).axes[0]
    assert axes.patches[0].get_data().values.sum() == 50
    assert not axes.lines
    assert "threshold" not in axes.get_title("left")
    assert [line.get_marker() for line in figures.risk_coverage(results).axes[0].lines] == ["None", "None"]
    assert [axes.get_ylabel() for axes in figures.risk_by_epsilon(results).axes] == ["Wrong and\nanswered"]


def test_the_split_shows_right_wrong_and_unfamiliar_rows(run):
    def split(x):
        answer = run.outcome(x).answer
        return np.array([part.reshape(len(x), -1).sum(1) for part in (answer.aleatoric, answer.epistemic)])

    groups = labelled(figures.uncertainty_split(run.results).axes[0])
    wrong = run.outcome(run.x).wrong
    assert list(groups) == ["Unfamiliar", "Right", "Wrong"]
    assert_allclose(groups["Unfamiliar"], split(run.unfamiliar), atol=1e-5)
    assert_allclose(groups["Right"], split(run.x)[:, ~wrong], atol=1e-5)
    assert_allclose(groups["Wrong"], split(run.x)[:, wrong], atol=1e-5)


def test_the_split_samples_all_of_a_sorted_data_set_and_names_no_empty_group():
    def groups(wrong):
        rows = {"aleatoric": torch.arange(10_000.0), "epistemic": torch.ones(10_000), "wrong": wrong}
        return labelled(figures.uncertainty_split(Results({}, {"clean": rows})).axes[0])

    shown = groups(torch.arange(10_000) >= 7000)
    assert [len(shown[label][0]) for label in ("Right", "Wrong")] == [1400, 600]
    assert list(groups(torch.zeros(10_000, dtype=torch.bool))) == ["Right"]


def test_harm_against_the_budget_starts_from_the_attacked_rows(run):
    top, bottom = figures.risk_by_epsilon(run.results).axes
    attacks = {"Direct PGD": (PGD, [0, 2, 8, 16], 300), "Adaptive PGD": (AdaptivePGD, [0, 8], 40)}
    assert list(labelled(top)) == list(attacks)
    for number, (label, (kind, budgets, rows)) in enumerate(attacks.items()):
        for place, budget in enumerate(budgets):
            epsilon = budget / 255
            outcome = run.outcome(kind(epsilon, 2)(run.predictor, run.x[:rows], run.y[:rows]))
            errors = (outcome.wrong & ~outcome.deferred).sum()
            for axes, among in ((top, rows), (bottom, (~outcome.deferred).sum())):
                assert_allclose(labelled(axes)[label][:, place], [epsilon, errors / among])
                assert_allclose(band_at(axes, number, epsilon), exact_interval(errors, among), atol=1e-8)
    assert [tick.get_text() for tick in bottom.get_xticklabels()] == ["0", "2", "8", "16"]
    assert_allclose(bottom.get_xticks() * 255, [0, 2, 8, 16])
    assert bottom.get_xlabel() == "Epsilon, L∞, in 255ths"


def test_attacks_of_different_effort_have_a_line_each():
    attacks = [PGD(epsilon, steps, norm="l2", bounds=None) for epsilon, steps in [(0.5, 1), (0.2, 3), (1.0, 1)]]
    axes = figures.risk_by_epsilon(classified(overconfident(50), attacks=attacks)).axes[-1]
    assert [list(x) for x, _ in labelled(axes).values()] == [[0, 0.5, 1], [0, 0.2]]
    assert len({line.get_linestyle() for line in axes.lines}) == 2
    assert axes.get_xlabel() == "Epsilon, L2"


def shift_panels(run, measures):
    """Checks each panel's lines against its measure of an outcome, and returns the panels."""
    panels = figures.shift(run.results).axes
    assert [axes.get_ylabel() for axes in panels] == list(measures)
    for name, severities in {"noise": [1, 5], "contrast": [2, 4]}.items():
        outcomes = [run.outcome(x) for x in (run.x, *(Shift(name)(run.x, severity) for severity in severities))]
        for axes, measure in zip(panels, measures.values(), strict=True):
            assert_allclose(labelled(axes)[name], [[0, *severities], list(map(measure, outcomes))], atol=1e-5)
    return panels


def test_classification_under_shift(classifier):
    def ece(outcome):
        confidence = outcome.answer.confidence.double().numpy()
        gaps = np.bincount(np.ceil(15 * confidence).astype(int), ~outcome.wrong - confidence)
        return abs(gaps).sum() / len(confidence)

    measures = {"Accuracy": lambda o: 1 - o.wrong.mean(), "ECE": ece, "Deferred": lambda o: o.deferred.mean()}
    accuracy, *_ = shift_panels(classifier, measures)
    right = (~classifier.outcome(Shift("noise")(classifier.x, 5)).wrong).sum()
    assert_allclose(band_at(accuracy, 0, 5), exact_interval(right, 300), atol=1e-8)
    assert accuracy.yaxis.get_major_formatter()(0.5).endswith("%")


def test_regression_under_shift(regressor):
    def rmse(outcome):
        return float((outcome.answer.mean - regressor.y).square().mean().sqrt())

    def nll(outcome):
        means = outcome.answer.draw_means
        densities = stats.norm.pdf(regressor.y[:, None], means, outcome.answer.draw_variances.sqrt())
        return -np.log(densities.prod(2).mean(1)).mean()

    error, *_ = shift_panels(regressor, {"RMSE": rmse, "NLL": nll, "Deferred": lambda o: o.deferred.mean()})
    assert "%" not in error.yaxis.get_major_formatter()(0.5)


@pytest.mark.parametrize("name", ["deferred", "confidently_wrong"])
def test_galleries_show_the_extreme_rows_with_their_own_captions(run, name):
    outcome = run.outcome(run.x)
    answer = outcome.answer
    if name == "deferred":
        rows = [row for row in (-answer.score).argsort().tolist() if outcome.deferred[row]][:12]
    else:
        rows = [row for row in answer.score.argsort().tolist() if outcome.wrong[row] and not outcome.deferred[row]][:12]

    def caption(row):
        if run.y.is_floating_point():
            return f"says {answer.mean[row, 0]:.3g}\nis {run.y[row, 0]:.3g}"
        return f"says {NAMES[answer.label[row]]} ({answer.confidence[row]:.0%})\nis {NAMES[run.y[row]]}"

    (axes,) = figures.gallery(run.results, name).axes
    assert len(rows) == 12
    assert [text.get_text() for text in axes.texts] == [caption(row) for row in rows]
    for row, image, text in zip(rows, axes.images, axes.texts, strict=True):
        assert_allclose(image.get_array(), run.x[row, 0, :, :, None].expand(4, 4, 3))
        left, right, bottom, _ = image.get_extent()
        x, y = text.get_position()
        assert left < x < right
        assert 0 < y - bottom < 0.1


@pytest.mark.slow
def test_saved_results_give_the_same_figures(run):
    saved = dict(figures.all_figures(Results.load(run.results.folder)))
    lacking = {"novelty", "learning", "confusions" if run.y.is_floating_point() else "residuals"}
    assert list(saved) == [name for name in figures.FIGURES if name not in lacking]
    for name, figure in saved.items():
        for axes, original in zip(figure.axes, figures.FIGURES[name](run.results).axes, strict=True):
            for line, expected in zip(axes.lines, original.lines, strict=True):
                assert_array_equal(line.get_xydata(), expected.get_xydata())


def test_only_figures_with_data_are_drawn():
    results = classified(overconfident(30))
    results.galleries["deferred"] = []
    assert list(dict(figures.all_figures(results))) == ["reliability", "risk_coverage", "confusions", "scores"]
    results = regressed(gaussians(30))
    for column in ("score", "error"):
        results.rows["clean"][column] = torch.full((30,), math.nan)
    assert list(dict(figures.all_figures(results))) == ["reliability", "residuals"]


def test_no_legend_covers_a_panel_or_its_labels(classifier):
    for name, figure in figures.all_figures(classifier.results):
        figure.draw_without_rendering()
        for legend in filter(None, (axes.get_legend() for axes in figure.axes)):
            taken = [box for axes in figure.axes for box in (axes.bbox, axes.xaxis.label.get_window_extent())]
            assert not legend.get_window_extent().count_overlaps([box for box in taken if box.height]), name
