import numpy as np
import pytest
import torch
from scipy.special import logsumexp
from sklearn.metrics import roc_auc_score
from sklearn.neighbors import NearestNeighbors
from torch import nn

import humble_lightning as H
from humble_lightning.conformance import CASES
from humble_lightning.core.features import Reading
from humble_lightning.scores.knn import NearestNeighbours
from humble_lightning.scores.mahalanobis import Mahalanobis
from tests.helpers import Data, Project, blobs, fit_and_test, loader, mlp, monitor, trained, trainer

SCORES = ["knn", "mahalanobis", "energy", "combined"]


def clusters(rows, seed):
    generator = torch.Generator().manual_seed(seed)
    classes = torch.arange(rows) % 3
    mixing = torch.eye(6) + 0.3 * torch.eye(6).roll(1, 0)
    return torch.randn(rows, 6, generator=generator) @ mixing + 4 * torch.eye(6)[classes], classes


def scored(kind, familiar, classes, new):
    return kind.fit(Reading(familiar, familiar), classes)(Reading(new, new))


def guarded(novelty=True, rows=600, **aims):
    return H.calibrate(trained(), loader(rows, 2, 300), training=loader(300, 1, 300), novelty=novelty, **aims)


def test_knn_is_scikit_learns():
    familiar, classes = clusters(300, 0)
    new = 3 * torch.randn(400, 6)
    expected = NearestNeighbors(n_neighbors=5, metric="cosine").fit(familiar).kneighbors(new)[0].mean(1)
    np.testing.assert_allclose(scored(NearestNeighbours, familiar, classes, new), expected, atol=1e-5)


@pytest.mark.parametrize("count", [1, 3])
def test_mahalanobis_is_that_of_dense_algebra(count):
    familiar, classes = clusters(3000, 0)
    classes %= count
    new = 3 * torch.randn(50, 6)
    x = familiar.double().numpy()

    def squared(centre, residuals):
        offsets = new.numpy() - centre
        return (offsets @ np.linalg.inv(np.cov(residuals.T, bias=True)) * offsets).sum(1)

    means = np.stack([x[classes == label].mean(0) for label in range(count)])
    expected = np.min([squared(mean, x - means[classes]) for mean in means], axis=0)
    expected -= squared(x.mean(0), x) if count > 1 else 0
    np.testing.assert_allclose(scored(Mahalanobis, familiar, classes, new), expected, rtol=0.02, atol=0.05)


@pytest.mark.parametrize("scale", [1e-3, 1e3])
@pytest.mark.parametrize("kind", [Mahalanobis, NearestNeighbours])
def test_neither_scale_nor_dead_features_change_the_scores(kind, scale):
    familiar, classes = clusters(300, 0)
    new = 3 * torch.randn(50, 6)
    changed = [torch.cat([scale * each, torch.zeros(len(each), 2)], dim=1) for each in (familiar, new)]
    expected = scored(kind, familiar, classes, new)
    torch.testing.assert_close(scored(kind, changed[0], classes, changed[1]), expected, rtol=0.01, atol=0.01)


def test_energy_reads_the_logits_before_any_log_softmax():
    network = trained()
    x = blobs(20, 5)[0]
    predictor = H.calibrate(nn.Sequential(network, nn.LogSoftmax(1)), loader(100, 2), novelty="energy")
    np.testing.assert_allclose(predictor(x).novelty, -logsumexp(network(x).detach(), 1), atol=1e-5)


def test_energy_is_refused_where_it_would_be_constant():
    with pytest.raises(H.HumbleError, match="gives logits"):
        H.calibrate(nn.Identity(), [(torch.randn(99, 3).log_softmax(1), torch.arange(99) % 3)], novelty="energy")


@pytest.mark.parametrize("score", SCORES)
def test_higher_is_less_familiar_and_no_answer_changes(score):
    rows = [blobs(400, 5, noise=0.1)]
    strange = torch.rand(300, 8).round()
    network = trained(noise=0.1)
    options = {"training": loader(300, 1, noise=0.1), "novelty": H.Novelty(score)}
    predictor = H.calibrate(network, loader(300, 2, noise=0.1), **options)
    results = H.evaluate(predictor, rows, ood=[strange])
    novelty = predictor(torch.cat([rows[0][0], strange])).novelty
    assert results["ood/auroc"] == pytest.approx(roc_auc_score(torch.arange(700) >= 400, novelty))
    assert results["ood/auroc"] > (0.55 if score == "energy" else 0.85)
    assert results["clean/nll"] == H.evaluate(network, rows)["clean/nll"]


@pytest.mark.slow
@pytest.mark.parametrize("has_training", [True, False])
def test_familiar_rows_are_flagged_at_most_at_the_rate(has_training):
    network = trained()
    new = blobs(2000, 99)[0]
    options = {"training": [blobs(300, 1)] if has_training else None, "novelty": H.Novelty("knn", 0.1)}
    rates = [
        H.calibrate(network, [blobs(150, seed)], **options)(new).unfamiliar.float().mean() for seed in range(2, 42)
    ]
    assert 0.075 < np.mean(rates) < 0.11


