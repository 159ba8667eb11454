import json
from pathlib import Path

import pytest
import torch

from humble_lightning import load_predictor
from humble_lightning.cli import main
from humble_lightning.cli.configs import SHIPPED
from humble_lightning.cli.runs import Run
from tests.cli.commands import humble, newest, summary
from tests.helpers import photo_folders, read_csv

SMALL = "--model.widths [8] --model.hidden 16 --model.lr 0.02"


CNN_CONFIGS = [path for path in sorted((SHIPPED / "methods").iterdir()) if path.stem != "attention_entropy"]


@pytest.mark.slow
@pytest.mark.parametrize("config", [*CNN_CONFIGS, SHIPPED / "models/residual.yaml"], ids=lambda path: path.stem)
def test_every_method_config_fits_and_then_tests_from_the_checkpoint_alone(config):
    short = "--trainer.callbacks.layers [head.3] --trainer.callbacks.steps 2" if config.stem == "hmc" else ""
    humble(f"fit --config digits --config {config} {short} --model.widths [16,32] --trainer.max_epochs 6")
    humble(f"test --ckpt_path {newest('*.ckpt')}")
    draws = {"swag": 30, "variational": 30, "mc_dropout": 50, "ensemble": 5, "laplace": 100, "multi_head": 5}
    draws |= {"sngp": 30, "sgmcmc": 12, "hmc": 200}
    assert summary()["draws"] == draws.get(config.stem, 1)
    assert summary()["conditions"]["clean"]["metrics"]["accuracy"]["value"] > 0.6


@pytest.mark.parametrize("config", sorted((SHIPPED / "data").iterdir()), ids=lambda path: path.stem)
def test_every_data_config_parses_and_builds(config):
    extra = {"npz": "--data.path .", "folders": "--data.path .", "csv": "--data.path . --data.target y"}
    extra |= {"concrete": "--data.path .", "esol": "--data.path ."}
    run = Run("fit", f"--config {config.stem} {extra.get(config.stem, '')}".split())
    run.check()
    kind = {"concrete": "csv", "esol": "csv"}.get(config.stem, config.stem.replace("_", ""))
    assert run.settings.data.class_path.lower().endswith(kind)


@pytest.mark.slow
def test_configs_combine_and_the_command_line_beats_the_checkpoint(monkeypatch):
    humble(f"fit --config digits --config mc_dropout {SMALL} --trainer.max_epochs 1 --monitor.deferral 0.4")
    path = newest("*.ckpt").resolve()
    Path("elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")
    humble(f"validate --ckpt_path {path} --config mc_dropout --trainer.callbacks.samples 7")
    assert (summary()["draws"], summary()["calibration"]["deferral_asked"]) == (7, 0.4)
    humble(f"test --ckpt_path={path} --monitor.max_risk 0.5")
    assert summary()["calibration"]["max_risk"] == 0.5
    humble(f"fit --ckpt_path {path} --trainer.max_epochs 2")
    assert newest("*.ckpt").name.startswith("epoch=1")


@pytest.mark.slow
def test_a_users_own_classes(capsys):
    own = "--model tests.cli.own.Net --data tests.cli.own.Rows"
    humble(f"fit {own} --config swag --trainer.max_epochs 8")
    (printed,) = [line for line in capsys.readouterr().out.splitlines() if line.startswith("Next: humble ")]
    humble(printed.removeprefix("Next: humble "))
    humble(f"predict --predictor {newest('predictor.pt')} {own}")
    assert len(read_csv("predictions.csv")) == 101
    with pytest.raises(SystemExit, match="Name it with --model"):
        humble(f"predict --predictor {newest('predictor.pt')}")


def test_the_optimizer_and_its_schedule_can_be_replaced():
    options = "--optimizer SGD --optimizer.lr 0.5 --lr_scheduler ExponentialLR --lr_scheduler.gamma 0.1"
    with pytest.warns(UserWarning, match="overrides BaselineCNN.configure_optimizers"):
        humble(f"fit --config digits {SMALL} {options} --trainer.max_epochs 2")
    (group,) = torch.load(newest("*.ckpt"))["optimizer_states"][0]["param_groups"]
    assert group["lr"] == pytest.approx(0.005)


def test_a_random_seed_is_recorded(monkeypatch):
    monkeypatch.setenv("PL_GLOBAL_SEED", "17")
    run = Run("fit", ["--config", "digits", "--seed_everything", "true"])
    run.build()
    assert run.plain_settings()["seed_everything"] == torch.initial_seed() == 17


def test_a_shipped_module_keeps_the_settings_given_before_it():
    run = Run("fit", ["--config", "digits", "--model.widths", "[5]", "--config", "variational"])
    assert run.settings.model.class_path == "humble_lightning.VariationalCNN"
    assert run.plain_settings()["model"]["init_args"]["widths"] == [5]


