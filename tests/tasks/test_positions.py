"""The figures of multi-label, segmentation and tokens, against scikit-learn and torchmetrics."""

import functools
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
import torch.nn.functional as F
from PIL import Image, ImageSequence
from sklearn.metrics import f1_score, jaccard_score, roc_auc_score
from torch import nn
from torchmetrics.functional.classification import multilabel_auroc, multilabel_f1_score

import humble_lightning as H
from humble_lightning import HumbleError, MCDropout, calibrate, evaluate
from humble_lightning.core import architecture
from humble_lightning.core.trees import tensors_in
from humble_lightning.evaluation.evaluator import Evaluator
from humble_lightning.report.figures import all_figures, reliability
from humble_lightning.tasks import pooling
from tests.helpers import read_csv, trainer
from tests.tasks.dense import Given, batches, drawn, hidden, under_test


def pixels(seed, rows=40, space=(6, 5), **options):
    logits, target = drawn(seed, rows, 3, *space, **options)
    return logits, hidden(target, 255)


def labels(seed, rows=60):
    logits, target = drawn(seed, rows, 4, axis=None)
    return logits, hidden(target, torch.nan)


def tokens(seed):
    logits, target = drawn(seed, 40, 4, 4, axis=2)  # as many classes as tokens
    return logits, hidden(target, -100)


def one_channel(seed):
    return drawn(seed, 40, 1, 6, 5, axis=None)


def known_loss(outputs, target):
    return F.binary_cross_entropy_with_logits(outputs[~target.isnan()], target[~target.isnan()])


PIXEL_LOSS = functools.partial(F.cross_entropy, ignore_index=255)
#: The data, the step, and the logits with their classes last.
TASKS = {
    "segmentation": (pixels, PIXEL_LOSS, lambda z: z.movedim(1, -1)),
    "volumes": (functools.partial(pixels, space=(2, 3, 4)), PIXEL_LOSS, lambda z: z.movedim(1, -1)),
    "one_channel": (one_channel, F.binary_cross_entropy_with_logits, lambda z: torch.stack([0 * z, z], -1)),
    "multilabel": (labels, known_loss, lambda z: torch.stack([0 * z, z], -1)),
    "tokens": (tokens, lambda z, y: F.cross_entropy(z.transpose(1, 2), y), lambda z: z),
}


@pytest.mark.parametrize("name", TASKS)
def test_figures_are_over_the_labelled_positions(name):
    make, step, classes_last = TASKS[name]
    watch = under_test(Given(step), make)
    results = watch.results[0]
    logits, target = make(2)
    valid = (target >= 0) & (target < 255)
    probs = classes_last(logits).double().softmax(-1)
    confidence, label = probs[valid].max(1)
    true = target[valid].long()
    right = label == true
    bins = (confidence * 15).ceil()
    expected = {
        "accuracy": right.double().mean(),
        "nll": F.nll_loss(probs[valid].log(), true),
        "brier": (probs[valid] - F.one_hot(true)).square().sum(1).mean(),
        "ece": sum((right.double() - confidence)[bins == each].sum().abs() for each in bins.unique()) / len(true),
    }
    for metric, value in expected.items():
        assert results[f"clean/{metric}"] == pytest.approx(float(value), abs=1e-6)
    assert results["clean/error_auroc"] == pytest.approx(roc_auc_score(~right, 1 - confidence), abs=1e-3)

    answer = watch.predictor(logits)
    losses = ((probs.argmax(-1) != target) & valid).flatten(1).sum(1) / valid.flatten(1).sum(1)
    assert results["clean/risk"] == pytest.approx(float(losses[~answer.deferred].nanmean()), abs=1e-6)
    torch.testing.assert_close(answer.score, 1 - probs.amax(-1).flatten(1).mean(1).float())
    assert results["clean/risk"] < losses.nanmean()

    average = "binary" if name == "one_channel" else "macro"
    if name == "multilabel":
        marked = target.nan_to_num(-1).long()
        assert results["clean/auroc"] == pytest.approx(float(multilabel_auroc(logits, marked, 4, ignore_index=-1)))
        assert results["clean/macro_f1"] == pytest.approx(
            float(multilabel_f1_score(logits, marked, 4, ignore_index=-1))
        )
        torch.testing.assert_close(answer.probs, logits.sigmoid())
    elif name == "tokens":
        assert results["clean/macro_f1"] == pytest.approx(f1_score(true, label, average=average))
        torch.testing.assert_close(answer.probs, probs.float())
    else:
        assert results["clean/dice"] == pytest.approx(f1_score(true, label, average=average))
        assert results["clean/iou"] == pytest.approx(jaccard_score(true, label, average=average))


