"""Whatever a file holds, every row comes out or is named, and the only error is ours.

For a longer search, raise the number of cases: ``FUZZ_CASES=5000 pytest tests/data/test_fuzz.py``.
"""

import csv
import io
import os
import random
import shutil
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from humble_lightning import CSV, HumbleError, ImageFolders, load_predictor
from humble_lightning.cli.configs import SHIPPED, expand_configs
from humble_lightning.cli.study_file import read_study
from humble_lightning.data.unlabelled import unlabelled

CASES = range(int(os.environ.get("FUZZ_CASES", "40")))
PREDICTOR = Path(__file__).parents[1] / "formats/version_1/multi_head.pt"
TABLE = {"kind": "table", "features": ["a", "b"], "categories": {}, "name": "id"}
PIECES = [*(bytes([byte]) for byte in b'",;\t|\n\r\0\xff .-e:[]{}&*!?#%'), b"\xef\xbb\xbf", b"<<: ", b"2025-13-01"]

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::PIL.Image.DecompressionBombWarning")


def mutated(data, seed):
    chance = random.Random(seed)
    for _ in range(chance.randint(1, 3)):
        start = chance.randrange(len(data) + 1)
        piece = chance.choice([b"", chance.choice(PIECES), chance.choice(PIECES), chance.randbytes(1)])
        data = data[:start] + piece + data[start + chance.choice([0, 1, 1, 5]) :]
    return data


def test_any_cells_that_a_writer_quotes_come_back():
    for seed in CASES:
        chance = random.Random(seed)
        names = [f"r{row}" + "".join(chance.choices('ab ,;"\n|é', k=4)) + "." for row in range(5)]
        with Path("t.csv").open("w", newline="", encoding="utf-8") as file:
            writer = csv.writer(file, delimiter=chance.choice(",;\t|"))
            writer.writerows([["a", "b", "id"], *([row, 0.5, name] for row, name in enumerate(names))])
        (batch,) = unlabelled("t.csv", TABLE)
        assert (list(batch["name"]), batch["input"][:, 0].tolist()) == (names, [0, 1, 2, 3, 4]), seed


def test_damaged_tables():
    rows = [f"r{row},{row}.5,{row % 3},{row * row}\n".encode() for row in range(12)]
    for seed in range(5 * len(CASES)):
        damaged = mutated(b"".join([b"id,a,b,y\n", *rows]), seed)
        Path("t.csv").write_bytes(damaged)
        with suppress(HumbleError):
            CSV("t.csv", "y", name="id", classify=seed % 2 == 0).state_dict()
        with suppress(HumbleError):
            (batch,) = unlabelled("t.csv", TABLE)
            for row in range(12):
                assert b"\n" + rows[row] not in damaged or [row + 0.5, row % 3] in batch["input"].tolist(), seed
            assert all(map(bool, batch["problem"][batch["input"].isnan().any(1).numpy()])), seed


def test_damaged_configs_and_studies():
    for seed in CASES:
        Path("c.yaml").write_bytes(mutated((SHIPPED / "data/csv.yaml").read_bytes(), seed))
        Path("s.yaml").write_bytes(mutated((SHIPPED / "studies/heads.yaml").read_bytes(), seed))
        with suppress(HumbleError):
            expand_configs(["--config", "c.yaml"])
        with suppress(HumbleError):
            read_study("s.yaml", [])


def test_damaged_photos():
    picture = Image.fromarray(np.random.default_rng(0).integers(0, 256, (6, 6, 3), dtype=np.uint8))
    for seed in CASES[::4]:
        shutil.rmtree("photos", ignore_errors=True)
        for number, kind in enumerate(["jpeg", "png", "tiff", "webp", "gif", "bmp"]):
            picture.save(content := io.BytesIO(), kind)
            Path(f"photos/{number % 2}").mkdir(parents=True, exist_ok=True)
            Path(f"photos/{number % 2}/p.{kind}").write_bytes(mutated(content.getvalue(), seed))
        (batch,) = unlabelled("photos", {"kind": "images", "size": [4, 4], "channels": 3})
        assert len(batch["name"]) == 6
        if any(batch["problem"]):
            with pytest.raises(HumbleError, match=batch["name"][batch["problem"].astype(bool)][0]):
                ImageFolders("photos", 4).read()
        else:
            assert len(ImageFolders("photos", 4).content.targets) == 6


def test_a_predictor_with_damaged_bytes_is_refused_or_unchanged():
    inputs = torch.rand(2, 1, 8, 8)
    expected = load_predictor(PREDICTOR)(inputs).probs
    for seed in CASES:
        content = bytearray(PREDICTOR.read_bytes())
        content[random.Random(seed).randrange(len(content))] ^= 1 << seed % 8
        Path("p.pt").write_bytes(content if seed % 4 else mutated(bytes(content), seed))
        with suppress(HumbleError):
            assert torch.equal(load_predictor("p.pt")(inputs).probs, expected), seed


def test_a_predictor_with_a_wrong_entry_gets_our_error():
    for seed in CASES:
        chance = random.Random(seed)
        content = part = torch.load(PREDICTOR)
        key = chance.choice(list(part))
        while isinstance(part[key], dict) and part[key] and chance.random() < 0.85:
            part = part[key]
            key = chance.choice(list(part))
        part[key] = chance.choice([None, -1, "x", [], {}, torch.zeros(2)])
        torch.save(content, "p.pt")
        with suppress(HumbleError):
            load_predictor("p.pt")
