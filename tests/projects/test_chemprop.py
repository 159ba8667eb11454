"""chemprop's own ``MPNN``, set up as in its tutorials."""

import itertools

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from chemprop import data, models, nn

from humble_lightning import DeepEnsemble, HumbleError, Laplace, MCDropout
from tests.helpers import monitor, trainer
from tests.projects import checks


def chains():
    """Distinct molecules, each with a noisy property that grows with its share of nitrogen."""
    random = np.random.default_rng(0)
    atoms = [each for length in (4, 5, 6) for each in itertools.product(("C", "N", "C(F)"), repeat=length)]
    chosen = [atoms[number] for number in random.permutation(len(atoms))[:240]]
    return [(f"O{''.join(each)}Cl", 50 + 30 * each.count("N") / len(each) + 2 * random.normal()) for each in chosen]


def datasets(target=float):
    points = [data.MoleculeDatapoint.from_smi(smiles, np.array([target(value)], float)) for smiles, value in chains()]
    return [data.MoleculeDataset(points[start : start + 80]) for start in (0, 80, 160)]


def mpnn(predictor, metric):
    return models.MPNN(
        nn.BondMessagePassing(d_h=16, depth=2),
        nn.MeanAggregation(),
        predictor,
        True,
        [metric],
        1,
        max_lr=0.03,
        final_lr=0.01,
    )


def regressor(scaler=None):
    unscale = scaler and nn.UnscaleTransform.from_standard_scaler(scaler)
    return mpnn(nn.RegressionFFN(input_dim=16, hidden_dim=16, dropout=0.1, output_transform=unscale), nn.RMSE())


def classifier():
    return mpnn(nn.BinaryClassificationFFN(input_dim=16, hidden_dim=16, dropout=0.1), nn.BinaryAccuracy())


def fit_and_test(module, splits, *methods, **settings):
    training, validation, test = splits
    watch = monitor(**settings)
    run = trainer(*methods, watch, max_epochs=6)
    run.fit(module, data.build_dataloader(training, 16, seed=0), data.build_dataloader(validation, 40, shuffle=False))
    return watch, run.test(module, data.build_dataloader(test, 30, shuffle=False), verbose=False)[0]


def whole(dataset):
    return next(iter(data.build_dataloader(dataset, len(dataset), shuffle=False)))


def scaled_datasets():
    """Training and validation targets are scaled, and test targets are not."""
    training, validation, test = datasets()
    scaler = training.normalize_targets()
    validation.normalize_targets(scaler)
    return (training, validation, test), scaler


def unscaled_rows():
    """The one line of settings that scaled targets need."""
    training, validation, _ = (data.build_dataloader(each, 40, shuffle=False) for each in datasets())
    return {"training": training, "calibration": validation}


def test_scaled_validation_rows_cannot_calibrate():
    splits, scaler = scaled_datasets()
    with pytest.raises(HumbleError, match="calibration=loader"):
        fit_and_test(regressor(scaler), splits)


def test_scaled_rows_that_are_passed_by_hand_are_refused_or_pointed_out():
    splits, scaler = scaled_datasets()
    scaled = data.build_dataloader(splits[1], 40, shuffle=False)
    with pytest.raises(HumbleError, match="calibration=loader"):
        fit_and_test(regressor(scaler), splits, calibration=scaled)
    watch = monitor(calibration=scaled)
    trainer(watch).test(regressor(scaler), data.build_dataloader(splits[2], 30, shuffle=False), verbose=False)
    assert any("unlike the calibration rows" in warning for warning in watch.results[0].warnings)


def test_scaled_training_rows_cannot_serve_a_method():
    splits, scaler = scaled_datasets()
    with pytest.raises(HumbleError, match="training=loader"):
        fit_and_test(regressor(scaler), splits, Laplace(8), calibration=unscaled_rows()["calibration"])


@pytest.mark.slow
def test_predictor_takes_the_call_of_the_step():
    splits = datasets(lambda value: value > 59)
    watch, _ = fit_and_test(classifier(), splits)
    batch = whole(splits[2])
    answer = watch.predictor(batch.bmg, batch.V_d, batch.X_d)
    torch.testing.assert_close(answer.probs, watch.predictor(batch.bmg).probs)


def test_regression_figures_are_the_steps():
    splits = datasets(lambda value: (value - 60) / 6)
    _, logged = fit_and_test(regressor(), splits)
    assert logged["test_clean/rmse"] == pytest.approx(logged["test/rmse"], rel=1e-4)
    assert logged["test/rmse"] < 0.9 * whole(splits[2]).Y.std()


@pytest.mark.slow
def test_scaled_targets_give_intervals_in_the_tests_units():
    splits, scaler = scaled_datasets()
    _, logged = fit_and_test(regressor(scaler), splits, **unscaled_rows())
    assert logged["test_clean/rmse"] == pytest.approx(logged["test/rmse"], rel=1e-4)
    assert logged["test_clean/interval_coverage"] == pytest.approx(0.9, abs=0.1)
    assert logged["test_clean/interval_width"] < 6 * logged["test/rmse"]


@pytest.mark.parametrize("sampler", [MCDropout, Laplace])
@pytest.mark.slow
def test_sampled_ensemble_on_scaled_targets_reloads(sampler):
    splits, scaler = scaled_datasets()
    watch, logged = fit_and_test(regressor(scaler), splits, DeepEnsemble(2), sampler(8), **unscaled_rows())
    batch = whole(splits[2])
    answer = checks.reloaded(watch, regressor(scaler))(batch.bmg)
    assert F.mse_loss(answer.mean, batch.Y).sqrt().item() == pytest.approx(logged["test_clean/rmse"], rel=1e-4)
    assert logged["test_clean/rmse"] < 0.8 * batch.Y.std()
    assert logged["test_clean/interval_width"] < 6 * logged["test_clean/rmse"]
    assert 0.01 < answer.epistemic.mean() < logged["test_clean/rmse"] ** 2


@pytest.mark.slow
def test_binary_figures_are_the_steps():
    splits = datasets(lambda value: value > 59)
    module = classifier()
    watch, logged = fit_and_test(module, splits)
    batch = whole(splits[2])
    probs = module.eval()(batch.bmg)
    logged["loss"] = F.binary_cross_entropy(probs, batch.Y).item()
    checks.assert_figures_are_the_steps(logged, "test/accuracy", "loss")
    answer = checks.reloaded(watch, classifier())(batch.bmg)
    torch.testing.assert_close(answer.probs[:, 1:], probs)
