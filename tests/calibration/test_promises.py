"""Each promise, judged on the population that its calibration rows came from."""

import math

import numpy as np
import pytest
import torch
from scipy.stats import binom
from torch import nn
from torch.utils.data import DataLoader, RandomSampler, Subset, TensorDataset, WeightedRandomSampler

from benchmarks.promises import CLINICS, MAPIE, PROMISES, Clinic, aims_for, population, sample, simulate
from humble_lightning import Conformal, Costs, HumbleError, calibrate, evaluate, load_predictor
from humble_lightning.calibration.conformal import conformal_quantile

STORED = nn.Identity()


def outcome(batches, **aims):
    fitted = calibrate(STORED, batches, **aims).info["calibration"]
    return fitted["guaranteed"], " ".join(fitted["notes"])


@pytest.mark.slow
@pytest.mark.parametrize("promise", PROMISES)
@pytest.mark.parametrize("clinic", CLINICS)
def test_each_promise_holds_at_its_rate(clinic, promise):
    trials = 200
    bound, claimed, losses, _ = simulate(CLINICS[clinic], promise, trials)
    assert claimed.mean() > 0.2
    if promise in ("max_missed", "conformal"):
        assert bound - 0.02 < losses.mean() < bound + 3 * losses.std() / trials**0.5 + 0.002
    else:
        assert (claimed & (losses > bound)).sum() <= binom.ppf(0.999, trials, 0.05)


@pytest.mark.slow
@pytest.mark.parametrize("promise", PROMISES)
def test_it_answers_as_many_rows_as_mapie(promise):
    clinic = CLINICS["independent rows"]
    logits, _ = population(clinic.prevalence)
    theirs = [MAPIE[promise](*sample(clinic, seed)[:2], **aims_for(clinic, promise))(logits) for seed in range(10)]
    assert simulate(clinic, promise, 10)[3].mean() >= np.mean(theirs) - 1e-4


def test_rows_of_one_patient_get_no_guarantee_without_groups():
    for seed in range(5):
        claimed, notes = outcome([sample(Clinic(40, 50), seed)], max_risk=0.1)
        assert not claimed
        assert "groups=" in notes or "Everything is deferred" in notes
    assert "groups=" in outcome([sample(Clinic(40, 50), 0)], conformal=0.9)[1]


@pytest.mark.parametrize("seed", range(5))
def test_rows_sorted_by_class_keep_their_guarantee(seed):
    logits, sick, _ = sample(Clinic(3000, 1), seed)
    order = sick.argsort(stable=True)
    assert outcome([((logits + 2)[order], sick[order])], conformal=0.9) == (True, "")


@pytest.mark.parametrize("kind", ["weights", "replacement", "indices", "copies"])
def test_a_loader_that_repeats_or_reweights_gets_no_guarantee(kind):
    rows = TensorDataset(*sample(Clinic(500, 1), 0)[:2])
    twice = torch.randperm(1000) % 500
    loader = {
        "weights": DataLoader(rows, 100, sampler=WeightedRandomSampler(rows.tensors[1] + 0.1, 200, replacement=False)),
        "replacement": DataLoader(rows, 100, sampler=RandomSampler(rows, replacement=True)),
        "indices": DataLoader(Subset(rows, twice.tolist()), 100),
        "copies": [rows[twice]],
    }[kind]
    claimed, notes = outcome(loader, conformal=0.9)
    assert not claimed
    assert "groups=" in notes


def test_each_group_weighs_the_same():
    scores = torch.cat([torch.zeros(1000), torch.arange(1.0, 20)])
    groups = torch.cat([torch.zeros(1000), torch.arange(1, 20)]).long()
    assert conformal_quantile(scores, 0.5) == 0
    assert conformal_quantile(scores, 0.5, groups) == 10  # the 11th of 20


def test_recalibrating_without_the_groups_withdraws_the_guarantee():
    rows = sample(Clinic(300, 3), 0)
    predictor = calibrate(STORED, [rows], groups=lambda batch: batch[2], conformal=0.9)
    predictor.save("predictor.pt")
    again = calibrate(load_predictor("predictor.pt", STORED), [sample(Clinic(300, 1), 1)[:2]]).info["calibration"]
    assert not again["guaranteed"]
    assert "groups=" in again["notes"][0]


@pytest.mark.parametrize(("groups", "message"), [(5, "names nothing"), (lambda batch: batch[2][1:], "one entry for")])
def test_groups_that_are_missing_or_miscounted_are_refused(groups, message):
    with pytest.raises(HumbleError, match=message):
        calibrate(STORED, [sample(Clinic(50, 2), 0)], groups=groups)


