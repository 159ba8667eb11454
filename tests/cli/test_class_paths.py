"""Version 0.1.0 recorded class paths as they were typed, and some of their modules have moved since."""

import json
from pathlib import Path

import pytest
import torch

import humble_lightning
from humble_lightning.cli.configs import class_paths, with_public_names
from humble_lightning.cli.runs import Run
from tests.cli.commands import humble, newest, summary

# Both come from one `humble fit` of that version.
CHECKPOINT = Path(__file__).parents[1] / "formats/version_1/module_paths.ckpt"
CONFIG = CHECKPOINT.with_suffix(".yaml")


def recorded_paths(checkpoint):
    config = json.loads(torch.load(checkpoint)["humble_config"]["config"])
    return set(class_paths(config))


@pytest.mark.slow
def test_a_released_checkpoint_tests_as_it_did():
    assert "humble_lightning.inference.BoundaryDistance" in recorded_paths(CHECKPOINT)
    humble(f"test --ckpt_path {CHECKPOINT}")
    assert summary()["score"] == "boundary_distance"
    assert summary()["conditions"].keys() >= {"adaptive", "noise", "ood"}
    assert summary()["conditions"]["clean"]["metrics"]["nll"]["value"] == pytest.approx(1.5377, rel=0.01)


@pytest.mark.slow
@pytest.mark.parametrize("source", [f"--ckpt_path {CHECKPOINT}", f"--config {CONFIG}"], ids=["checkpoint", "config"])
def test_a_released_fit_goes_on_and_records_public_names(source):
    humble(f"fit {source} --trainer.max_epochs 3")
    paths = recorded_paths(newest("*.ckpt"))
    assert "humble_lightning.AdversarialTraining" in paths
    assert all(path.count(".") == 1 for path in paths)
    assert "humble_lightning.inference" not in newest("config.yaml").read_text()


def test_a_released_path_works_as_an_argument():
    run = Run(
        "fit",
        [
            "--trainer.callbacks+=humble_lightning.callbacks.adversarial.AdversarialTraining",
            "--trainer.callbacks.epsilon=0.1",
        ],
    )
    assert run.settings.trainer.callbacks[0].class_path == "humble_lightning.AdversarialTraining"


@pytest.mark.parametrize("name", humble_lightning.__all__)
def test_no_move_of_a_public_name_matters(name):
    assert with_public_names(f"humble_lightning.some.module.{name}") == f"humble_lightning.{name}"


@pytest.mark.parametrize(
    "text",
    [
        "project.humble_lightning.models.PGD",
        "my_humble_lightning.models.PGD",
        "humble_lightning.models.learner.Learner",
        "humble_lightning.metrics.Conformal",
        "data/humble_lightning.rows.CSV",
    ],
)
def test_other_paths_stay(text):
    assert with_public_names(text) == text
