import numpy as np
import pytest
import torch
from torch import nn

import humble_lightning as H
from humble_lightning.conformance import Case
from humble_lightning.core.union import Union
from humble_lightning.tasks.classification import Classification
from tests.helpers import blobs, gated, mlp, monitor, trained, trainer

X, Y = blobs(6000, 9, noise=0.35)


def jittered(network, count, seed=0):
    generator = torch.Generator().manual_seed(seed)
    weights = network.weights
    noisy = {name: each + 0.03 * torch.randn(count, *each.shape, generator=generator) for name, each in weights.items()}
    return H.NetworkDraws(network, count, noisy)


@pytest.fixture(scope="module")
def network():
    return H.Network.of(trained(noise=0.35))


def pair(draws, rows=3000, seed=2, **aims):
    rows = [blobs(rows, seed, noise=0.35)]
    return [H.calibrate(H.Predictor(draws, Classification()), rows, early_exit=each, **aims) for each in (False, True)]


def decisions(answer):
    return answer.label.masked_fill(answer.deferred, -1)


@pytest.mark.slow
@pytest.mark.parametrize("aims", [{}, {"temperature": True, "deferral": 0.1}, {"score": "entropy"}, {"deferral": 0}])
def test_few_decisions_change_and_most_draws_are_saved(network, aims):
    full, early = (each(X) for each in pair(jittered(network, 30), **aims))
    assert (decisions(full) != decisions(early)).float().mean() <= 0.006
    assert early.draws.float().mean() < 6


@pytest.mark.parametrize("members", [1, 3])
def test_an_answer_is_the_mean_of_its_own_first_draws_in_any_batch(network, members):
    draws = jittered(network, 12) if members == 1 else Union([jittered(network, 4, seed) for seed in range(3)])
    _, predictor = pair(draws)
    predictor.save("predictor.pt")
    answer = predictor(X[:200])
    running = draws(X[:200]).softmax(2).cumsum(0) / torch.arange(1, 13)[:, None, None]
    torch.testing.assert_close(answer.probs, running[answer.draws - 1, torch.arange(200)])
    assert len(answer.draws.unique()) > 2
    reloaded = H.load_predictor("predictor.pt", mlp())
    assert torch.equal(torch.cat([reloaded(part).draws for part in X[:200].split(3)]), answer.draws)
    assert H.evaluate(predictor, [(X[:200], Y[:200])])["clean/draws"] == pytest.approx(
        float(answer.draws.float().mean())
    )


def test_the_gate_is_fitted_on_the_predictor_as_it_runs(network):
    _, predictor = pair(jittered(network, 12), deferral=0.2)
    assert int(predictor(blobs(3000, 2, noise=0.35)[0]).deferred.sum()) == 600


@pytest.mark.slow
def test_guarantees_hold_for_it(network):
    outcomes = []
    for seed in range(40):
        answer = pair(jittered(network, 6), 2400, 100 + seed, max_risk=0.04, conformal=0.9)[1](X)
        assert answer.draws.float().mean() < 5.5
        risk = (answer.label != Y)[~answer.deferred].float().mean().nan_to_num()
        outcomes.append((risk > 0.04, answer.label_set.gather(1, Y[:, None]).float().mean()))
    broken, coverage = np.mean(outcomes, axis=0)
    assert broken <= 0.1
    assert coverage == pytest.approx(0.9, abs=0.01)


def test_the_adaptive_attack_fools_the_first_draw_alone():
    """The first member follows the first input, and the others the second, which no attack can turn."""
    weights = torch.tensor([[[40.0, 0]], *[[[0, 40.0]]] * 11])
    layer = nn.Linear(2, 1)
    layer.bias.data.fill_(-20)
    draws = H.NetworkDraws(
        H.Network.of(nn.Sequential(layer, nn.LeakyReLU(1.0), nn.LeakyReLU(1.0))), 12, {"0.weight": weights}
    )
    signal = torch.rand(2000, 1)
    predictor = H.calibrate(
        H.Predictor(draws, Classification()), [(signal.repeat(1, 2), signal > 0.5)], early_exit=True
    )
    x = torch.tensor([[0.6, 1.0]])
    assert int(predictor(x).label) == 1
    answer = predictor(H.AdaptivePGD(0.4)(predictor, x, torch.tensor([1])))
    assert (int(answer.label), bool(answer.deferred), int(answer.draws)) == (0, False, 1)


def test_graphs_stop_early_too():
    case = Case("classes", "graphs")
    module = case.module()
    watch = monitor(early_exit=True, calibration=case.loader(1000, 2))
    run = trainer(H.Variational(samples=4), watch, max_epochs=2)
    run.fit(module, case.loader(200, 0))
    rows = run.predict(module, case.loader(40, 3))
    assert {1, 4} <= {row["draws"] for row in rows}


@pytest.mark.slow
def test_onnx_gives_the_same_answers(network):
    assert "draws" in H.export_onnx(pair(jittered(network, 4))[1], "predictor.onnx", X[:300])


def test_where_it_cannot_help_a_note_says_why(network):
    assert "needs 334 rows" in pair(jittered(network, 4), rows=100)[1].info["calibration"]["notes"][0]
    assert "share most" in gated(mlp(), {"early_exit": True}).info["calibration"]["notes"][0]
    with pytest.raises(H.HumbleError, match="one label a row"):
        H.calibrate(mlp(), [(X, torch.rand(6000, 3))], task="regression", early_exit=True)
