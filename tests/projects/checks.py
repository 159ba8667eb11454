"""What must hold for every project, whichever library it is built from."""

import pytest
import torch
import torch.nn.functional as F

from humble_lightning import load_predictor


def assert_figures_are_the_steps(logged, accuracy, loss, at_least=0.7):
    """``accuracy`` and ``loss`` are the keys under which the project's test step logs its own."""
    assert logged["test_clean/accuracy"] == pytest.approx(logged[accuracy], abs=1e-6)
    assert logged["test_clean/nll"] == pytest.approx(logged[loss], rel=1e-4)
    assert logged[accuracy] >= at_least


def reloaded(monitor, fresh_module):
    return load_predictor(monitor.folder / "predictor.pt", fresh_module)


@torch.no_grad()
def assert_sampled_ensemble_works(monitor, logged, fresh_module, inputs, target):
    """For two members with a sampler. ``inputs`` holds all of the test rows, as a tuple or by name."""
    args, kwargs = ((), inputs) if isinstance(inputs, dict) else (inputs, {})
    answer = reloaded(monitor, fresh_module)(*args, **kwargs)
    torch.testing.assert_close(answer, monitor.predictor(*args, **kwargs))
    assert_answer_is_the_tested_one(answer, target, logged)
    assert_gate_helps(logged)
    assert_members_learnt_apart(monitor.predictor.draws(inputs).softmax(2), target)


def assert_answer_is_the_tested_one(answer, target, logged):
    assert F.nll_loss(answer.log_probs, target).item() == pytest.approx(logged["test_clean/nll"], rel=1e-4)
    assert answer.deferred.float().mean().item() == pytest.approx(logged["test_clean/deferral"])


def assert_gate_helps(logged):
    assert logged["test_clean/deferral"] == pytest.approx(0.25, abs=0.15)
    assert logged["test_clean/risk"] < 1 - logged["test_clean/accuracy"]


def assert_members_learnt_apart(probs, target):
    """Of ``(draws, rows, classes)``, the first half of the draws is one member's, and the second the other's."""
    first, second = probs.chunk(2)
    assert (first.mean(0) - second.mean(0)).abs().max() > 0.05
    for member in (first, second):
        assert (member.mean(0).argmax(1) == target).float().mean() >= 0.65
        assert (member[0] - member[1]).abs().max() > 1e-3
