from pathlib import Path

import pytest
import torch
from torch.utils.data import DataLoader

from humble_lightning import HumbleError, MCDropout, PredictionWriter, SavedPredictor
from tests.helpers import Data, Project, blobs, fit_and_test, loader, monitor, read_csv, trained, trainer


def test_one_row_for_each_input_in_order():
    module, watch, writer = Project(trained()), monitor(names=["a", "b", "c"]), PredictionWriter("out.csv")
    rows = trainer(MCDropout(5), watch, writer).predict(module, datamodule=Data())
    answer = watch.predictor(blobs(101, 3)[0])
    assert [row["index"] for row in rows] == list(range(101))
    assert [row["label"] for row in rows] == ["abc"[label] for label in answer.label]
    assert [row["deferred"] for row in rows] == answer.deferred.tolist()
    assert [float(row["epistemic"]) for row in read_csv("out.csv")] == pytest.approx(
        answer.epistemic.tolist(), abs=1e-6
    )
    assert list(rows[0]) == ["index", "label", "confidence", "score", "aleatoric", "epistemic", "deferred"]
    assert "predict_step" not in vars(module)


def test_names_stay_text_and_no_file_is_overwritten():
    names = ["=1+1.png", "@x", "-a", "é, b\n.png"]
    inputs = DataLoader([{"x": x, "path": name} for x, name in zip(blobs(4)[0], names, strict=True)], 3)
    Path("out.csv").write_text("mine")
    run = trainer(monitor(calibration=loader(20)), PredictionWriter("out.csv"))
    assert [row["name"] for row in run.predict(Project(), inputs)] == names
    assert [row["name"] for row in read_csv("out_1.csv")] == ["'=1+1.png", "'@x", "'-a", names[3]]
    assert Path("out.csv").read_text() == "mine"


def test_a_saved_predictor_needs_no_data_and_no_weights():
    watch, _ = fit_and_test(MCDropout(5))
    rows = trainer(SavedPredictor(watch.folder / "predictor.pt")).predict(Project(), [loader(9, 5), loader(4, 6)])
    assert [len(part) for part in rows] == [9, 4]
    assert [row["score"] for row in rows[0]] == watch.predictor(blobs(9, 5)[0]).score.tolist()


def test_new_weights_get_a_new_predictor():
    module, watch = Project(trained()), monitor()
    run = trainer(watch)
    run.test(module, datamodule=Data(), verbose=False)
    tested = watch.predictor
    run.predict(module, datamodule=Data())
    assert watch.predictor is tested
    module.net.load_state_dict(trained(seed=1).state_dict())
    run.predict(module, datamodule=Data())
    torch.testing.assert_close(watch.predictor(x := blobs(5)[0]).probs, module(x).softmax(1))


def test_a_writer_alone_is_refused():
    with pytest.raises(HumbleError, match="needs an UncertaintyMonitor"):
        trainer(PredictionWriter()).predict(Project(), loader(4))