@pytest.mark.parametrize("name", ["segmentation", "tokens"])
def test_the_uncertainty_at_each_position_is_that_of_the_draws(name, monkeypatch):
    make, step, classes_last = TASKS[name]
    if name == "segmentation":
        make = functools.partial(pixels, space=(9, 10))  # more than one slab
    predictor = under_test(Given(step), make, MCDropout(6)).predictor
    logits = make(3)[0]
    probs = torch.stack([classes_last(each) for each in predictor.draws(logits)]).softmax(-1)
    aleatoric = torch.special.entr(probs).sum(-1).mean(0)
    monkeypatch.setitem(H.core.draws.ACTIVATION_LIMIT, "cpu", 1)  # one row and one draw at a time
    monkeypatch.setattr(pooling, "SLAB", 1)
    answer = predictor(logits)
    torch.testing.assert_close(classes_last(answer.probs), probs.mean(0))
    torch.testing.assert_close(answer.aleatoric, aleatoric)
    torch.testing.assert_close(answer.epistemic, torch.special.entr(probs.mean(0)).sum(-1) - aleatoric)


@pytest.mark.parametrize("ignored", [0, 2])
def test_an_ignored_class_and_an_absent_one_are_left_out_of_the_means(ignored):
    target = torch.randint(3, (8, 4, 4))
    logits = 9.0 * F.one_hot(target, 4).movedim(-1, 1)
    results = evaluate(Given(), batches(logits, target), ignore_index=ignored)
    assert results["clean/dice"] == results["clean/iou"] == 1
    assert results.estimate("clean", "dice").low < 0.7  # eight images cannot show more


def test_rows_and_columns_without_any_label_change_nothing():
    logits, target = labels(0)
    expected = evaluate(Given(known_loss), batches(logits, target))
    logits = torch.cat([logits[:7], torch.randn(14, 4), logits[7:]])
    target = torch.cat([target[:7], torch.full((14, 4), torch.nan), target[7:]])
    results = evaluate(
        Given(known_loss), batches(F.pad(logits, (0, 1), value=3), F.pad(target, (0, 1), value=torch.nan))
    )
    for metric in ("accuracy", "nll", "ece", "auroc", "macro_f1", "risk", "error_auroc"):
        assert results[f"clean/{metric}"] == pytest.approx(expected[f"clean/{metric}"])


def test_what_is_said_at_ignored_pixels_changes_no_figure_temperature_or_set():
    def outcome(spoil):
        def make(seed):
            logits, target = pixels(seed)
            return logits.where(target[:, None] != 255, logits.roll(spoil, 1)), target

        watch = under_test(Given(PIXEL_LOSS), make, temperature=True, conformal=0.8)
        task = watch.predictor.task
        return [*dict(watch.results[0]).values(), task.temperature, task.set_threshold, watch.predictor.threshold]

    assert outcome(1) == pytest.approx(outcome(0), abs=1e-5)


def test_the_temperature_undoes_overconfidence_from_a_sample_of_the_pixels():
    predictor = calibrate(Given(PIXEL_LOSS), batches(*pixels(0, 60, (40, 40), sharpness=2.5)), temperature=True)
    assert predictor.task.temperature == pytest.approx(2.5, rel=0.05)
    assert evaluate(predictor, batches(*pixels(1, 20, (40, 40), sharpness=2.5)))["clean/ece"] < 0.02


def erring_together(seed, rows, side=20):
    """In one image of five, every pixel's label is another than the network's."""
    logits, target = drawn(seed, rows, 3, side, side)
    spoilt = torch.rand(rows, 1, 1, generator=torch.Generator().manual_seed(seed)) < 0.2
    return logits, (target + spoilt) % 3


