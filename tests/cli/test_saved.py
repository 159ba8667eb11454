"""A saved predictor of a shipped module, on data with groups and slices."""

import json
from pathlib import Path

import numpy as np
import pytest

from humble_lightning import CSV, NPZ, HumbleError, ImageFolders, load_predictor
from tests.cli.commands import humble, newest, summary
from tests.helpers import photo_folders

DATA = "--config csv --data.target sick --data.classify true --data.groups patient --data.slices site --data.path"


def write_table(path, seed):
    random = np.random.default_rng(seed)
    lines = ["patient,site,a,b,sick"]
    for patient in range(300):
        sick = int(random.random() < 0.4)
        for a, b in random.normal(2 * sick, 1, (3, 2)):
            lines.append(f"p{seed}-{patient},{'NS'[patient % 2]},{a:.4f},{b:.4f},{sick}")
    Path(path).write_text("\n".join(lines))


def assert_groups_are_whole(data, count):
    data.setup("fit")
    groups = [set(data.content.groups[rows].tolist()) for rows in data.rows.values()]
    assert all(groups)
    assert sum(map(len, groups)) == count


def test_the_shipped_datamodules_split_by_group():
    write_table("table.csv", 0)
    assert_groups_are_whole(CSV("table.csv", "sick", classify=True, groups="patient", features=["a"], test=100), 300)
    images = np.random.default_rng(0).integers(0, 255, (200, 8, 8), dtype=np.uint8)
    np.savez("images.npz", train_images=images, train_labels=np.arange(200) % 2, train_groups=np.arange(200) // 4)
    assert_groups_are_whole(NPZ("images.npz"), 50)
    photo_folders("photos", ["a", "b"], count=30)
    assert_groups_are_whole(ImageFolders("photos", groups=r"(\d+)\.JPG"), 30)


def test_a_group_in_two_given_parts_is_refused():
    images = np.random.default_rng(0).integers(0, 255, (200, 8, 8), dtype=np.uint8)
    columns = {"images": images, "labels": np.arange(200) % 2, "groups": np.arange(200) // 3}
    parts = {"train": slice(100), "test": slice(100, None)}
    np.savez("images.npz", **{f"{part}_{name}": columns[name][parts[part]] for part in parts for name in columns})
    with pytest.raises(HumbleError, match="The group '33'"):
        NPZ("images.npz").setup("fit")


@pytest.mark.slow
def test_a_predictor_is_tested_and_recalibrated_without_its_checkpoint(capsys):
    write_table("first.csv", 0)
    write_table("second.csv", 1)
    humble(f"fit {DATA} first.csv --config mc_dropout --trainer.max_epochs 3 --monitor.max_missed 0.2")
    humble(f"test --ckpt_path {newest('*.ckpt')}")
    first = summary()
    path = newest("predictor.pt")
    before = path.read_bytes()
    assert [part["name"] for part in first["conditions"]["clean"]["slices"]] == ["N", "S"]
    assert "For the slice '" in capsys.readouterr().out

    humble(f"test --predictor {path} {DATA} first.csv")
    assert json.dumps(summary()["conditions"]) == json.dumps(first["conditions"])

    with pytest.raises(SystemExit, match="gate is fixed"):
        humble(f"predict --predictor {path} --inputs second.csv --monitor.deferral 0")

    humble(f"calibrate --predictor {path} {DATA} second.csv --monitor.deferral 0.1 --output {path}")
    assert path.read_bytes() == before
    new = load_predictor(newest("predictor*.pt"))
    assert (new.aims.deferral, new.aims.max_missed, new.draws.count) == (0.1, 0.2, first["draws"])
    assert new.info["calibration"]["guaranteed"]
    assert summary()["threshold"] == new.threshold != first["threshold"]
