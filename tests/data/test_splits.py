import json
import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from humble_lightning import CSV, NPZ, BaselineCNN, Digits, HumbleError, ImageFolders
from tests.helpers import monitor, photo_folders, trainer

RELEASED = Path(__file__).parents[1] / "formats/version_1"
IMAGES = np.random.default_rng(0).integers(0, 256, (400, 4, 4), dtype=np.uint8)


def table(numbers, path="t.csv", row="{0},{1},{2}", **options):
    lines = [row.format(number, number % 7 + 0.125, number % 3) for number in numbers]
    Path(path).write_text("\n".join(["a,b,y", *lines]))
    return CSV(path, "y", **options)


def array(numbers, path="d.npz", **options):
    np.savez(path, train_images=IMAGES[numbers], train_labels=np.array(numbers) % 2)
    return NPZ(path, **options)


def folder(numbers, path="photos", **options):
    shutil.rmtree(path, ignore_errors=True)
    for place, number in enumerate(numbers):
        Path(path, str(number % 2)).mkdir(parents=True, exist_ok=True)
        Image.fromarray(IMAGES[number]).save(f"{path}/{number % 2}/{place}.pgm")
    return ImageFolders(path, 4, channels=1, **options)


def splits(data):
    """Each row's split, by the row's values."""
    inputs = data.content.inputs
    return {tuple(inputs[row].flatten().tolist()): split for split, rows in data.rows.items() for row in rows}


def moved(first, second):
    before, after = splits(first), splits(second)
    assert before.keys() & after.keys()
    return sum(before[row] != after[row] for row in before.keys() & after.keys())


@pytest.mark.parametrize("origin", ["train", "test"])
@pytest.mark.parametrize("make", [table, array, folder])
def test_other_rows_do_not_change_a_rows_split(make, origin):
    first = make(list(range(300)), calibration_from=origin)
    first.setup("fit")
    assert moved(first, make(list(range(399, 20, -1)), calibration_from=origin)) == 0
    assert moved(first, make(list(range(300)), calibration_from=origin, seed=1)) > 50


@pytest.mark.parametrize("row", ["{0},{1},{2}", "1,{1},{2}"], ids=["distinct", "few kinds"])
def test_fractions_are_each_rows_chance(row):
    rows = table(range(5000), row=row).rows
    assert {split: len(rows[split]) / 5000 for split in rows} == pytest.approx(
        {"train": 0.6, "test": 0.2, "val": 0.1, "calibration": 0.1}, abs=0.02
    )
    assert torch.cat(list(rows.values())).sort().values.tolist() == list(range(5000))


@pytest.mark.parametrize("seed", range(5))
def test_a_tiny_table_has_rows_in_every_split(seed):
    assert all(map(len, table(range(8), seed=seed).rows.values()))


@pytest.mark.parametrize("make", [table, array, folder])
def test_counts_are_exact_and_a_checkpoint_keeps_its_rows_through_any_change(make):
    sizes = {"test": 40, "validation": 0, "calibration": 30}
    first = make(list(range(150)), **sizes)
    assert [len(first.rows[split]) for split in ("test", "val", "calibration")] == [40, 0, 30]
    second = make(list(range(300, 50, -1)), "moved.npz", **sizes)
    second.load_state_dict(first.state_dict())
    assert moved(first, second) == 0
    third = make(list(range(100)), **sizes)
    third.load_state_dict(second.state_dict())
    assert moved(first, third) == 0


@pytest.mark.parametrize(
    ("row", "numbers", "options"),
    [
        ("{0},{1},9", range(199, 0, -1), {}),
        ("{0},{1:.1f},{2}", range(200), {}),
        ("{0},{1:.1f},9", range(199, 0, -1), {"name": "a"}),
    ],
    ids=["relabelled", "rounded", "named"],
)
def test_a_checkpoint_knows_edited_rows(row, numbers, options):
    first = table(range(200), **options)
    state = first.state_dict()
    second = table(numbers, "edited.csv", row, **options)
    second.load_state_dict(state)
    assert {numbers[row] for row in second.rows["train"]} == set(first.rows["train"].tolist()) & set(numbers)


def test_a_checkpoint_knows_photos_that_were_saved_again():
    photo_folders("photos", ["a", "b"])
    first = ImageFolders("photos", 8)
    state = first.state_dict()
    for path in Path("photos").rglob("*.JPG"):
        Image.open(path).save(path.with_suffix(".png"))
        path.unlink()
    Path("photos/b/9.png").unlink()
    second = ImageFolders("photos", 8)
    second.load_state_dict(state)
    assert set(second.rows["train"].tolist()) == set(first.rows["train"].tolist()) - {39}


def test_settings_or_parts_that_would_test_training_rows_are_refused():
    state = table(range(100)).state_dict()
    with pytest.raises(HumbleError, match="training rows could land"):
        table(range(100), "moved.csv", seed=1).load_state_dict(state)
    table(range(100, 200), "other.csv", test=0.7).load_state_dict(state)

    state = folder(range(40), "photos/train").state_dict()
    shutil.copytree("photos/train", "photos/test")
    for path in Path("photos/train").rglob("1*.pgm"):
        path.unlink()
    with pytest.raises(HumbleError, match="training rows could land"):
        ImageFolders("photos", 4, channels=1).load_state_dict(state)


def test_a_released_checkpoint_keeps_its_split_or_says_that_it_cannot():
    released = json.loads((RELEASED / "table_state.json").read_text())
    data = table(range(60))
    data.load_state_dict(released["state"])
    assert {split: rows.tolist() for split, rows in data.rows.items()} == released["rows"]
    assert moved(data, table(range(60), by_position=True)) == 0

    changed = table(range(1, 70), "moved.csv")
    with pytest.raises(HumbleError, match="does not list its rows"):
        changed.load_state_dict(released["state"])
    changed.load_state_dict(data.state_dict())
    assert moved(data, changed) == 0


def test_standard_sets_are_split_as_in_the_released_version():
    shuffled = torch.randperm(100, generator=torch.Generator().manual_seed(0))
    np.savez("d.npz", train_images=IMAGES, train_labels=[0] * 400, test_images=IMAGES[:100], test_labels=[1] * 100)
    data = NPZ("d.npz", validation=0, calibration=20, calibration_from="test")
    generator = torch.Generator().manual_seed(0)
    torch.randperm(400, generator=generator)
    assert torch.equal(data.rows["calibration"], 400 + torch.randperm(100, generator=generator)[:20])
    Path("folds.json").write_text("[[100]]")
    assert torch.equal(table(range(101), test_rows="folds.json").rows["val"], shuffled[:10])


def test_a_data_set_is_pickled_without_the_trainer():
    data = Digits()
    data.trainer = lambda: "as unpicklable as a running Trainer"
    copy = pickle.loads(pickle.dumps(data.test_dataloader().dataset))
    assert copy[0][0].shape == (1, 8, 8)
    assert data.trainer is not None


@pytest.mark.slow
def test_loader_workers_need_no_fork():
    photo_folders("photos", ["a", "b"])
    data = ImageFolders("photos", 8, memory_gb=0, workers=1, shift=1)
    run = trainer(monitor(), max_epochs=1)
    run.fit(module := BaselineCNN(**data.model_arguments(), widths=(4,)), datamodule=data)
    assert run.test(module, datamodule=data, verbose=False)