@pytest.mark.parametrize("deferral", [0, 0.05, 0.25])
def test_both_reasons_together_keep_the_deferral_aim(deferral):
    answer = guarded(H.Novelty(rate=0.1), deferral=deferral)(blobs(600, 2)[0])
    assert answer.deferred.float().mean() == pytest.approx(deferral, abs=0.002)
    assert answer.deferred[answer.unfamiliar].all()
    assert answer.unfamiliar.float().mean() == pytest.approx(min(deferral, 0.1), abs=0.004)


@pytest.mark.slow
def test_the_bound_on_the_risk_holds_beside_it():
    network = trained(noise=0.4)
    x, y = blobs(20_000, 99, noise=0.4)
    risks = []
    for seed in range(100):
        aims = {"novelty": H.Novelty(rate=0.2), "max_risk": 0.08}
        answer = H.calibrate(network, [blobs(2000, seed + 100, noise=0.4)], **aims)(x)
        risks.append(float((answer.label != y)[~answer.deferred].float().mean().nan_to_num()))
    assert np.mean(np.array(risks) > 0.08) <= 0.05 < np.median(risks) / 0.5


def test_a_recalibration_keeps_the_training_rows_features():
    guarded().save("predictor.pt")
    old = H.load_predictor("predictor.pt", mlp())
    new = H.calibrate(old, loader(300, 7))
    x = blobs(10, 5)[0]
    assert torch.equal(new(x).novelty, old(x).novelty)
    assert new.detector.threshold != old.detector.threshold
    assert H.calibrate(old, loader(300, 7), novelty=False)(x).novelty is None


@pytest.mark.slow
def test_the_adaptive_attack_slips_past_it():
    predictor = guarded(H.Novelty(rate=0.3), deferral=0.35)
    x, y = blobs(100, 5)
    blind = H.calibrate(predictor, loader(600, 2, 300), novelty=False)
    blind.threshold = predictor.threshold

    def wins(target):
        answer = predictor(H.AdaptivePGD(0.3)(target, x, y))
        return int(((answer.label != y) & ~answer.deferred).sum())

    tries = (x + 0.3 * (3 * torch.rand(2000, 100, 8) - 1.5).clamp(-1, 1)).clamp(0, 1)
    answer = predictor(tries.flatten(0, 1))
    by_search = int(((answer.label != y.repeat(2000)) & ~answer.deferred).reshape(2000, 100).any(0).sum())
    assert wins(predictor) > max(wins(blind) + 3, by_search)


def test_the_table_says_why_each_row_was_deferred():
    watch, logged = fit_and_test(H.MCDropout(4), watch=monitor(novelty=H.Novelty(rate=0.2), deferral=0.4))
    rows = trainer(H.SavedPredictor(watch.folder / "predictor.pt")).predict(Project(), datamodule=Data())
    assert np.mean(["unfamiliar" in row["reason"] for row in rows]) == pytest.approx(logged["test_clean/unfamiliar"])
    assert all(bool(row["reason"]) == row["deferred"] for row in rows)
    assert all(("uncertain" in row["reason"]) == (row["score"] > watch.predictor.threshold) for row in rows)


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES, ids=str)
def test_it_serves_every_task_alone_in_a_batch_and_after_a_reload(case):
    module = case.module()
    watch = monitor(novelty=True, calibration=case.loader(64, 2), training=case.loader(48, 0))
    trainer(watch).test(module, case.loader(16, 3), verbose=False)
    architecture = watch.predictor.draws.network.architecture
    examples = case.examples(4, 4)
    together = watch.predictor(architecture.split(case.collate(examples)).inputs).novelty
    reloaded = H.load_predictor(watch.folder / "predictor.pt", case.module())
    alone = [reloaded(architecture.split(case.collate([example])).inputs).novelty for example in examples]
    torch.testing.assert_close(torch.cat(alone), together, rtol=1e-3, atol=1e-3)
    assert watch.predictor.detector.layer == "head"
    assert len(together.unique()) == 4


@pytest.mark.slow
@pytest.mark.parametrize("method", [H.SNGP, H.SGMCMC])
def test_an_ensemble_with_it_is_exported(method):
    watch, _ = fit_and_test(H.DeepEnsemble(2), method(2), watch=monitor(novelty=True))
    assert {"novelty", "unfamiliar"} <= set(H.export_onnx(watch.predictor, "predictor.onnx"))


@pytest.mark.parametrize(
    ("novelty", "cause"), [("knm", "must be one of"), (0.02, "takes True"), ("energy", "one label a row")]
)
def test_a_novelty_that_makes_no_sense_is_refused(novelty, cause):
    with pytest.raises(H.HumbleError, match=cause):
        H.calibrate(mlp(), [(torch.rand(99, 8), torch.rand(99, 3))], task="regression", novelty=novelty)
