"""A user's own method, draws, noise or score gives the same answers alone, in an ensemble, moved and reloaded."""

import enum
from pathlib import Path

import numpy as np
import pytest
import torch
from omegaconf import OmegaConf
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from humble_lightning import (
    PGD,
    AdaptivePGD,
    AdversarialTraining,
    BaselineCNN,
    DeepEnsemble,
    HumbleError,
    MCDropout,
    Method,
    Network,
    NetworkDraws,
    Noise,
    Results,
    Score,
    Shift,
    Variational,
    calibrate,
    load_predictor,
)
from humble_lightning.core.union import Union
from humble_lightning.methods.mc_dropout import dropout_draws
from tests.helpers import Data, Project, blobs, gated, loader, mlp, monitor, trained, trainer

X = blobs(50, 7)[0]


def reloaded(predictor, module=None):
    predictor.save("p.pt")
    return load_predictor("p.pt", module or mlp())


def test_an_ensemble_keeps_the_one_draw_of_a_method():
    class Silenced(Method):
        def draws(self, network, context):
            zeros = {name: 0 * network.weights[name][None] for name in ("net.3.weight", "net.3.bias")}
            return NetworkDraws(network, 1, zeros)

    for seed in (0, 1):
        torch.save({"state_dict": Project(trained(seed=seed)).state_dict()}, f"{seed}.ckpt")
    watch = monitor()
    trainer(DeepEnsemble(checkpoints=["0.ckpt", "1.ckpt"]), Silenced(), watch).test(Project(), datamodule=Data())
    assert torch.allclose(watch.predictor(X).probs, torch.tensor(1 / 3))


class Sharpened(NetworkDraws):
    def __init__(self, network, factor=1.0):
        super().__init__(network)
        self.factor = factor

    def forward(self, inputs):
        return self.factor * super().forward(inputs)


class Forgetful(NetworkDraws):
    def __init__(self, network, factor=1.0):
        super().__init__(network)
        self._factor = factor

    def forward(self, inputs):
        return self._factor * super().forward(inputs)


def test_a_subclass_comes_back_as_itself_or_is_not_written():
    predictor = gated(Sharpened(Network.of(trained()), 5.0))
    assert torch.equal(reloaded(predictor)(X).probs, predictor(X).probs)
    with pytest.raises(HumbleError, match="Forgetful would not come back"):
        gated(Forgetful(Network.of(trained()), 5.0)).save("forgetful.pt")
    assert not Path("forgetful.pt").exists()


class Offset(Noise):
    kind = "offset"

    def __init__(self, by):
        super().__init__()
        self.register_buffer("by", by)

    def applied(self, architecture, draw, touched):
        return architecture.layers()["3"].register_forward_hook(lambda layer, args, outputs: outputs + self.by)

    def arguments(self):
        return {"by": self.by.clone()}


def test_tensors_that_are_made_while_saving_are_not_mixed_up():
    network = Network.of(trained())
    members = [NetworkDraws(network, 2, noise=Offset(torch.full((3,), float(number)))) for number in range(5)]
    assert [float(member.noise.by[0]) for member in reloaded(gated(Union(members))).draws.members] == [0, 1, 2, 3, 4]


class Disagreement(Score):
    name = "disagreement"
    stand_in = "variance"

    def __init__(self, power=1.0):
        self.power = power

    def __call__(self, predictor, inputs, mixture):
        return mixture["epistemic"].detach() ** self.power


def test_a_score_is_saved_with_its_settings_and_attacked_through_its_stand_in():
    predictor = gated(dropout_draws(Network.of(trained()), X, 5, torch.Generator()), score=Disagreement(0.5))
    assert torch.equal(reloaded(predictor)(X).score, predictor(X).epistemic.sqrt())
    x, y = blobs(100, 5)
    wins = [predictor(attack(predictor, x, y)) for attack in (PGD(0.2, 5), AdaptivePGD(0.2, 5))]
    plain, adaptive = (int(((answer.label != y) & ~answer.deferred).sum()) for answer in wins)
    assert adaptive > plain


