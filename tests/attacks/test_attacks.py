import copy
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from humble_lightning import PGD, AdaptivePGD, HumbleError, TransferPGD
from humble_lightning.core.draws import NetworkDraws
from humble_lightning.core.network import Network
from humble_lightning.core.union import unite
from humble_lightning.tasks.classification import Classification
from tests.helpers import blobs, gated, trained

X, Y = blobs(200, 5)


@pytest.fixture(scope="module")
def net():
    return trained()


@pytest.fixture(scope="module")
def predictor(net):
    return gated(net)


def wrong(predictor, inputs):
    return predictor(inputs).label != Y


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize(("norm", "epsilon"), [("linf", 0.15), ("l2", 0.35)])
def test_at_least_as_strong_as_foolbox(net, predictor, norm, epsilon):
    import foolbox

    kind = foolbox.attacks.LinfPGD if norm == "linf" else foolbox.attacks.L2PGD
    attack = kind(abs_stepsize=epsilon / 4, steps=10, random_start=False)
    _, theirs, fooled = attack(foolbox.PyTorchModel(net, (0, 1), device="cpu"), X, Y, epsilons=epsilon)
    ours = PGD(epsilon, 10, epsilon / 4, norm)(predictor, X, Y)
    assert fooled.sum() > 40
    assert (wrong(predictor, ours) >= fooled).all()
    assert ((ours - theirs).abs().amax(1) < 1e-3).double().mean() > 0.7  # we keep the best step, and they the last


@pytest.mark.slow
@given(st.sampled_from([PGD, AdaptivePGD]), st.sampled_from(["linf", "l2"]), st.floats(0, 0.5), st.integers(1, 2))
def test_budget_and_bounds_hold(predictor, kind, norm, epsilon, restarts):
    attacked = kind(epsilon, 2, 0.4, norm, restarts)(predictor, X[:9], Y[:9])
    assert (attacked - X[:9]).norm(p=2 if norm == "l2" else torch.inf, dim=1).max() <= epsilon + 1e-6
    assert 0 <= attacked.min() <= attacked.max() <= 1


def test_zero_is_clean_and_errors_grow_with_epsilon(predictor):
    with torch.inference_mode():
        attacked = [PGD(epsilon, 10)(predictor, X.clone(), Y.clone()) for epsilon in (0, 0.02, 0.1, "64/255")]
    errors = [int(wrong(predictor, inputs).sum()) for inputs in attacked]
    assert torch.equal(attacked[0], X)
    assert errors == sorted(set(errors))


def test_the_budget_is_in_declared_units(predictor):
    normalised = (X - 0.5) / 0.25
    with pytest.raises(HumbleError, match="outside the bounds"):
        PGD(0.1)(predictor, normalised, Y)
    pixels = PGD(0.1, mean=0.5, std=0.25)(predictor, normalised, Y) * 0.25 + 0.5
    assert (pixels - X).abs().max() == pytest.approx(0.1, abs=1e-5)
    assert pixels.min() >= -1e-6
    assert (PGD(3, bounds=None)(predictor, 9 * X, Y) - 9 * X).abs().max() == pytest.approx(3)


def test_huge_logits_and_a_final_softmax_do_not_stop_it(net, predictor):
    sharp = copy.deepcopy(net)
    for weight in sharp[-1].parameters():
        weight.data *= 1000
    expected = wrong(predictor, PGD(0.15)(predictor, X, Y)).sum()
    for other in (gated(sharp), gated(nn.Sequential(net, nn.Softmax(1)), task=Classification("probs"))):
        assert wrong(other, PGD(0.15)(other, X, Y)).sum() >= 0.95 * expected