def masks(images, seed, side=8):
    """The pixels of an image err together."""
    generator = torch.Generator().manual_seed(seed)
    target = (torch.rand(images, 1, side, side, generator=generator) < 0.4).float()
    noise = torch.randn(images, 1, 1, 1, generator=generator) + 0.3 * torch.randn(target.shape, generator=generator)
    return 2 * target - 1 + noise, target


def test_eight_images_flag_everything_and_nine_miss_nothing():
    logits, target = masks(9, 0)
    few = calibrate(STORED, [(logits[:8], target[:8])], max_missed=0.1)
    assert few(logits - 50).label_set[:, 1].all()
    assert "at least 9 calibration rows" in few.info["calibration"]["notes"][0]
    flagged = calibrate(STORED, [(logits, target)], max_missed=0.1)(logits).label_set[:, 1:]
    # The least conservative threshold, with the score that is tied at it included.
    assert torch.equal(flagged, logits >= logits[target == 1].min())


@pytest.mark.slow
def test_the_bound_on_missed_pixels_counts_images():
    logits, target = masks(3000, 999)
    shares = []
    for seed in range(100):
        flagged = calibrate(STORED, [masks(19, seed)], max_missed=0.1)(logits).label_set[:, 1:]
        shares.append(float((1 - (flagged * target).sum((1, 2, 3)) / target.sum((1, 2, 3))).mean()))
    assert 0.04 < np.mean(shares) < 0.1


def test_a_class_with_too_few_rows_is_in_every_set_and_named():
    target = torch.tensor([0] * 100 + [1] * 18)
    aims = {"conformal": Conformal(0.95, per_class=True), "names": ["common", "rare", "absent"]}
    predictor = calibrate(STORED, [(torch.randn(118, 3), target)], **aims)
    assert predictor(torch.tensor([[30.0, 0, 0]])).label_set.tolist() == [[True, True, True]]
    assert "in every set: rare, absent" in predictor.info["calibration"]["notes"][0]


@pytest.mark.parametrize("aims", [{"max_missed": lambda sets: sets.sum()}, {"max_missed": 0.1, "conformal": 0.9}])
def test_sets_take_one_aim_and_no_loss_that_may_rise_with_them(aims):
    with pytest.raises(HumbleError, match="max_missed"):
        calibrate(STORED, [masks(20, 0)], **aims)


def test_costs_give_the_label_and_the_gate_of_least_expected_cost():
    logits, sick = population(0.03)
    costs = Costs([[0, 1], [20, 0]], deferral=0.5)
    calibrate(STORED, [sample(CLINICS["3% prevalence"], 0)], costs=costs).save("predictor.pt")
    predictor = load_predictor("predictor.pt", STORED)
    answer = predictor(logits)
    chance = logits[:, 0].double().sigmoid()
    assert torch.equal(answer.label == 1, chance > 1 / 21)
    assert torch.equal(answer.deferred, (chance > 0.025) & (chance < 0.5))
    paid = torch.where(answer.deferred, 0.5, torch.where(sick == 1, 20 * (1 - answer.label), answer.label))
    assert evaluate(predictor, [(logits, sick)])["clean/cost"] == pytest.approx(float(paid.mean()))


@pytest.mark.parametrize("errors", [[[0, 1]], [[0, -1], [1, 0]], [[0, math.nan], [1, 0]], [[0, 1, 1]] * 3])
def test_costs_that_fit_no_model_are_refused(errors):
    with pytest.raises(HumbleError, match="cost"):
        calibrate(STORED, [sample(Clinic(50, 1), 0)], costs=Costs(errors))


def test_the_bias_corrects_rebalanced_training_and_a_check_asks_for_it():
    from sklearn.linear_model import LogisticRegression

    shift = math.log(0.97 / 0.03)
    logits, sick, _ = sample(CLINICS["3% prevalence"], 0)
    new_logits, new_sick = (part[:10_000] for part in population(0.03))
    rows = [(logits + shift, sick)]
    test = [(new_logits + shift, new_sick)]
    assert 'temperature="bias"' in " ".join(evaluate(calibrate(STORED, rows, temperature=True), test).warnings)
    corrected = calibrate(STORED, rows, temperature="bias")
    assert "bias" not in " ".join(evaluate(corrected, test).warnings)
    platt = LogisticRegression(alpha=0).fit(*rows[0]).predict_proba(test[0][0])
    np.testing.assert_allclose(corrected(test[0][0]).probs, platt, atol=0.01)
