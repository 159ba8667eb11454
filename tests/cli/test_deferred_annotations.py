import annotationlib
import inspect
from pathlib import Path

import pytest

from humble_lightning.cli import main
from humble_lightning.cli.runs import Run
from tests.cli.commands import QUICK, humble, newest, summary
from tests.helpers import read_csv

MODEL = "--model tests.cli.deferred.Net --model.lr 0.02"
DATA = "--data tests.cli.deferred.Rows --data.test_rows 40"


def test_settings_reach_every_kind_of_class_with_their_types():
    line = (
        f"{MODEL} --model.betas [0.5,0.6] --model.palette warm --model.loss.smoothing 0.1 "
        f"--model.head tests.cli.deferred.Head --model.head.scale 2 {DATA} --data.cache folder"
    )
    run = Run("fit", line.split())
    run.build()
    assert dict(run.model.hparams) == {"lr": 0.02, "betas": [0.5, 0.6], "palette": "warm", "dtype": None}
    assert run.model.loss.smoothing == 0.1
    assert run.model.net[1].scale == 2
    assert run.datamodule.cache == Path("folder")


def test_the_other_annotations_are_still_checked():
    with pytest.raises(SystemExit, match="(?s)lr.*fast"):
        humble(f"fit {MODEL} --model.lr fast {DATA}")
    assert inspect.get_annotations is annotationlib.get_annotations


@pytest.mark.slow
def test_every_command_runs():
    note = "--trainer.callbacks+ tests.cli.deferred.Note --trainer.callbacks.path note.txt"
    humble(f"fit {MODEL} {DATA} {note} --config mc_dropout --trainer.max_epochs 2")
    assert Path("note.txt").read_text() == "trained"
    humble(f"test --ckpt_path {newest('*.ckpt')} --trust tests")
    assert summary()["draws"] == 50
    humble(f"predict --predictor {newest('predictor.pt')} {MODEL} {DATA}")
    assert len(read_csv("predictions.csv")) == 40
    main(f"export {newest('predictor.pt')} {MODEL} --output net.onnx".split())
    assert Path("net.onnx").exists()


@pytest.mark.slow
def test_a_study_runs():
    Path("s.yaml").write_text("runs: [{name: only, trainer: {max_epochs: 1}}]")
    main(f"study s.yaml {MODEL} {DATA} {QUICK}".split())
    assert summary()["name"] == "only"


def test_a_subclass_of_a_shipped_module_takes_its_shapes_from_the_data():
    run = Run("fit", ["--config", "digits", "--model", "tests.cli.deferred.CNN"])
    run.build()
    assert run.settings.model.init_args.in_channels == 1
