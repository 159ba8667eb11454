import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from sklearn import metrics as sk

from humble_lightning import HumbleError
from humble_lightning import metrics as m


def predictions(rows=500, classes=4, seed=0):
    generator = torch.Generator().manual_seed(seed)
    probs = (2 * torch.randn(rows, classes, generator=generator)).softmax(1)
    return probs, torch.multinomial(probs.sqrt(), 1, generator=generator)[:, 0]


def binned_gap(confidence, right, groups):
    return sum(abs(right[groups == g].sum() - confidence[groups == g].sum()) for g in np.unique(groups)) / len(right)


def test_full_confidence_falls_in_the_last_bin():
    probs, target = torch.tensor([[0.95, 0.05], [1.0, 0.0]]), torch.tensor([0, 1])
    assert m.ExpectedCalibrationError(bins=10)(probs, target) == pytest.approx(0.475)


def test_calibration_errors_match_a_direct_calculation():
    probs, target = predictions(600)
    p, y = probs.double().numpy(), target.numpy()
    confidence, right = p.max(1), p.argmax(1) == y
    by_width = binned_gap(confidence, right, np.ceil(confidence * 15))
    by_mass = binned_gap(confidence, right, confidence.argsort().argsort() // 40)
    by_class = np.mean([binned_gap(p[:, c], y == c, np.ceil(p[:, c] * 15)) for c in range(4)])
    assert m.ExpectedCalibrationError()(probs, target) == pytest.approx(by_width, rel=1e-5)
    assert m.ExpectedCalibrationError(binning="mass")(probs, target) == pytest.approx(by_mass, rel=1e-5)
    assert m.ClasswiseCalibrationError(4)(probs, target) == pytest.approx(by_class, rel=1e-5)


def test_proper_scores_match_scikit_learn():
    probs, target = predictions()
    assert m.Accuracy()(probs, target) == pytest.approx(sk.accuracy_score(target, probs.argmax(1)))
    assert m.NegativeLogLikelihood()(probs, target) == pytest.approx(sk.log_loss(target, probs), rel=1e-5)
    assert m.BrierScore()(probs, target) == pytest.approx(4 * sk.mean_squared_error(np.eye(4)[target], probs), rel=1e-5)


@pytest.mark.parametrize("kind", [m.ExpectedCalibrationError, m.NegativeLogLikelihood, m.BrierScore])
def test_a_nan_row_is_counted_and_changes_nothing_else(kind):
    probs, target = predictions()
    metric = kind()
    metric.update(torch.cat([torch.full((1, 4), math.nan), probs]), torch.cat([target[:1], target]))
    assert metric.compute() == pytest.approx(float(kind()(probs, target)))
    assert metric.invalid == 1


@given(st.integers(1, 60), st.integers(0, 100))
def test_batch_size_does_not_matter(size, seed):
    probs, target = predictions(60, seed=seed)
    for metric in (m.ExpectedCalibrationError(), m.ExpectedCalibrationError(binning="mass"), m.BrierScore()):
        whole = float(metric(probs, target))
        metric.reset()
        for batch in zip(probs.split(size), target.split(size), strict=True):
            metric.update(*batch)
        assert metric.compute() == pytest.approx(whole, abs=1e-6)


@pytest.mark.parametrize("binning", ["width", "mass"])
def test_a_long_run_of_updates_calls_and_merges_gives_the_direct_value(binning):
    probs, target = predictions(15_000)
    confidence, right = probs.amax(1).double().numpy(), (probs.argmax(1) == target).numpy()
    groups = np.ceil(confidence * 15) if binning == "width" else confidence.argsort().argsort() // 1000
    metrics = [m.ExpectedCalibrationError(binning=binning) for _ in range(2)]
    for number, batch in enumerate(zip(probs.split(500), target.split(500), strict=True)):
        metric = metrics[number > 24]
        (metric if number in (12, 13, 29) else metric.update)(*batch)
    metrics[0].merge_state(metrics[1])
    assert metrics[0].compute() == pytest.approx(binned_gap(confidence, right, groups), rel=1e-5)


def test_a_process_without_rows_syncs_tensors_of_the_same_form():
    def sent(metric):
        forms = []

        def gather(tensor, group):
            forms.append((tensor.dtype, tensor.shape))
            return [tensor]

        metric.sync(gather, distributed_available=lambda: True)
        return forms

    (probs, target), fed = predictions(), m.ExpectedCalibrationError()
    fed.update(probs.double(), target)
    assert sent(fed) == sent(m.ExpectedCalibrationError()) != []


def test_logits_and_stray_labels_are_refused():
    with pytest.raises(HumbleError, match="not probabilities"):
        m.ExpectedCalibrationError().update(torch.rand(9, 4), torch.zeros(9, dtype=torch.long))
    with pytest.raises(HumbleError, match="label 4 is outside the 4 classes"):
        m.Accuracy().update(predictions(2)[0], torch.tensor([0, 4]))


@given(st.permutations(range(100)))
def test_tied_scores_have_one_aurc(order):
    assert m.AURC()(torch.ones(100), torch.tensor(order) < 20) == pytest.approx(0.2)


def test_aurc_is_the_mean_risk_over_coverages():
    score, wrong = torch.rand(50), torch.rand(50) < 0.3
    expected = np.mean([wrong[score <= threshold].double().mean() for threshold in score])
    assert m.AURC()(score, wrong) == pytest.approx(expected)


def test_gate_rates():
    wrong, deferred = torch.tensor([1, 1, 0, 0, 0]).bool(), torch.tensor([1, 0, 0, 0, 0]).bool()
    assert m.Risk()(wrong, deferred) == 0.25
    assert m.WrongAnswered()(wrong, deferred) == pytest.approx(0.2)
    assert m.DeferralRate()(deferred) == pytest.approx(0.2)
    assert m.Risk()(wrong, torch.ones(5, dtype=torch.bool)).isnan()


def test_adversarial_risk_takes_each_rows_worst_try():
    wrong = torch.tensor([[1, 1, 0, 0], [1, 0, 0, 0]]).bool()
    deferred = torch.tensor([[1, 1, 0, 0], [0, 0, 0, 0]]).bool()
    assert m.AdversarialRisk()(wrong, deferred) == pytest.approx(1 / 3)


def test_detection_matches_scikit_learn():
    unfamiliar = torch.arange(600) >= 400
    score = (100 * (torch.randn(600) + unfamiliar)).round()
    assert m.DetectionAUROC()(score, unfamiliar) == pytest.approx(sk.roc_auc_score(unfamiliar, score))
    fpr, tpr, _ = sk.roc_curve(~unfamiliar, -score, drop_intermediate=False)
    assert m.FPRAt95()(score, unfamiliar) == pytest.approx(fpr[np.searchsorted(tpr, 0.95)])


def test_mixture_likelihood_matches_scipy():
    means, variances = torch.tensor([[[0.0], [2.0]]]), torch.tensor([[[1.0], [4.0]]])
    expected = -math.log((stats.norm.pdf(1, 0, 1) + stats.norm.pdf(1, 2, 2)) / 2)
    assert m.GaussianNLL()(means, variances, torch.ones(1, 1)) == pytest.approx(expected)


def test_a_large_batch_with_ties_has_the_calibration_error_of_small_ones():
    probs = torch.randint(1, 4, (9000, 3)).float()
    probs /= probs.sum(1, keepdim=True)
    target = torch.randint(3, (9000,))
    whole, parts = m.ExpectedCalibrationError(), m.ExpectedCalibrationError()
    whole.update(probs, target)
    for part in zip(probs.split(100), target.split(100), strict=True):
        parts.update(*part)
    assert whole.estimate() == pytest.approx(parts.estimate())
