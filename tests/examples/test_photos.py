import runpy
import sys
from pathlib import Path

import numpy as np
import pytest

from humble_lightning import Results
from tests.helpers import blobs
from tests.models.test_pretrained import publish

EXAMPLE = Path(__file__).parents[2] / "examples" / "photos.py"


@pytest.mark.slow
def test_every_network_is_tested_on_the_written_test_folder(monkeypatch, capsys):
    arrays = {}
    for split, rows in [("train", 300), ("test", 30)]:
        _, labels = blobs(rows, seed=rows)
        pixels = np.random.default_rng(rows).integers(0, 100, (rows, 8, 8, 3), dtype=np.uint8)
        pixels[np.arange(rows), ..., labels.numpy()] += 150
        arrays |= {f"{split}_images": pixels, f"{split}_labels": labels.numpy()}
    np.savez("colours.npz", **arrays)
    publish("test_vit", img_size=32, depth=1)
    monkeypatch.setattr(sys, "argv", ["photos.py", "colours.npz", "--epochs", "2", "--backbone", "net"])
    main = runpy.run_path(str(EXAMPLE))["main"]
    main()

    printed = capsys.readouterr().out
    for name in ("scratch", "scratch_residual", "pretrained"):
        results = Results.load(f"runs/photos/{name}")
        assert len(results.fingerprints) == 30
        assert f"{name:18} accuracy   {results['clean/accuracy']:.3f}" in printed
    assert results["clean/accuracy"] > 0.9
    with pytest.raises(SystemExit):  # a second run would mix its photos with the first's
        main()
