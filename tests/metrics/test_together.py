from functools import partial

import pytest
import torch
from torchmetrics import MetricCollection

from humble_lightning.metrics import AURC, DetectionAUROC, ExpectedCalibrationError, Risk, WrongAnswered


def decisions(number):
    return torch.rand(16) < 0.3, (torch.rand(16) < 0.4) & (number > 0)


def predictions(_):
    return torch.randn(64, 3).softmax(1), torch.randint(3, (64,))


def scores(_):
    return torch.rand(16), torch.rand(16) < 0.5


BY_MASS = partial(ExpectedCalibrationError, binning="mass")


@pytest.mark.parametrize(
    ("kinds", "batch"),
    [
        ([Risk, WrongAnswered], decisions),
        ([ExpectedCalibrationError, BY_MASS], predictions),
        ([AURC, DetectionAUROC], scores),
    ],
)
def test_metrics_in_a_collection_give_their_values_alone(kinds, batch):
    alone = {str(number): kind() for number, kind in enumerate(kinds)}
    together = MetricCollection({name: metric.clone() for name, metric in alone.items()})
    for number in range(80):
        values = batch(number)
        for metric in (together, *alone.values()):
            metric.update(*values)
    assert together.compute() == {name: metric.compute() for name, metric in alone.items()}


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32])
@pytest.mark.parametrize(
    ("kind", "batch"), [(AURC, scores), (BY_MASS, predictions), (ExpectedCalibrationError, predictions)]
)
def test_a_rank_without_rows_changes_nothing(kind, batch, dtype):
    values, flags = batch(0)
    ranks = [kind(), kind()]
    ranks[0].update(values.to(dtype), flags)
    expected = ranks[0].estimate()

    sent = [[], []]
    for metric, tensors in zip(ranks, sent, strict=True):
        metric.sync(lambda tensor, group, to=tensors: to.append(tensor) or [tensor], distributed_available=lambda: True)
        metric.unsync()
    assert [tensor.dtype for tensor in sent[0]] == [tensor.dtype for tensor in sent[1]]
    gathered = zip(*sent, strict=True)
    ranks[1].sync(lambda tensor, group: list(next(gathered)), distributed_available=lambda: True)
    assert ranks[1]._estimate().value == pytest.approx(expected.value, rel=1e-6)
