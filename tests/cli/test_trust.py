import json
import sys
from pathlib import Path

import pytest
import torch
from jsonargparse._common import parsing_settings

from humble_lightning import Digits, HumbleError
from humble_lightning.cli.runs import Run
from tests.cli.commands import humble, newest, summary

THEIRS = """
from collections.abc import Callable
from pathlib import Path
import lightning.pytorch as L
import torch
from humble_lightning import BaselineCNN

class Data(L.LightningDataModule):
    pass

class Net(BaselineCNN):
    def __init__(self, last: Callable = torch.tanh, dtype: torch.dtype = torch.float32, **kwargs):
        super().__init__(**kwargs)

    def on_save_checkpoint(self, checkpoint):
        super().on_save_checkpoint(checkpoint)
        checkpoint["hyper_parameters"] |= {"cache": Path("cache"), "kind": Data}
"""
DATA = {"class_path": "theirs.Data"}


@pytest.fixture(autouse=True)
def _their_code(monkeypatch):
    Path("theirs.py").write_text(THEIRS)
    monkeypatch.syspath_prepend(Path.cwd())
    yield
    sys.modules.pop("theirs", None)


def opened(config, *arguments):
    entry = {"version": 1, "config": json.dumps({"trainer": {}} | config)}
    torch.save({"state_dict": {}, "humble_config": entry}, "theirs.ckpt")
    return Run("test", ["--ckpt_path", "theirs.ckpt", *arguments])


@pytest.mark.parametrize(
    "config",
    [
        {"data": DATA},
        {"data": "theirs.Data"},
        {"data": {"class_path": "theirs.ckpt"}},
        {"trainer": {"callbacks": [DATA]}},
        {"trainer": {"callbacks": [{"class_path": "lightning.pytorch.callbacks.LambdaCallback"}]}},
        {"monitor": {"adapter": "theirs.Data"}},
        {"monitor": {"attacks": ["theirs.Data"]}},
        {"model": {"class_path": "humble_lightning.__main__.main"}},
        {"optimizer": "theirs.Data"},
    ],
)
def test_a_checkpoint_imports_nothing_that_the_user_did_not_name(config):
    before = dict(parsing_settings)
    with pytest.raises(HumbleError, match="--trust|damaged"):
        opened(config)
    assert "theirs" not in sys.modules
    assert parsing_settings == before


def test_the_blueprint_of_a_fit_in_python_is_checked_too():
    torch.save({"state_dict": {}, "blueprint": {"name": "BaselineCNN", "arguments": {"backbone": DATA}}}, "b.ckpt")
    with pytest.raises(HumbleError, match="--trust theirs"):
        Run("test", ["--ckpt_path", "b.ckpt"])


@pytest.mark.parametrize(
    "arguments", ["--trust theirs", "--data theirs.Data", "--config mine.yaml", "--data mine_too.yaml"]
)
def test_the_user_may_name_it(arguments):
    Path("mine.yaml").write_text("data: {class_path: theirs.Data}")
    Path("mine_too.yaml").write_text("class_path: theirs.Data")
    assert opened({"data": DATA}, *arguments.split()).settings.data.class_path == "theirs.Data"


def test_a_class_that_the_user_replaces_is_never_imported():
    run = opened({"data": DATA}, "--config", "digits")
    run.build()
    assert isinstance(run.datamodule, Digits)
    assert "theirs" not in sys.modules


def test_a_checkpoint_with_objects_among_its_settings_is_tested():
    humble("fit --config digits --model theirs.Net --model.widths [4] --trainer.max_steps 1")
    humble(f"test --ckpt_path {newest('*.ckpt')} --trust theirs")
    assert summary()["draws"] == 1
