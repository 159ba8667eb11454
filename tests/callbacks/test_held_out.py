"""Projects with one held-out set or with groups, and predictors after they are saved."""

import logging
from pathlib import Path

import pytest
import torch
from torch.utils.data import DataLoader, TensorDataset

from humble_lightning import HumbleError, MCDropout, SavedPredictor, calibrate, evaluate, load_predictor
from tests.helpers import Data, Project, blobs, fit_and_test, loader, monitor, trainer


class OneSet(Data):
    def val_dataloader(self):
        return loader(400, 2)

    test_dataloader = val_dataloader


def patients(rows, seed, first):
    return DataLoader(TensorDataset(*blobs(rows, seed), first + torch.arange(rows) // 4), 30)


def test_one_held_out_set_is_refused_before_training():
    run = trainer(monitor())
    with pytest.raises(HumbleError, match="calibration=0.5"):
        run.fit(Project(), datamodule=OneSet())
    assert run.global_step == 0


def test_half_of_one_set_calibrates_and_the_rest_tests():
    watch, _ = fit_and_test(data=OneSet(), watch=monitor(calibration=0.5))
    tested = watch.results[0].fingerprints
    calibrated = watch.predictor.calibration_rows
    assert len(torch.cat([tested, calibrated]).unique()) == len(tested) + len(calibrated) == 400
    assert 170 < len(tested) < 230


def test_whole_groups_lie_on_one_side():
    watch = monitor(calibration=0.5, groups=2)
    trainer(watch).test(Project(), patients(400, 2, 0), verbose=False)
    groups, sizes = watch.results[0].rows["clean"]["group"].unique(return_counts=True)
    assert (sizes == 4).all()
    assert sorted([*groups.tolist(), *watch.predictor.calibration_groups.tolist()]) == list(range(100))


def test_a_group_that_trained_is_a_leak():
    module = Project()
    run = trainer(monitor(groups=2), max_epochs=1)
    run.fit(module, patients(120, 1, 0), patients(120, 2, 100))
    with pytest.raises(HumbleError, match="1 groups have both test and training rows"):
        run.test(module, patients(120, 3, 29), verbose=False)


@pytest.fixture
def saved():
    watch, logged = fit_and_test(MCDropout(5), watch=monitor(deferral=0.05, temperature=True))
    return watch.folder / "predictor.pt", logged


def test_a_saved_predictor_is_tested_with_its_own_draws(saved):
    path, logged = saved
    before = path.read_bytes()
    again = trainer(SavedPredictor(path, report=False)).test(Project(), datamodule=Data(), verbose=False)[0]
    plain = evaluate(load_predictor(path, Project()), Data().test_dataloader())
    for name in ("nll", "risk", "deferral"):
        assert again[f"test_clean/{name}"] == logged[f"test_clean/{name}"] == pytest.approx(plain[f"clean/{name}"])
    assert path.read_bytes() == before


def test_a_saved_predictor_is_recalibrated_for_its_own_aims(saved):
    old = load_predictor(saved[0], Project())
    new = calibrate(old, loader(200, 7))
    assert new.info["calibration"]["deferral_achieved"] == 0.05
    assert new.task.temperature != old.task.temperature
    assert torch.equal(new.draws(inputs := blobs(5)[0]), old.draws(inputs))
    assert calibrate(new, loader(200, 7), max_risk=0.2).aims.deferral is None


def test_a_saved_predictor_knows_its_calibration_rows(saved):
    with pytest.raises(HumbleError, match="also calibration rows"):
        evaluate(load_predictor(saved[0], Project()), Data().val_dataloader())


def test_other_aims_need_a_recalibration():
    with pytest.raises(HumbleError, match="calibrate it again"):
        SavedPredictor(Path("predictor.pt"), deferral=0.1)


@pytest.mark.parametrize("shifted", [False, True])
def test_prediction_says_when_inputs_are_unlike_calibration(shifted, saved, caplog):
    inputs, labels = blobs(400, 5)
    inputs = 0.4 + 0.2 * inputs if shifted else inputs[labels.argsort()]
    with caplog.at_level(logging.WARNING):
        trainer(SavedPredictor(saved[0])).predict(Project(), DataLoader(inputs, 50))
    assert ("unlike the calibration data" in caplog.text) == shifted