def test_test_rows_never_loosen_the_saved_guard():
    options = {"shape": (1, 2, 2)}
    x, y = blobs(40, 3, **options)
    module = Project(nn.Sequential(nn.Flatten(), nn.Linear(4, 3)))
    watch = monitor(calibration=loader(50, 2, **options))
    trainer(watch).test(module, DataLoader(TensorDataset(255 * x, y), 20))
    assert any("would be refused" in warning for warning in watch.results[0].warnings)
    with pytest.raises(HumbleError, match="pixels in"):
        load_predictor(watch.folder / "predictor.pt", module)(255 * x)


def test_several_methods_may_change_training():
    class Counting(Method):
        role = "training"
        steps = 0

        def on_before_optimizer_step(self, *_):
            self.steps += 1

    trainer(counting := Counting(), AdversarialTraining(0.1), max_epochs=1).fit(Project(), datamodule=Data())
    assert counting.steps == 4


@pytest.mark.parametrize("as_dictionary", [False, True])
def test_arguments_come_by_position_or_by_name(as_dictionary):
    class Masked(nn.Linear):
        def forward(self, x, mask):
            return super().forward(x * mask)

    x, y = blobs(50)
    mask = x > 0.3
    module = Masked(8, 3)
    predictor = calibrate(module, [({"x": x, "mask": mask}, y) if as_dictionary else (x, mask, y)])
    for answer in (predictor(x, mask), predictor(x, mask=mask), predictor(mask=mask, x=x)):
        assert torch.allclose(answer.probs, module(x, mask).softmax(1))
    with pytest.raises(HumbleError, match="expects the inputs"):
        predictor(mask=mask)


def test_untrained_variational_layers_are_refused_and_given_back():
    module = Project(trained())
    names = list(module.state_dict())
    with pytest.raises(HumbleError, match="have not been trained"):
        trainer(Variational(), monitor()).test(module, datamodule=Data())
    assert list(module.state_dict()) == names
    assert type(module.net[0]) is nn.Linear


def test_a_reused_monitor_follows_its_trainers_methods():
    module = Project(trained())
    watch = monitor()
    trainer(watch).test(module, datamodule=Data())
    tested = watch.predictor
    trainer(watch).predict(module, loader(5, 9))
    assert watch.predictor is tested
    for samples in (5, 7):
        trainer(MCDropout(samples), watch).predict(module, datamodule=Data())
        assert watch.predictor.draws.count == samples


def test_one_spread_may_serve_several_means():
    class Shared(nn.Linear):
        def forward(self, x):
            outputs = super().forward(x)
            return outputs[:, :3], outputs[:, 3:]

    module = Shared(8, 4)
    answer = calibrate(module, [(X, X[:, :3])], output="mean_logvar")(X)
    mean, log_variance = module(X)
    assert torch.allclose(answer.mean, mean)
    assert torch.allclose(answer.variance, log_variance.exp().expand(-1, 3))


class Choice(enum.StrEnum):
    ENTROPY = "entropy"
    APS = "aps"


def test_settings_of_any_type_give_files_that_open():
    config = OmegaConf.create(
        {"names": ["a", "b", "c"], "std": [1.0], "bounds": [0, 1], "widths": [2, 2], "levels": [2]}
    )
    options = {"shape": (1, 4, 4)}
    module = BaselineCNN(np.int64(3), 1, 4, widths=config.widths, dropout=np.float32(0.5), std=config.std)
    watch = monitor(
        deferral=np.float32(0.25),
        score=Choice.ENTROPY,
        names=config.names,
        conformal=OmegaConf.create({"coverage": 0.8, "method": "aps"}),
        attacks=[PGD(np.float64(0.1), np.int64(1), bounds=config.bounds, std=config.std, mean=torch.zeros(1))],
        shifts=[Shift("jpeg", config.levels, std=config.std)],
        calibration=loader(40, 2, **options),
    )
    trainer(MCDropout(np.int64(3)), watch).test(module, loader(20, 3, **options))
    predictor = load_predictor(watch.folder / "predictor.pt")
    x = blobs(5, **options)[0]
    assert predictor.task.names == ["a", "b", "c"]
    assert torch.equal(predictor(x).label_set, watch.predictor(x).label_set)
    assert Results.load(watch.folder).conditions["pgd"]["settings"]["std"] == [1.0]
