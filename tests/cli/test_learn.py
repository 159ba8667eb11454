import json
from pathlib import Path

import pytest

from humble_lightning.cli import main
from tests.cli.commands import humble, newest
from tests.helpers import photo_folders, read_csv

LEARN = "learn --config digits --config few_labels --data.warp 0.3 --trainer.max_steps 30 --start 10 --count 20"


def curves(folder):
    return json.loads(Path(folder, "learning.json").read_text())["curves"]


@pytest.mark.slow
def test_the_loop_resumes_to_the_unbroken_curves():
    humble(f"{LEARN} --rounds 2 --output whole")
    humble(f"{LEARN} --rounds 1 --output parts")
    humble(f"{LEARN} --rounds 2 --output parts")
    assert curves("parts") == curves("whole")
    for rounds in curves("whole").values():
        assert [each["labels"] for each in rounds] == [10, 30, 50]
        assert rounds[-1]["value"] > rounds[0]["value"]
    assert 'alt="learning"' in Path("whole/report.html").read_text()
    with pytest.raises(SystemExit, match="other settings"):
        humble(f"{LEARN} --model.lr 0.1 --output whole")


def test_select_names_readable_files():
    photo_folders("photos", ["a", "b"])
    photo_folders("pool", ["new"], count=5)
    Path("pool/new/broken.jpg").write_text("no image")
    humble("fit --config folders --data.path photos --data.image_size 8 --model.widths [4] --trainer.max_epochs 1")
    humble(f"test --ckpt_path {newest('*.ckpt')}")
    main(f"select --predictor {newest('predictor.pt')} --inputs pool --count 4 --labelled [0]".split())
    assert sorted(row["name"] for row in read_csv("to_label.csv")) == [f"new/{number}.JPG" for number in range(1, 5)]
