import argparse
import collections
import enum
import functools
import resource
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
from lightning.fabric.utilities.data import AttributeDict
from omegaconf import OmegaConf

from humble_lightning import HumbleError
from humble_lightning.cli.configs import expand_configs
from humble_lightning.cli.runs import Run
from humble_lightning.cli.study_keys import folder_key
from humble_lightning.files import atomic, claim, claimed, existing, read_tensors, read_yaml, writable

ALIASES = "a0: &a0 [x, x]\n" + "".join(f"a{n}: &a{n} [*a{n - 1}, *a{n - 1}]\n" for n in range(1, 40))


class Colour(enum.Enum):
    RED = 1


@pytest.mark.parametrize("folder", [False, True])
def test_writers_that_race_get_a_name_each(folder):
    with ThreadPoolExecutor(8) as pool:
        paths = list(pool.map(lambda _: claim("out/results", folder=folder), range(40)))
    assert len(set(paths)) == len(list(Path("out").iterdir())) == 40


def test_a_failure_gives_its_name_back():
    with pytest.raises(KeyError), claimed("d.csv"):
        raise KeyError
    assert not Path("d.csv").exists()


def test_runs_that_start_together_get_a_log_folder_each():
    runs = [Run("fit", ["--config", "digits"]) for _ in range(2)]
    for run in runs:
        run.build()
    assert runs[0].trainer.logger.log_dir != runs[1].trainer.logger.log_dir


@pytest.mark.parametrize("path", ["memory://a/b", Path("memory://a/b"), "simplecache::memory://a/b"])
@pytest.mark.parametrize(
    "use", [writable, claim, lambda path: atomic(path).__enter__(), lambda path: existing(path, "")]
)
def test_a_remote_address_never_becomes_a_folder(use, path):
    with pytest.raises(HumbleError, match="remote address"):
        use(path)
    assert not list(Path().iterdir())


def test_a_write_that_finds_no_room_says_so():
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2**21, limits[1]))
    try:
        with pytest.raises(HumbleError, match="Cannot write p.pt: File too large"), atomic("p.pt") as scratch:
            torch.save(torch.zeros(2**20), scratch)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert not list(Path().iterdir())


def test_harmless_values_are_read_and_other_settings_are_left_unread():
    harmless = [Path("a/b"), argparse.Namespace(cache=Path("c")), np.float64(0.5), np.int32(3), range(3)]
    others = [Colour.RED, np.zeros(2), functools.partial(torch.optim.SGD, lr=1), OmegaConf.create({"a": [1]})]
    settings = AttributeDict(harmless=harmless, others=others, counts=collections.defaultdict(list, a=[1]))
    allowed = set(torch.serialization.get_safe_globals())
    torch.save({"hyper_parameters": settings, "callbacks": {"saver": harmless}}, "c.ckpt")
    with torch.serialization.safe_globals([] if collections.defaultdict in allowed else [collections.defaultdict]):
        content = read_tensors("c.ckpt", "checkpoint")
    assert content["hyper_parameters"]["harmless"] == content["callbacks"]["saver"] == harmless
    assert {type(value).__name__ for value in content["hyper_parameters"]["others"]} == {"Unread"}
    assert set(torch.serialization.get_safe_globals()) == allowed

    torch.save({"state_dict": {"extra": [np.zeros(2)]}}, "c.ckpt")
    with pytest.raises(HumbleError, match="never loaded.*numpy"):
        read_tensors("c.ckpt", "checkpoint")


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (ALIASES, "limit of 100,000 values"),
        ("a: &a [*a]", "limit of 100,000 values"),
        ("a: " + "[" * 5000, "limit of 50 levels"),
        ("a0: &a0 []\n" + "".join(f"a{n}: &a{n} [*a{n - 1}]\n" for n in range(1, 60)), "limit of 50 levels"),
        ("#" * 2**21, "limit of 1,048,576 bytes"),
        ("a: 2025-13-01", "not valid YAML"),
        ("2025-01-01: a", "not plain text"),
    ],
    ids=range(7),
)
def test_yaml_beyond_the_limits_is_refused(text, cause):
    Path("c.yaml").write_text(text)
    with pytest.raises(HumbleError, match=cause):
        read_yaml(Path("c.yaml"))


@pytest.mark.parametrize("arguments", [["--trainer", "c.yaml"], ["--trainer=c.yaml"], ["--model", ALIASES]])
def test_the_limits_hold_for_yaml_that_the_parser_reads_itself(arguments):
    Path("c.yaml").write_text(ALIASES)
    with pytest.raises(HumbleError, match="limit"):
        expand_configs(arguments)


@pytest.mark.parametrize("output", [".", "runs"])
@pytest.mark.parametrize(
    "settings",
    [
        {"path": "store/t.csv"},
        {"train_csv": "store/t.csv"},
        {"shards": ["store/*.csv"]},
        {"photos": "linked"},
        {"root": "."},
        {"class_path": "fixed_path.Data"},
    ],
)
def test_a_studys_key_follows_its_data_and_not_its_own_output(settings, output, monkeypatch):
    Path("fixed_path.py").write_text("class Data:\n    def train_dataloader(self):\n        open('store/t.csv')\n")
    monkeypatch.syspath_prepend(Path.cwd())
    monkeypatch.delitem(sys.modules, "fixed_path", raising=False)
    for name in ("store", "linked"):
        Path(name).mkdir()
    Path("linked/class").symlink_to("../store")
    Path("store/t.csv").write_text("old")
    output = Path(output).resolve()
    first = folder_key({"data": settings}, output)
    claim(output / "a/fit-0123abcd/final.ckpt")
    assert folder_key({"data": settings}, output) == first
    Path("store/t.csv").write_text("newer")
    assert folder_key({"data": settings}, output) != first
