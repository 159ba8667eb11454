"""Files as released versions wrote them. They must keep opening, so they are never regenerated."""

import json
from pathlib import Path

import pytest
import torch

from humble_lightning import DriftAlarm, HumbleError, calibrate, load_predictor
from humble_lightning.cli.runs import Run
from humble_lightning.evaluation import Results

VERSION_1 = Path(__file__).with_name("version_1")
SCORES = json.loads((VERSION_1 / "scores.json").read_text())


@pytest.mark.parametrize("name", SCORES)
def test_predictors_give_the_scores_that_they_gave(name):
    inputs = torch.tensor([[1.0], [50.0]]) if "regression" in name else torch.linspace(0, 1, 128).reshape(2, 1, 8, 8)
    assert load_predictor(VERSION_1 / f"{name}.pt")(inputs).score.tolist() == pytest.approx(SCORES[name], abs=1e-4)


@pytest.mark.slow
def test_a_checkpoint_tests_as_it_did_and_resumes():
    arguments = ["--ckpt_path", str(VERSION_1 / "multi_swag.ckpt"), "--trainer.accelerator=cpu"]
    (test := Run("test", arguments)).execute()
    before, now = Results.load(VERSION_1), test.monitor.results[0]
    assert now.summary["data"] == before.summary["data"]
    assert now.estimate("clean", "nll").value == pytest.approx(before.estimate("clean", "nll").value, rel=0.01)
    (fit := Run("fit", [*arguments, "--trainer.max_epochs=5"])).execute()
    assert fit.trainer.callbacks[0].states[1]["global_step"] == fit.trainer.global_step == 5 * 27


def test_a_predictor_keeps_the_aims_that_it_was_calibrated_for():
    aims = load_predictor(VERSION_1 / "multi_swag.pt").aims
    assert (aims.deferral, aims.temperature, aims.conformal.coverage) == (0.25, True, 0.9)


def test_results_get_the_reliability_diagram_that_they_lacked():
    assert json.loads((VERSION_1 / "empty_diagram/results.json").read_text())["reliability"]["rows"] == []
    results = Results.load(VERSION_1 / "empty_diagram")
    curve = results.summary["reliability"]
    points = zip(curve["stated"], curve["hits"], curve["rows"], strict=True)
    gaps = [abs(stated * rows - hits) for stated, hits, rows in points]
    assert sum(curve["rows"]) == results.conditions["clean"]["rows"]
    assert sum(gaps) / sum(curve["rows"]) == pytest.approx(results["clean/ece"], rel=1e-5)


def test_a_predictor_needs_calibrating_before_it_can_raise_an_alarm():
    predictor = load_predictor(VERSION_1 / "multi_swag.pt")
    with pytest.raises(HumbleError, match="needs calibrating first"):
        DriftAlarm(predictor)
    assert not DriftAlarm(calibrate(predictor, [(torch.rand(50, 1, 8, 8), torch.arange(50) % 10)])).raised
