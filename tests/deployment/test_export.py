from pathlib import Path

import onnxruntime
import pytest
import torch

from humble_lightning import (
    SWAG,
    BaselineCNN,
    BoundaryDistance,
    DeepEnsemble,
    Digits,
    EvidentialCNN,
    HumbleError,
    Laplace,
    MCDropout,
    MultiHeadCNN,
    VariationalCNN,
    calibrate,
    export_onnx,
)
from tests.helpers import blobs, fit_and_test, gated, mlp, monitor

SMALL = {"in_channels": 1, "image_size": 8, "widths": (4,), "hidden": 16, "lr": 0.02}
CASES = {
    "dropout ensemble": lambda: (BaselineCNN(**SMALL), [DeepEnsemble(2), MCDropout(3)], {"score": "variance"}),
    "swag": lambda: (BaselineCNN(backbone="residual", **SMALL), [SWAG(2)], {"temperature": True, "conformal": 0.9}),
    "laplace": lambda: (BaselineCNN(**SMALL), [Laplace(4, prior_precision=1.0)], {}),
    "variational": lambda: (VariationalCNN(samples=3, **SMALL), [], {}),
    "multi-head": lambda: (MultiHeadCNN(heads=2, **SMALL), [], {}),
    "evidential": lambda: (EvidentialCNN(**SMALL), [], {"score": "vacuity"}),
}


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
def test_onnxruntime_gives_the_same_decisions_at_any_batch_size(case):
    module, methods, options = CASES[case]()
    watch, _ = fit_and_test(*methods, module=module, data=Digits(), watch=monitor(**options), max_epochs=2)
    names, x = export_onnx(watch.predictor, "p.onnx"), next(iter(Digits().test_dataloader()))[0].clone()
    x[3] = torch.nan
    session = onnxruntime.InferenceSession("p.onnx")
    for inputs in (x[:1], x):
        found, expected = (
            dict(zip(names, session.run(None, {"input": inputs.numpy()}), strict=True)),
            watch.predictor(inputs),
        )
        assert found["deferred"].tolist() == expected.deferred.tolist()
        assert found["label"].tolist() == expected.label.tolist()
        torch.testing.assert_close(torch.from_numpy(found["score"]), expected.score, atol=1e-4, rtol=0, equal_nan=True)
    assert 0 < expected.deferred.sum() < len(x)


def test_a_score_that_needs_gradients_is_refused():
    with pytest.raises(HumbleError, match="ONNX cannot"):
        export_onnx(gated(mlp(), score=BoundaryDistance()), "p.onnx")
    assert not list(Path().iterdir())


class Sequences(torch.nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, x):
        features = self.layer(x)
        return (features[0] if isinstance(features, tuple) else features).mean(1)


@pytest.mark.slow
@pytest.mark.parametrize("layer", [lambda: torch.nn.Linear(2, 3), lambda: torch.nn.LSTM(2, 3, batch_first=True)])
def test_a_length_that_varied_stays_free_or_no_file_is_written(layer):
    predictor = calibrate(Sequences(layer()), [blobs(20, length, shape=(length, 2)) for length in (4, 6)])
    try:
        export_onnx(predictor, "p.onnx")
    except HumbleError:
        assert isinstance(predictor.draws.network.architecture.module.layer, torch.nn.LSTM)
        assert not list(Path().iterdir())
        return
    x = torch.rand(5, 9, 2)
    (probs,) = onnxruntime.InferenceSession("p.onnx").run(["probs"], {"input": x.numpy()})
    assert torch.allclose(torch.from_numpy(probs), predictor(x).probs, atol=1e-5)
