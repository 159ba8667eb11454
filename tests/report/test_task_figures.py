"""The figures that only some runs have, against values worked out from the inputs."""

import numpy as np
import torch
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.metrics import confusion_matrix
from torch import nn

from humble_lightning import calibrate, evaluate
from humble_lightning.report import figures
from tests.helpers import Project, blobs, trained
from tests.report.runs import batches, classified, gaussians, overconfident, regressed, run_test


def written(axes, shape):
    counts = np.zeros(shape)
    for text in axes.texts:
        column, row = text.get_position()
        counts[row, column] = int(text.get_text())
    return counts


def test_confusions_count_answers_and_deferrals():
    logits, labels = overconfident(400)
    results = classified((logits, labels), names=["cat", "dog", "eel"])
    said = logits.argmax(1).masked_fill(results.rows["clean"]["deferred"], 3)
    (axes,) = figures.confusions(results).axes
    assert [label.get_text() for label in axes.get_xticklabels()] == ["cat", "dog", "eel", "deferred"]
    assert_array_equal(written(axes, (3, 4)), confusion_matrix(labels, said)[:3])


def test_of_many_classes_those_with_the_most_errors_are_shown_and_none_of_their_cases_is_lost():
    labels = torch.arange(20).repeat(10)
    logits = 5.0 * nn.functional.one_hot(torch.where(labels >= 8, 0, labels), 20)
    (axes,) = figures.confusions(classified((logits, labels), (logits + torch.rand(200, 20), labels), deferral=0)).axes
    assert [label.get_text() for label in axes.get_yticklabels()] == [str(label) for label in range(8, 20)]
    assert written(axes, (12, 14))[:, 12].tolist() == [10] * 12


def test_residuals_mark_the_targets_outside_their_range():
    outputs, target = gaussians(200)
    results = regressed((outputs, target))
    _, inside, outside = figures.residuals(results).axes[0].lines
    points = torch.stack([outputs[:, 0], target[:, 0] - outputs[:, 0]], 1)
    covered = results.rows["clean"]["covered"]
    assert_allclose(inside.get_xydata(), points[covered], atol=1e-6)
    assert_allclose(outside.get_xydata(), points[~covered], atol=1e-6)


def test_novelty_shows_the_share_above_each_value():
    familiar, other = blobs(100, 3), blobs(50, 4, noise=3)
    net = trained(nn.Sequential(nn.Linear(8, 8), nn.ReLU(), nn.Linear(8, 3)))
    predictor = run_test(Project(net), blobs(200, 2), familiar).predictor
    predictor = calibrate(predictor, batches(*blobs(200, 2)), training=batches(*blobs(200, 1)), novelty="knn")
    *curves, threshold = figures.novelty(evaluate(predictor, batches(*familiar), ood=batches(*other))).axes[0].lines
    for curve, (inputs, _) in zip(curves, (familiar, other), strict=True):
        answer = predictor(inputs)
        values, shares = curve.get_data()
        assert_allclose(values, answer.novelty.sort().values, atol=1e-5)
        assert_allclose(shares, [(values > value).mean() for value in values], atol=1e-9)
        assert (values > threshold.get_xdata()[0]).sum() == answer.unfamiliar.sum()


def test_learning_curves_plot_each_round():
    results = classified(overconfident(30))
    rounds = [
        {"labels": 10, "value": 0.5, "low": 0.4, "high": 0.6},
        {"labels": 30, "value": 0.8, "low": 0.7, "high": 1},
    ]
    results.summary["learning"] = {"metric": "accuracy", "curves": {"random": rounds}}
    assert figures.learning(results).axes[0].lines[0].get_xydata().tolist() == [[10, 0.5], [30, 0.8]]
