import json
from pathlib import Path

import lightning.pytorch as L
import pytest
import pytorch_lightning as pl
import torch

from humble_lightning import MCDropout
from humble_lightning.cli.checkpoints import portable
from humble_lightning.cli.runs import Run
from tests.cli.commands import humble, newest, summary
from tests.helpers import read_csv

NET = "tests.cli.standalone.Net"
DATA = "--data tests.cli.standalone.Rows"
OWN = f"--model {NET} {DATA}"


def built(line, command="fit"):
    run = Run(command, line.split())
    run.build()
    return run


@pytest.mark.parametrize(
    "model",
    [
        f"--model {NET}",
        f"--model={NET} --model.lr 0.1",
        f"--model.class_path {NET}",
        f'--model {{"class_path":"{NET}"}}',
        "--model model.yaml",
        "--config whole.yaml",
    ],
)
def test_the_trainer_and_logger_come_from_the_modules_own_package(model):
    Path("model.yaml").write_text(f"class_path: {NET}")
    Path("whole.yaml").write_text(f"model: {{class_path: {NET}}}")
    trainer = built(f"{model} {DATA}").trainer
    assert type(trainer) is pl.Trainer
    assert type(trainer.logger) is pl.loggers.TensorBoardLogger


@pytest.mark.parametrize(("classes", "package"), [(OWN, pl), ("--config digits", L)])
def test_bare_names_are_that_packages_classes(classes, package):
    stock = "--trainer.callbacks+ EarlyStopping --trainer.callbacks.monitor loss --trainer.logger CSVLogger"
    trainer = built(f"{classes} --config mc_dropout {stock} --trainer.logger.save_dir logs").trainer
    assert [type(callback) for callback in trainer.callbacks[:2]] == [MCDropout, package.callbacks.EarlyStopping]
    assert type(trainer.logger) is package.loggers.CSVLogger


def test_the_optimizer_can_be_replaced():
    scheduler = "--lr_scheduler pytorch_lightning.cli.ReduceLROnPlateau --lr_scheduler.monitor loss"
    with pytest.warns(UserWarning, match="overrides"):
        configured = built(f"{OWN} --optimizer SGD {scheduler}").model.configure_optimizers()
    assert type(configured["optimizer"]) is torch.optim.SGD
    assert configured["lr_scheduler"]["monitor"] == "loss"


def test_a_checkpoint_alone_chooses_the_package():
    fit = built(f"{OWN} --trainer.callbacks+ tests.cli.standalone.Tag --trainer.callbacks.text kept")
    entry = {"version": 1, "config": json.dumps(portable(fit.plain_settings()))}
    torch.save({"state_dict": {}, "humble_config": entry}, "own.ckpt")
    assert built("--ckpt_path own.ckpt --trust tests.cli").trainer.callbacks[0].text == "kept"
    assert type(built("--ckpt_path own.ckpt --trust=tests", "test").trainer) is pl.Trainer


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (f"--model {NET} --config digits", "Digits on lightning.pytorch, which Lightning cannot mix"),
        (f"--model {NET} --data Digits", "Digits on lightning.pytorch, which Lightning cannot mix"),
        (DATA, "Rows on pytorch_lightning, which Lightning cannot mix"),
        (f"{OWN} --trainer.callbacks+ lightning.pytorch.callbacks.Timer", "must come from there too"),
    ],
)
def test_a_mix_of_the_packages_is_refused_before_anything_is_built(line, cause):
    with pytest.raises(SystemExit, match=cause):
        humble(f"fit {line}")
    assert not Path("lightning_logs").exists()


def test_every_command_runs():
    humble(f"fit {OWN} --config mc_dropout --trainer.max_epochs 2")
    humble(f"test --ckpt_path {newest('*.ckpt')} {OWN}")
    assert summary()["draws"] == 50
    humble(f"predict --predictor {newest('predictor.pt')} {OWN}")
    assert len(read_csv("predictions.csv")) == 40
