"""Figures by class, slice and group."""

from pathlib import Path

import numpy as np
import pytest
import torch
from scipy.stats import binomtest
from sklearn.cluster import KMeans
from torch import nn

from benchmarks.promises import Clinic, population, sample
from humble_lightning import HumbleError, Results, calibrate, evaluate, write_report

STORED = nn.Identity()


def test_a_rare_class_has_its_own_figures_and_is_named():
    names = ["healthy", "sick"]
    predictor = calibrate(STORED, [sample(Clinic(4000, 1, 0.02), 0)], conformal=0.9, names=names)
    logits, sick, _ = sample(Clinic(10_000, 1, 0.02), 1)
    evaluate(predictor, [(logits, sick)]).save("results")
    results = Results.load("results")
    answer = predictor(logits[sick == 1])
    counts = {
        "deferral": answer.deferred,
        "misses": ~answer.deferred & (answer.label == 0),
        "set_coverage": answer.label_set[:, 1],
    }
    for name, flags in counts.items():
        test = binomtest(int(flags.sum()), len(flags))
        assert results.by_class()["sick"][name] == pytest.approx((test.statistic, *test.proportion_ci()))
    warnings = " ".join(results.warnings)
    assert "The class 'sick' is deferred in" in warnings
    assert "chance" not in warnings


@pytest.mark.parametrize("classes", [2, 4])
def test_guessing_the_common_class_is_no_better_than_chance(classes):
    target = (torch.rand(5000) < 0.03) * torch.randint(1, classes, (5000,))
    logits = torch.randn(5000, classes) + 5 * (torch.arange(classes) == 0)
    assert "chance" in " ".join(evaluate(STORED, [(logits, target)]).warnings)


def test_a_slice_that_fares_worse_is_named_and_stays_text():
    predictor = calibrate(STORED, [sample(Clinic(1000, 1), 0)])
    logits, sick, _ = sample(Clinic(1500, 1), 1)
    sites = ["north", "south", "<b>east"] * 500
    logits[2::3] *= -1
    results = evaluate(predictor, [{"x": logits, "y": sick, "site": sites}], slices="site")
    answer = predictor(logits[2::3])
    risk = (answer.label != sick[2::3])[~answer.deferred].double().mean()
    assert results.by_slice()["<b>east"]["risk"].value == pytest.approx(float(risk))
    assert "The slice '<b>east' is answered wrongly" in " ".join(results.warnings)
    write_report(results, "report.html")
    assert "<th>&lt;b&gt;east</th>" in Path("report.html").read_text()


def test_clusters_found_elsewhere_get_their_own_coverage():
    clusters = KMeans(3, random_state=0).fit(sample(Clinic(500, 1), 2)[0])
    predictor = calibrate(STORED, [sample(Clinic(1000, 1), 0)], conformal=0.9)
    logits, sick, _ = sample(Clinic(1500, 1), 1)
    results = evaluate(predictor, [(logits, sick)], slices=lambda batch: clusters.predict(batch[0]))
    covered = predictor(logits).label_set.gather(1, sick[:, None])[:, 0].numpy()
    for name, figures in results.by_slice().items():
        assert figures["set_coverage"].value == pytest.approx(covered[clusters.predict(logits) == int(name)].mean())


def test_regression_is_broken_down_by_its_predicted_value():
    means = torch.rand(2000, 1)
    target = means + torch.randn(2000, 1) * (0.05 + (means > 0.8))
    predictor = calibrate(STORED, [(means[:1000], target[:1000])], task="regression")
    ranges = list(evaluate(predictor, [(means[1000:], target[1000:])]).by_class().values())
    assert [each["set_coverage"].value > 0.95 for each in ranges] == [True] * 4 + [False]


@pytest.mark.slow
@pytest.mark.parametrize("rows", [20, None])
def test_intervals_count_groups(rows):
    predictor = calibrate(STORED, [sample(Clinic(1000, 1), 999)])
    truth = evaluate(predictor, [sample(Clinic(30_000, rows), 1000)[:2]])
    hits = []
    for seed in range(100):
        results = evaluate(predictor, [sample(Clinic(60, rows), seed)], groups=2)
        estimates = {name: results.estimate("clean", name) for name in ("accuracy", "nll", "deferral", "risk")}
        hits.append([low <= truth[f"clean/{name}"] <= high for name, (_, low, high) in estimates.items()])
    assert np.mean(hits, axis=0).min() >= 0.89


def test_a_group_on_both_sides_is_a_leak():
    predictor = calibrate(STORED, [sample(Clinic(50, 4), 0)], groups=2)
    logits, sick, patient = sample(Clinic(50, 4), 1)
    assert evaluate(predictor, [(logits, sick, patient + 50)]).conditions["clean"]["groups"] == 50
    with pytest.raises(HumbleError, match="1 groups have both test and calibration rows"):
        evaluate(predictor, [(logits, sick, patient + 49)])


def test_stored_outputs_need_three_lines():
    logits, sick = (part.numpy() for part in population(0.5))
    predictor = calibrate(nn.Identity(), [(logits[:3000], sick[:3000])], max_risk=0.05)
    results = evaluate(predictor, [(logits[3000:9000], sick[3000:9000])])
    write_report(results, "report.html")
    assert 0.03 < results["clean/risk"] < 0.055
    assert "at most 5.00%" in Path("report.html").read_text()
