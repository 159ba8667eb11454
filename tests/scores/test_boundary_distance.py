import torch
from torch import nn

from humble_lightning import AdaptivePGD, BoundaryDistance
from tests.helpers import blobs, gated, trained


def test_for_a_linear_model_it_is_the_margin_over_the_weights_length():
    net, (x, _) = nn.Linear(8, 2), blobs(50, classes=2)
    with torch.inference_mode():
        answer = gated(net, score=BoundaryDistance(2.0, 20, None), classes=2)(x)
    margin = (net(x)[:, 0] - net(x)[:, 1]).abs() / (net.weight[0] - net.weight[1]).abs().sum()
    torch.testing.assert_close(-answer.score, margin.detach(), atol=1e-4, rtol=0)


def test_an_adaptive_attack_is_judged_by_the_real_gate():
    predictor, (x, y) = gated(trained(), score=BoundaryDistance()), blobs(60, 5)
    clean, attacked = predictor(x), predictor(AdaptivePGD(0.3, 5)(predictor, x, y))
    assert ((attacked.label != y) & ~attacked.deferred).sum() > ((clean.label != y) & ~clean.deferred).sum() + 10