@pytest.mark.slow
@pytest.mark.parametrize("score", ["confidence", "variance", "mutual_information"])
def test_the_whole_mixture_and_its_gate_are_attacked(net, predictor, score):
    base = Network.of(net)
    members = [base, *(base.with_state(trained(seed=seed).state_dict()) for seed in (1, 2))]
    ensemble = gated(unite([NetworkDraws(member) for member in members]), score=score)

    def harm(inputs):
        return wrong(ensemble, inputs) & ~ensemble(inputs).deferred

    direct, adaptive = (kind(0.2, 10)(ensemble, X, Y) for kind in (PGD, AdaptivePGD))
    assert wrong(ensemble, direct).sum() > wrong(ensemble, PGD(0.2, 10)(predictor, X, Y)).sum()
    assert (harm(adaptive) >= harm(direct)).all()
    assert score == "confidence" or harm(adaptive).sum() > harm(direct).sum()


def test_a_transfer_is_the_attack_on_its_source_and_is_computed_once(net, predictor):
    victims = [gated(trained(seed=seed)) for seed in (1, 2)]
    first = TransferPGD(net, 0.1, cache="cache")(victims[0], X, Y)
    assert torch.equal(first, PGD(0.1)(predictor, X, Y))
    (file,) = Path("cache").iterdir()
    torch.save({"attacked": X / 2}, file)
    assert torch.equal(TransferPGD(net, 0.1, cache="cache")(victims[1], X, Y), X / 2)
    assert not torch.equal(TransferPGD(net, 0.2, cache="cache")(victims[1], X, Y), X / 2)


def test_a_source_among_the_draws_is_refused(net):
    base = Network.of(trained(seed=1))
    ensemble = gated(unite([NetworkDraws(base), NetworkDraws(base.with_state(net.state_dict()))]))
    with pytest.raises(HumbleError, match="direct attack"):
        TransferPGD(net, 0.1)(ensemble, X, Y)


@pytest.mark.parametrize(("epsilon", "cause"), [(-0.1, "at least 0"), (8, "Did you mean 8/255"), ("big", "fraction")])
def test_bad_budgets_are_refused(epsilon, cause):
    with pytest.raises(HumbleError, match=cause):
        PGD(epsilon)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("norm", ["linf", "l2"])
def test_half_precision_stays_within_the_budget(dtype, norm):
    x, y = blobs(200, 5)
    x = x.to(dtype)
    change = PGD(1.54 / 255, 5, norm=norm)(gated(trained()).to(dtype), x, y).float() - x.float()
    lengths = change.norm(torch.inf if norm == "linf" else 2, dim=1)
    assert 0.7 * 1.54 / 255 < lengths.amax() <= 1.54 / 255 * (1 + 1e-6)


class FaintInBfloat16(nn.Module):
    def forward(self, x):
        return x.detach() + 0 * x if torch.is_autocast_enabled("cpu") else x


@pytest.mark.parametrize("first", [nn.Identity, FaintInBfloat16])
def test_gradients_in_bfloat16_win_as_many_rows(net, predictor, first):
    types = set()
    coarse = gated(nn.Sequential(first(), copy.deepcopy(net)))
    coarse.draws.network.architecture.module.register_forward_hook(lambda *call: types.add(call[2].dtype))
    attacked = PGD(0.15, precision="bf16")(coarse, X, Y)
    assert types == {torch.bfloat16, torch.float32}
    assert (attacked - X).abs().max() == pytest.approx(0.15, abs=1e-6)
    assert wrong(predictor, attacked).sum() >= wrong(predictor, PGD(0.15)(predictor, X, Y)).sum() - 1 > 40


@pytest.mark.slow
@pytest.mark.parametrize(("norm", "epsilon"), [("linf", 0.25), ("l2", 0.6)])
def test_dropping_rows_that_are_won_or_hopeless_loses_no_win(net, norm, epsilon, monkeypatch):
    predictor = gated(copy.deepcopy(net))
    passes = []
    predictor.draws.network.architecture.module.register_forward_hook(lambda *call: passes.append(len(call[2])))

    def outcome():
        passes.clear()
        answer = predictor(AdaptivePGD(epsilon, norm=norm)(predictor, X, Y))
        return (answer.label != Y) & ~answer.deferred, sum(passes)

    wins, work = outcome()
    monkeypatch.setattr("humble_lightning.attacks.adaptive._won", lambda *_: None)
    all_wins, all_work = outcome()
    assert all_wins.sum() > 10
    assert (wins >= all_wins).all()
    assert work < 0.6 * all_work