@pytest.mark.slow
def test_promises_and_intervals_count_images_and_not_pixels():
    logits, target = erring_together(0, 2000)
    accuracy = float((logits.argmax(1) == target).float().mean())
    coverages = []
    inside = 0
    for seed in range(1, 101):
        rows = [erring_together(seed, 30)]
        predictor = calibrate(Given(PIXEL_LOSS), rows, conformal=0.9)
        coverages.append(predictor(logits).label_set.gather(1, target[:, None]).float().mean())
        _, low, high = evaluate(Given(PIXEL_LOSS), rows).estimate("clean", "accuracy")
        inside += low <= accuracy <= high
    assert 0.9 <= np.mean(coverages) <= 0.95
    assert 88 <= inside < 100


def test_a_bound_on_the_mean_share_of_wrong_pixels_holds():
    predictor = calibrate(Given(PIXEL_LOSS), [pixels(0, 4000)], max_risk=0.25)
    results = evaluate(predictor, [pixels(1, 4000)])
    assert 0.2 < results["clean/risk"] < 0.25 < 1 - results["clean/accuracy"]


def test_label_sets_hold_the_true_labels():
    predictor = calibrate(Given(known_loss), [labels(0, 2000)], conformal=0.9)
    logits, target = labels(1, 4000)
    shares = (predictor(logits).label_set & (target == 1)).sum(1) / (target == 1).sum(1)
    assert float(shares.nanmean()) == pytest.approx(0.9, abs=0.02)
    assert evaluate(predictor, [(logits, target)])["clean/set_coverage"] == pytest.approx(float(shares.nanmean()))


def test_nothing_is_kept_for_each_pixel(monkeypatch):
    monkeypatch.setattr(architecture, "OUTPUT_LIMIT", 1)
    predictor = calibrate(Given(PIXEL_LOSS), batches(*pixels(0)))

    def kept(rows, side):
        evaluator = Evaluator(predictor)
        evaluator.update(predictor.draws.network.architecture.split(pixels(1, rows, (side, side))))
        card = evaluator.tally().cards["clean"]
        return sum(
            each.numel() for each in tensors_in([card.parts, *(each.metric_state for each in card.metrics.values())])
        )

    assert kept(4, 8) == kept(4, 64)
    assert kept(8, 8) - kept(4, 8) < 4 * 20


@pytest.mark.slow
@pytest.mark.parametrize("name", ["segmentation", "multilabel"])
def test_attacks_raise_the_share_of_wrong_positions(name):
    make, step, _ = TASKS[name]
    attacks = [kind(0.7, 8, bounds=None) for kind in (H.PGD, H.AdaptivePGD)]
    results = under_test(Given(step), make, attacks=attacks).results[0]
    logits, target = make(2)
    valid = (target >= 0) & (target < 255)
    if name == "multilabel":
        margins = logits * (2 * target - 1) - 0.7
    else:
        true = F.one_hot(target.clamp(max=2)).movedim(-1, 1).bool()
        margins = (logits * true).sum(1) - logits.masked_fill(true, -9e9).amax(1) - 1.4
    assert results["pgd/accuracy"] == pytest.approx(float((margins[valid] > 0).float().mean()), abs=0.01)
    assert results["worst/wrong_answered"] >= results["adaptive/wrong_answered"] > results["pgd/wrong_answered"]


def test_what_makes_no_sense_is_refused():
    with pytest.raises(HumbleError, match="label 255 is outside.*ignore_index"):
        evaluate(Given(), batches(*pixels(0)), task="segmentation")
    with pytest.raises(HumbleError, match="away from their labels"):
        under_test(Given(PIXEL_LOSS), pixels, shifts=["rotation"])
    with pytest.raises(HumbleError, match="per_class"):
        calibrate(Given(PIXEL_LOSS), batches(*pixels(0)), conformal=H.Conformal(per_class=True))


def test_a_row_with_an_output_that_is_not_finite_is_deferred():
    logits, target = pixels(0)
    predictor = calibrate(Given(PIXEL_LOSS), [(logits, target)], deferral=0)
    logits[3, 1, 2, 2] = torch.nan
    answer = predictor(logits)
    assert answer.deferred.nonzero().tolist() == [[3]]
    assert (answer.label == -1).nonzero().tolist() == [[3, 2, 2]]