@pytest.mark.slow
def test_from_photos_to_decisions_and_onnx():
    photo_folders("photos", ["red", "=green"], 40)
    photo_folders("new", ["a", "b"], 2)
    Path("new/a/=broken.png").write_text("no image")
    humble(f"fit --config folders --data.path photos --data.image_size 16 {SMALL} --trainer.max_epochs 8")
    humble(f"test --ckpt_path {newest('*.ckpt')} --monitor.ood new/b")
    humble(f"predict --ckpt_path {newest('*.ckpt')} --inputs new --output recalibrated.csv")
    Path("photos").rename("gone")
    humble(f"predict --predictor {newest('predictor.pt')} --inputs new --output decisions.csv")
    rows = read_csv("decisions.csv")
    assert rows == read_csv("recalibrated.csv")
    assert [row["label"] for row in rows] == ["red", "red", "", "'=green", "'=green"]
    assert (rows[2]["name"], rows[2]["deferred"], rows[2]["confidence"]) == ("a/=broken.png", "True", "")
    assert "not an image" in rows[2]["problem"]
    main(["export", str(newest("predictor.pt")), "--output", "model.onnx"])
    assert Path("model.onnx").stat().st_size > 1000


@pytest.mark.slow
@pytest.mark.parametrize("classify", [False, True])
def test_from_a_table_to_intervals_or_labels(classify):
    x = 100 * torch.rand(400, 2)
    y = (x[:, 0] > 50).long() if classify else 3 * x[:, 0] + torch.randn(400)
    Path("t.csv").write_text(
        "a,b,y\n" + "".join(f"{a},{b},{c}\n" for (a, b), c in zip(x.tolist(), y.tolist(), strict=True))
    )
    Path("new.csv").write_text("B;A\n5;80,5\n1;NA\n")
    humble(f"fit --config csv --data.path t.csv --data.target y --data.classify {classify} --trainer.max_epochs 40")
    humble(f"test --ckpt_path {newest('*.ckpt')}")
    humble(f"predict --predictor {newest('predictor.pt')} --inputs new.csv")
    known, unknown = read_csv("predictions.csv")
    assert known["label"] == "1" if classify else float(known["mean"]) == pytest.approx(241.5, abs=10)
    assert classify or float(known["lower"]) < float(known["mean"]) < float(known["upper"])
    assert (unknown["deferred"], unknown["problem"]) == ("True", "data row 2, column 'a' has no value")
    assert load_predictor(newest("predictor.pt")).info["input_format"]["features"] == ["a", "b"]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("fit --config digits --monitor.deferral 25", "For 25%, write 0.25"),
        ("fit --config digits --monitor.attacks+ PGD --monitor.attacks.epsilon -1", "epsilon must be"),
        ("fit --config npz --data.path gone.npz", "gone.npz does not exist"),
        ("fit --config digits --model.num_classes 5", "outside the 5 classes"),
        ("fit --config digitz", "shipped ones are"),
        ("fit --config digits --trainer.epochs 3", "trainer.epochs"),
        ("fit --config twice.yaml", "sets trainer twice"),
        ("fit --config digits --model TabularMLP", "does not take Digits"),
        ("fit", "There is no data"),
        ("test --config digits", "untrained"),
        ("calibrate --config digits", "Name the --predictor"),
        ("test --ckpt_path gone.ckpt", "does not exist"),
        ("test --ckpt_path hostile.ckpt", "never built from a checkpoint"),
    ],
)
def test_bad_settings_get_one_clear_error_and_no_training(line, cause):
    Path("twice.yaml").write_text("trainer: {max_epochs: 1}\ntrainer: {max_steps: 1}\n")
    config = json.dumps({"trainer": {}, "model": {"class_path": "subprocess.Popen"}})
    torch.save({"state_dict": {}, "humble_config": {"version": 1, "config": config}}, "hostile.ckpt")
    with pytest.raises(SystemExit, match=f"(?s)^error: .*{cause}"):
        humble(line)
    assert not list(Path().rglob("epoch*.ckpt"))


@pytest.mark.slow
def test_every_monitor_setting_travels_in_the_checkpoint():
    Path("c.yaml").write_text("""
monitor:
  adapter: {inputs: 0, target: 1}
  conformal: {coverage: 0.8, method: aps}
  score: {class_path: BoundaryDistance, init_args: {steps: 3}}
  shifts: [noise]
  ood: {class_path: Scraps}
  attacks:
    - class_path: AdaptivePGD
      init_args: {epsilon: 2/255, steps: 1, rows: 9, sweep: [4/255], step_size: 1e-2}
""")
    humble(f"fit --config digits --config c.yaml {SMALL} --trainer.max_epochs 1")
    humble(f"test --ckpt_path {newest('*.ckpt')}")
    conditions = summary()["conditions"]
    assert summary()["score"] == "boundary_distance"
    assert {"adaptive_eps0.0157", "noise_5", "ood"} <= conditions.keys()
    assert conditions["adaptive"]["settings"]["step_size"] == 0.01
    assert "set_size" in conditions["clean"]["metrics"]


@pytest.mark.parametrize(
    ("has_it", "options", "expected"),
    [(True, "", "bf16-mixed"), (False, "", "32-true"), (True, "--trainer.precision 32", "32-true")],
)
def test_the_residual_recipe_takes_bfloat16_where_the_hardware_has_it(has_it, options, expected, monkeypatch):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"amx_bf16": has_it})
    (run := Run("fit", f"--config digits --config residual --trainer.accelerator cpu {options}".split())).build()
    assert run.trainer.precision == expected
