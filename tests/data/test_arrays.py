import pickle
import struct
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torchvision import datasets

from humble_lightning import CIFAR10, NPZ, Digits, FashionMNIST, HumbleError
from humble_lightning.data.images import augment

IMAGES = np.random.default_rng(0).integers(0, 256, (50, 32, 32, 3), dtype=np.uint8)
LABELS = np.arange(50) % 10


@pytest.mark.slow
@given(st.integers(0, 999), st.sampled_from(["train", "test"]), st.sampled_from([0, 0.1, 100]))
def test_splits_are_a_seeded_partition(seed, origin, validation):
    rows, again = (Digits(seed=seed, calibration_from=origin, validation=validation).rows for _ in range(2))
    assert torch.equal(torch.cat(list(rows.values())).sort().values, torch.arange(1797))
    assert all(torch.equal(rows[split], again[split]) for split in rows)
    assert not torch.equal(rows["test"], Digits(seed=seed + 1).rows["test"])


def test_augmentation_gives_every_crop_and_mirror_and_nothing_else():
    image = torch.arange(1, 25, dtype=torch.uint8).reshape(1, 3, 4, 2)
    padded = F.pad(image[0], (0, 0, 1, 1, 1, 1))
    crops = [padded[top : top + 3, left : left + 4] for top in range(3) for left in range(3)]
    expected = torch.stack(crops + [crop.flip(1) for crop in crops]).unique(dim=0)
    found, counts = augment(image.expand(3600, -1, -1, -1), True, 1).unique(dim=0, return_counts=True)
    assert torch.equal(found, expected)
    assert 150 < counts.min() <= counts.max() < 250


def test_an_npz_keeps_its_own_parts_and_only_training_is_augmented():
    parts = {"train": slice(30), "val": slice(30, 40), "test": slice(40, 50)}
    arrays = {f"{part}_images": IMAGES[rows] for part, rows in parts.items()}
    np.savez("d.npz", **arrays, **{f"{part}_labels": LABELS[rows, None] for part, rows in parts.items()})
    data = NPZ("d.npz", shift=4, calibration=5)
    ((images, labels),) = data.test_dataloader()
    assert torch.equal(images, torch.from_numpy(IMAGES[40:]).permute(0, 3, 1, 2) / 255)
    assert labels.tolist() == LABELS[40:].tolist()
    assert {split: len(rows) for split, rows in data.rows.items()} == {
        "train": 25,
        "val": 10,
        "test": 10,
        "calibration": 5,
    }


@pytest.mark.parametrize(
    ("arrays", "cause"),
    [
        ({"train_images": IMAGES}, "lacks the array train_labels"),
        ({"train_images": IMAGES / 255, "train_labels": LABELS}, "must be uint8"),
        ({"train_images": IMAGES.transpose(0, 3, 1, 2), "train_labels": LABELS}, "must be uint8 of shape"),
        ({"train_images": IMAGES, "train_labels": LABELS[:9]}, "one whole number for each"),
        ({"train_images": IMAGES, "train_labels": LABELS, "class_names": ["a", "b"]}, "label 2, outside"),
        ({"train_images": np.array([{}])}, "never loaded"),
    ],
)
def test_a_bad_npz_is_named(arrays, cause):
    np.savez("d.npz", **arrays)
    with pytest.raises(HumbleError, match=cause):
        NPZ("d.npz").setup("fit")


def test_a_changed_split_is_refused_for_an_old_checkpoint():
    state = Digits().state_dict()
    Digits(batch_size=5).load_state_dict(state)
    with pytest.raises(HumbleError, match="training rows could land"):
        Digits(seed=1).load_state_dict(state)


def test_torchvisions_layouts(monkeypatch):
    (folder := Path("data/cifar-10-batches-py")).mkdir(parents=True)
    batch = {"data": IMAGES.transpose(0, 3, 1, 2).reshape(50, -1), "labels": LABELS.tolist()}
    for name in [*(f"data_batch_{number}" for number in range(1, 6)), "test_batch"]:
        (folder / name).write_bytes(pickle.dumps(batch))
    (folder / "batches.meta").write_bytes(pickle.dumps({"label_names": list("abcdefghij")}))
    monkeypatch.setattr(datasets.cifar, "check_integrity", lambda *_: True)
    cifar = CIFAR10()
    assert torch.equal(cifar.content.inputs[cifar.rows["test"]], torch.from_numpy(IMAGES))
    assert cifar.target_names == list("abcdefghij")

    (folder := Path("data/FashionMNIST/raw")).mkdir(parents=True)
    for part in ("train", "t10k"):
        (folder / f"{part}-images-idx3-ubyte").write_bytes(struct.pack(">4i", 2051, 50, 28, 28) + bytes(50 * 784))
        (folder / f"{part}-labels-idx1-ubyte").write_bytes(struct.pack(">2i", 2049, 50) + bytes(LABELS.tolist()))
    assert FashionMNIST().model_arguments() == {"num_classes": 10, "in_channels": 1, "image_size": [28, 28]}
