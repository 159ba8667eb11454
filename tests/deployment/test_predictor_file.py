import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

from humble_lightning import HumbleError, load_predictor
from humble_lightning.core.network import Network
from humble_lightning.methods.mc_dropout import dropout_draws
from tests.helpers import blobs, gated, mlp, trained


@pytest.fixture
def predictor():
    made = gated(dropout_draws(Network.of(trained()), blobs(4)[0], 10, torch.Generator().manual_seed(0)))
    made.save("p.pt")
    return made


@pytest.mark.slow
def test_a_new_process_without_lightning_gives_the_same_decisions(predictor):
    torch.save(x := blobs(200, 7)[0], "x.pt")
    code = """
import sys, torch
from torch import nn
from humble_lightning import load_predictor
net = nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Dropout(0.2), nn.Linear(16, 3))
torch.save(load_predictor("p.pt", net)(torch.load("x.pt"))._asdict(), "answer.pt")
assert "lightning" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", code], check=True)
    answer = torch.load("answer.pt")
    assert torch.equal(answer["deferred"], predictor(x).deferred)
    torch.testing.assert_close(answer["probs"], predictor(x).probs)


class Trap:
    def __reduce__(self):
        return os.mkdir, ("sprung",)


def test_bad_files_are_named(predictor):
    Path("short.pt").write_bytes(Path("p.pt").read_bytes()[:900])
    torch.save({"state_dict": {}}, "foreign.pt")
    torch.save(torch.load("p.pt") | {"version": 99}, "newer.pt")
    torch.save({"format": Trap()}, "trap.pt")
    causes = {
        "short": "cut short",
        "foreign": "a checkpoint",
        "newer": "version 99",
        "trap": "objects",
        "no": "not exist",
    }
    for name, cause in causes.items():
        with pytest.raises(HumbleError, match=cause):
            load_predictor(f"{name}.pt", mlp())
    assert not Path("sprung").exists()


def test_the_wrong_module_is_named(predictor):
    lookalike = mlp()
    lookalike[1] = nn.Tanh()
    for module, cause in [(None, "Supply its code"), (mlp(outputs=4), "has shape"), (lookalike, "something else")]:
        with pytest.raises(HumbleError, match=cause):
            load_predictor("p.pt", module)


def test_a_failed_save_leaves_the_earlier_file(predictor, monkeypatch):
    def fill_the_disk(content, path):
        path.write_bytes(b"half")
        raise OSError("No space left on device")

    before = Path("p.pt").read_bytes()
    monkeypatch.setattr(torch, "save", fill_the_disk)
    with pytest.raises(OSError, match="No space"):
        predictor.save("p.pt")
    assert [path.name for path in Path().iterdir()] == ["p.pt"]
    assert Path("p.pt").read_bytes() == before


def test_inputs_unlike_the_calibration_rows_are_refused():
    predictor = gated(nn.Sequential(nn.Flatten(), nn.Linear(4, 3)), shape=(1, 2, 2))
    for inputs, cause in [
        (torch.rand(2, 4), "shape"),
        (255 * torch.rand(2, 1, 2, 2), r"pixels in \[0, 1\]"),
        (torch.ones(2, 1, 2, 2, dtype=torch.uint8), "type"),
    ]:
        with pytest.raises(HumbleError, match=cause):
            predictor(inputs)
