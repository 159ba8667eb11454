"""Modules that do unusual things: each is measured and attacked as it is, and left as it was."""

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint, checkpoint_sequential

from humble_lightning import (
    PGD,
    SWAG,
    AdversarialTraining,
    DeepEnsemble,
    HumbleError,
    Laplace,
    MCDropout,
    calibrate,
    evaluate,
    load_predictor,
)
from tests.helpers import Data, Project, blobs, fit_and_test, loader, monitor, same_weights, trained, trainer


def under_no_grad(net, x):
    with torch.no_grad():
        features = net[:3](x)
    return net[3](features)


FORWARDS = {
    "checkpoint": lambda net, x: net[3](checkpoint(net[:3], x, use_reentrant=False)),
    "reentrant": lambda net, x: net[3](checkpoint(net[:3], x, use_reentrant=True)),
    "sequential": lambda net, x: checkpoint_sequential(net, 2, x, use_reentrant=False),
    "no_grad": under_no_grad,
    "decorated": lambda net, x: net[3](torch.no_grad()(net[:3].forward)(x)),
}


class Through(Project):
    def __init__(self, net, route):
        super().__init__(net)
        self.route = route

    def forward(self, x):
        return self.route(self.net, x)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")
@pytest.mark.parametrize("name", FORWARDS)
@pytest.mark.parametrize("methods", [list, lambda: [MCDropout(4)], lambda: [Laplace(4, prior_precision=1.0)]])
def test_attacks_are_as_strong_through_checkpoints_and_no_grad(name, methods):
    net = trained()
    figures = []
    for module in (Project(net), Through(net, FORWARDS[name])):
        watch = monitor(attacks=[PGD(0.15, 3)])
        figures.append(trainer(*methods(), watch).test(module, datamodule=Data(), verbose=False)[0]["test_pgd/nll"])
        assert not any("masked" in warning for warning in watch.results[0].warnings)
    assert figures[1] == pytest.approx(figures[0], rel=1e-5)


@pytest.mark.parametrize(
    "route", [lambda net, x: net(x.detach()), lambda net, x: net(torch.cat([x[:, :2], x[:, 2:].detach()], 1))]
)
def test_gradients_that_are_cut_wholly_or_in_part_are_reported(route):
    predictor = calibrate(Through(trained(), route), loader(64, 2))
    warnings = evaluate(predictor, loader(64, 3), attacks=[PGD(0.1, 2)]).warnings
    assert any("Gradients are masked" in warning for warning in warnings)


def test_adversarial_training_sees_through_no_grad_and_refuses_a_cut_before_its_first_step():
    modules = []
    for route in (under_no_grad, lambda net, x: net(x)):
        net = trained()
        net[0].requires_grad_(False)
        trainer(AdversarialTraining(0.1), max_epochs=1).fit(Through(net, route), loader(64, 1))
        modules.append(net)
    assert same_weights(*modules)
    run = trainer(AdversarialTraining(0.1))
    with pytest.raises(HumbleError, match="passes none back"):
        run.fit(Through(trained(), lambda net, x: net(x.detach())), loader(64, 1))
    assert run.global_step == 0


class Merging(nn.Linear):
    """A low-rank update that ``eval()`` adds to the frozen weight, and ``train()`` takes off again."""

    def __init__(self):
        super().__init__(8, 3)
        self.weight.requires_grad_(False)
        self.down = nn.Parameter(torch.randn(2, 8))
        self.up = nn.Parameter(torch.zeros(3, 2))
        self.merged = False

    def train(self, mode=True):
        if mode == self.merged:
            self.weight.data += (-1 if mode else 1) * (self.up @ self.down).detach()
            self.merged = not mode
        return super().train(mode)

    def forward(self, x):
        return super().forward(x) + (0 if self.merged else x @ (self.up @ self.down).T)


class Retraining(Project):
    def on_train_epoch_start(self):
        self.train()


@pytest.mark.slow
@pytest.mark.parametrize("methods", [list, lambda: [SWAG(4, start=0.5)], lambda: [DeepEnsemble(2)]])
def test_a_layer_that_merges_on_eval_gives_the_same_answers_in_any_mode_and_instance(methods):
    module = Retraining(Merging(), lr=0.1)
    watch, logged = fit_and_test(*methods(), module=module, max_epochs=10)
    x, y = blobs(101, 3)
    draws = watch.predictor.draws(x)
    assert ((draws.argmax(2) == y).float().mean(1) > 0.7).all()
    weights = {name: weight.clone() for name, weight in module.train().state_dict().items()}
    assert torch.equal(watch.predictor.draws(x), draws)
    assert same_weights(weights, module)
    assert not module.net.merged
    assert torch.allclose(load_predictor(watch.folder / "predictor.pt", Retraining(Merging())).draws(x), draws)
    if len(draws) == 1:
        assert evaluate(module.net, [(x, y)])["clean/nll"] == pytest.approx(logged["test_clean/nll"], rel=1e-4)


class Keeping(nn.Linear):
    """Keeps what it computes in an attribute, a list, and a buffer that grows with its input."""

    def __init__(self):
        super().__init__(8, 3)
        self.history = []
        self.register_buffer("ramp", torch.ones(1, 1), persistent=False)

    def forward(self, x):
        if len(self.ramp) < len(x):
            self.ramp = torch.ones(len(x), 1)
        self.last = super().forward(x) * self.ramp[: len(x)]
        self.history.append(self.last.sum())
        return self.last


def test_computed_tensors_stay_the_modules_own_and_the_file_opens():
    module = Project(Keeping())
    watch, _ = fit_and_test(SWAG(4, start=0.5), module=module)
    last, history = module.net.last, list(module.net.history)
    x = blobs(50, 7)[0]
    answer = watch.predictor(x)
    assert module.net.last is last
    assert len(module.net.history) == len(history)
    assert torch.equal(load_predictor(watch.folder / "predictor.pt", Project(Keeping()))(x).probs, answer.probs)


@pytest.mark.filterwarnings("ignore:.*weight_norm.*:FutureWarning")
def test_a_weight_that_a_hook_computes_stays_readable():
    module = Project(nn.utils.weight_norm(nn.Linear(8, 3)))
    watch, _ = fit_and_test(SWAG(4, start=0.5), module=module)
    expected = module.net.weight.clone()
    watch.predictor(blobs(5)[0])
    assert torch.equal(module.net.weight, expected)


class Annotated(Project):
    def forward(self, x: OnlyForTypeCheckers) -> OnlyForTypeCheckers:  # noqa: F821
        return self.net(x)


@pytest.mark.slow
def test_annotations_that_cannot_be_evaluated_are_never_read():
    class Local(Annotated):  # copied to the workers with its code
        def loss(self, batch: Missing) -> Missing:  # noqa: F821
            return super().loss(batch)

    watch, logged = fit_and_test(MCDropout(4), DeepEnsemble(2), module=Local(), max_epochs=8)
    assert logged["test_clean/accuracy"] > 0.8
    x = blobs(5)[0]
    assert torch.equal(load_predictor(watch.folder / "predictor.pt", Annotated())(x=x).probs, watch.predictor(x).probs)
