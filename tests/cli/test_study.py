import json
import os
from pathlib import Path

import numpy as np
import pytest
import torch

from humble_lightning import Digits
from humble_lightning.cli import main
from humble_lightning.cli.configs import SHIPPED
from humble_lightning.cli.study import plan
from humble_lightning.cli.study_file import read_study
from humble_lightning.models.learner import Learner
from tests.helpers import Interrupt, same_weights

STUDY = """
common:
  config: [digits]
  model: {init_args: {widths: [4], hidden: 16, lr: 0.02}}
  trainer: {max_epochs: 3, enable_progress_bar: false, accelerator: cpu}
  monitor: {report: false}
runs:
  - name: source
  - name: <b>plain
    model: {init_args: {hidden: 24}}
    test: &attacked
      monitor:
        attacks: [{class_path: TransferPGD, init_args: {source: "${source}", epsilon: 0.1, steps: 2}}]
  - {name: dropout, fit_of: <b>plain, config: [mc_dropout], test: *attacked}
"""


def study(capsys, text=STUDY, *arguments):
    Path("s.yaml").write_text(text)
    main(["study", "s.yaml", *arguments])
    lines = capsys.readouterr().out.splitlines()
    return [line for line in lines if line.startswith(("Fit ", "Test ")) and ":" not in line]


@pytest.mark.slow
def test_only_what_a_change_affects_runs_again_and_nothing_is_overwritten(capsys):
    assert len(study(capsys)) == 5
    assert len(list(Path("runs/s/attacks").iterdir())) == 3  # one for each batch, for both methods
    (report,) = Path("runs/s").glob("report-*.json")
    runs = json.loads(report.read_text())["runs"]
    assert [run["draws"] for run in runs] == [1, 1, 50]
    assert runs[0]["seed"] != runs[1]["seed"] == runs[2]["seed"]
    assert "<b>plain" not in report.with_suffix(".html").read_text()
    before = {path: path.read_bytes() for path in Path("runs").rglob("*") if path.is_file()}
    assert study(capsys) == []
    assert study(capsys, STUDY.replace("epsilon: 0.1", "epsilon: 0.2")) == ["Test <b>plain", "Test dropout"]
    changed = STUDY.replace("- name: source", "- {name: source, model: {init_args: {lr: 0.01}}}")
    assert study(capsys, changed) == ["Fit source", "Test source", "Test <b>plain", "Test dropout"]
    assert all(path.read_bytes() == content for path, content in before.items())

    first, second = (
        str(next(path for path in before if f"{name}/test" in str(path) and path.name == "results.json"))
        for name in ("source", "dropout")
    )
    main(["compare", first, second, "--output", "both.html"])
    assert "source − dropout" in capsys.readouterr().out
    assert json.loads(Path("both.json").read_text())["comparisons"][0]["differences"][0]["speaks_of"] == "checkpoints"


@pytest.mark.slow
def test_an_interrupted_study_goes_on_exactly(capsys, monkeypatch):
    study(capsys, STUDY, "--only", "source", "--output", "whole")
    with monkeypatch.context() as patch:
        patch.setattr(Learner, "configure_callbacks", lambda self: Interrupt(2))
        with pytest.raises(InterruptedError):
            study(capsys, STUDY, "--only", "source")
    with monkeypatch.context() as patch:
        patch.setattr(Learner, "configure_callbacks", lambda self: Interrupt(0))  # so it must not start over
        study(capsys, STUDY, "--only", "source")
    assert same_weights(*(torch.load(next(Path(root).rglob("final.ckpt")))["state_dict"] for root in ("whole", "runs")))


def test_changed_data_is_noticed_and_a_fresh_copy_is_not():
    Path("s.yaml").write_text("runs: [{name: a, config: [npz], data: {init_args: {path: d.npz}}}]")
    folders = []
    for day, content in enumerate((b"one", b"one", b"two")):
        Path("d.npz").write_bytes(content)
        os.utime("d.npz", (0, 86_400 * day))
        folders.append(plan(read_study("s.yaml", []).entries, Path("out").resolve())[0].checkpoint)
    assert folders[0] == folders[1] != folders[2]


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("test: *attacked}", "test: {monitor: {deferral: 25}}}", "'dropout'.*write 0.25"),
        ("${source}", "${sauce}", "names no earlier run"),
        ("name: dropout", "name: Source", "Two runs"),
        ("fit_of: <b>plain", "fit_of: other", "no earlier run"),
        ("common:", "comon:", "unknown key"),
    ],
)
def test_a_fault_in_any_run_stops_before_the_first(capsys, old, new, cause):
    with pytest.raises(SystemExit, match=cause):
        study(capsys, STUDY.replace(old, new))
    assert not Path("runs").exists()


@pytest.mark.slow
@pytest.mark.parametrize("config", sorted((SHIPPED / "studies").iterdir()), ids=lambda path: path.stem)
def test_every_shipped_study_runs(config, capsys):
    """On a few rows of digits, whatever data it names."""
    digits = Digits().content
    np.savez("d.npz", train_images=digits.inputs[:200], train_labels=digits.targets[:200], images=digits.inputs[-20:])
    Path("small.yaml").write_text("""
data:
  class_path: NPZ
  prior_init_args: keep
  init_args: {path: d.npz, validation: 10, calibration: 30, test: 10, calibration_from: train, batch_size: 64}
model: {init_args: {widths: [4]}}
monitor: {report: false, ood: d.npz}
trainer: {limit_train_batches: 1, max_epochs: 20, enable_progress_bar: false, accelerator: cpu}
""")
    no_download = ["--model.backbone", "residual"] if config.stem == "fine_tuned" else []
    main(["study", config.stem, "--output", "out", "--config", "small.yaml", *no_download])
    (report,) = Path("out").glob("report-*.json")
    assert [run["name"] for run in json.loads(report.read_text())["runs"]] == [
        e.name for e in read_study(config.stem, []).entries
    ]