@pytest.mark.parametrize("name", ["segmentation", "volumes"])
def test_masks_and_maps_are_files_beside_the_table(name):
    make, step, _ = TASKS[name]
    watch = under_test(Given(step), make, MCDropout(3))
    logits = make(3)[0][:9]
    for _ in range(2):
        trainer(H.SavedPredictor(watch.folder / "predictor.pt"), H.PredictionWriter("out/p.csv")).predict(
            Given(), batches(logits)
        )
    answer = watch.predictor(logits)
    first, second = (read_csv(f"out/{table}.csv")[8] for table in ("p", "p_1"))
    assert first["mask"] != second["mask"]
    for column, expected in {
        "mask": answer.label,
        "confidence_map": answer.confidence,
        "epistemic_map": answer.epistemic,
    }.items():
        with Image.open(Path("out", second[column])) as image:
            pages = np.stack([np.array(page) for page in ImageSequence.Iterator(image)])
        np.testing.assert_allclose(pages.reshape(expected[8].shape), expected[8], atol=1e-6)


def test_labels_are_named_in_the_table():
    watch = under_test(Given(known_loss), labels, names=["joy", "fear", "love", "awe"])
    (row,) = trainer(watch).predict(Given(known_loss), batches(torch.tensor([[3.0, -0.1, 2.0, -4.0]])))
    assert (row["label"], row["least_sure"]) == ("joy | love", "fear")
    assert row["p(awe)"] == pytest.approx(float(torch.tensor(-4.0).sigmoid()))


def test_the_gallery_shows_image_truth_prediction_and_uncertainty():
    results = under_test(Given(PIXEL_LOSS), pixels).results[0]
    caption, strip = results.galleries["deferred"][0]
    assert caption.startswith("image, truth, prediction, uncertainty\n")
    logits, target = (each[results.rows["clean"]["score"].argmax()] for each in pixels(2))
    truth, prediction, doubt = (strip[:, :, 6 * panel : 6 * panel + 5] for panel in (1, 2, 3))
    assert torch.equal((truth == prediction).all(0), target == logits.argmax(0))
    assert doubt.sum(0).argmax() == logits.softmax(0).amax(0).argmin()
    assert {"deferred", "reliability", "risk_coverage"} <= dict(all_figures(results)).keys()
    curve = results.summary["reliability"]
    (bars,) = reliability(results).axes[0].collections
    assert [bar[0, 1] for bar in bars.get_segments()] == pytest.approx(curve["low"])
    assert sum(curve["rows"]) == (pixels(2)[1] != 255).sum()


@pytest.mark.slow
@pytest.mark.parametrize("name", TASKS)
def test_onnx_gives_the_same_answers(name):
    make, step, _ = TASKS[name]
    predictor = under_test(Given(step), make, MCDropout(3), temperature=True, conformal=0.9).predictor
    names = H.export_onnx(predictor, "p.onnx")
    logits = make(3)[0]
    expected = predictor(logits)
    for field, values in zip(
        names, onnxruntime.InferenceSession("p.onnx").run(None, {"input": logits.numpy()}), strict=True
    ):
        torch.testing.assert_close(torch.from_numpy(values), getattr(expected, field))


class Resizing(Given):
    """A head of 3×3 on a coarser grid, as in torchvision's segmentation networks."""

    def __init__(self):
        super().__init__(PIXEL_LOSS)
        self.head = nn.Conv2d(3, 3, 3, stride=2, padding=1)

    def forward(self, x):
        return {"out": F.interpolate(self.head(x), x.shape[2:], mode="bilinear")}["out"]


@pytest.mark.slow
def test_laplace_on_a_convolution_has_the_variance_of_dense_algebra():
    def make(seed):
        return drawn(seed, 30, 3, 6, 6)

    module = Resizing()
    images = make(0)[0]
    draws = under_test(module, make, H.Laplace(3000, prior_precision=2.0), training=batches(*make(0))).predictor.draws
    patches = F.unfold(images, 3, padding=1, stride=2).mT.flatten(0, 1)
    probs = module.head(images).softmax(1).movedim(1, -1).flatten(0, 2).detach()
    curvature = len(images) * (probs.mean(0).diag() - probs.T @ probs / len(probs))
    covariance = (
        torch.kron(curvature, (patches.T @ patches / len(patches)).contiguous()) + 2 * torch.eye(81)
    ).inverse()
    sampled = draws.arguments()["overrides"]["head.weight"].flatten(1)
    assert (sampled.T.cov() - covariance).abs().max() < 0.15 * covariance.abs().max()
    torch.testing.assert_close(sampled.mean(0), module.head.weight.flatten())
