"""``calibrate`` and ``evaluate``, without a Trainer."""

import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from humble_lightning import PGD, HumbleError, MCDropout, Results, calibrate, evaluate, load_predictor
from tests.helpers import Data, Project, blobs, loader, mlp, monitor, trained, trainer


def test_a_bare_module_gets_the_monitors_figures():
    net = trained()
    aims = {"deferral": 0.1, "temperature": True, "conformal": 0.8}
    logged = trainer(monitor(attacks=[PGD(0.1, 2)], **aims)).test(Project(net), datamodule=Data(), verbose=False)[0]
    results = evaluate(calibrate(net, loader(100, 2), **aims), loader(101, 3), attacks=[PGD(0.1, 2)])
    del logged["test_loss"]
    assert results.scalars("test") == pytest.approx(logged, rel=1e-6)
    results.save("run")
    assert dict(Results.load("run")) == pytest.approx(dict(results))
    with pytest.raises(KeyError, match="clean/risk"):
        results["clean/riks"]


def test_an_uncalibrated_module_is_measured_without_a_gate():
    net = trained()
    x, y = blobs(101, 3)
    results = evaluate(net.train(), loader(101, 3))
    assert net.training
    assert results["clean/nll"] == pytest.approx(F.cross_entropy(net.eval()(x), y).item())
    assert results["clean/deferral"] == 0
    assert "not calibrated" in results.warnings[-1]


def test_a_lightning_modules_own_step_is_watched():
    class Second(Project):
        def forward(self, x):
            return x[:, :3], self.net(x)

        def loss(self, batch):
            return F.cross_entropy(self(batch[0])[1], batch[1])

    net = trained()
    x = blobs(9)[0]
    assert torch.allclose(calibrate(Second(net), loader(50, 2))(x).probs, net(x).softmax(1))


def test_calibrating_again_keeps_the_draws_and_aims_and_leaves_the_original():
    watch = monitor(max_risk=0.2, confidence=0.9, temperature=True, calibration=loader(400, 2))
    trainer(MCDropout(5), watch).test(Project(trained()), loader(10, 3))
    saved = load_predictor(watch.folder / "predictor.pt", Project())
    x = blobs(50, 7)[0]
    before = saved(x)
    again = calibrate(saved, loader(400, 8, noise=0.5))
    assert again.aims == saved.aims == watch.aims
    assert again.info["calibration"]["max_risk"] == 0.2
    assert again.task.temperature > 1.5 * saved.task.temperature
    assert torch.equal(again.draws(x), saved.draws(x))
    other = calibrate(again.double(), loader(400, 8), deferral=0.5)
    assert (other.aims.max_risk, other.info["calibration"]["deferral_achieved"]) == (None, 0.5)
    assert torch.equal(saved(x).probs, before.probs)
    assert torch.equal(saved(x).deferred, before.deferred)


def test_rows_that_calibrated_are_no_test():
    predictor = calibrate(trained(), loader(100, 2))
    with pytest.raises(HumbleError, match="also calibration rows"):
        evaluate(predictor, loader(100, 2))


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"deferal": 0.1}, "'deferral'"),
        ({"names": ["a", "b"]}, "needs 3 names"),
        ({"task": "ranking"}, "task must be one of"),
        ({"task": "classification", "output": "mean"}, "output must be one of"),
        ({"output": "mean", "temperature": True}, "is for classification"),
    ],
)
def test_bad_settings_are_named(options, cause):
    with pytest.raises(HumbleError, match=cause):
        calibrate(mlp(), loader(20), **options)


def test_no_rows_are_named():
    with pytest.raises(HumbleError, match="calibration data has no rows"):
        calibrate(nn.Linear(2, 2), [])


@pytest.mark.slow
def test_neither_imports_lightning():
    program = """
import sys, torch
from humble_lightning import calibrate, evaluate
rows = lambda: [(torch.randn(40, 2), torch.randint(2, (40,)))]
evaluate(calibrate(torch.nn.Linear(2, 2), rows()), rows())
print(sorted({"lightning", "pytorch_lightning"} & set(sys.modules)))
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "[]\n"
