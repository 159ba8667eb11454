import pytest
import torch
import torch.nn.functional as F
from lightning.pytorch import seed_everything
from torch import nn
from torch.distributions import Dirichlet

from humble_lightning import (
    SWAG,
    AdaptivePGD,
    BaselineCNN,
    DeepEnsemble,
    Digits,
    EvidentialCNN,
    HumbleError,
    Laplace,
    MCDropout,
    MultiHeadCNN,
    VariationalCNN,
    load_predictor,
)
from humble_lightning.models.evidential import kl_from_uniform
from tests.helpers import fit_and_test, monitor, same_weights, trainer

KINDS = [BaselineCNN, VariationalCNN, MultiHeadCNN, EvidentialCNN]
SMALL = {"in_channels": 1, "image_size": 8, "widths": (8, 16), "hidden": 32, "lr": 0.01}


def test_the_default_is_the_published_network():
    ours, stages = BaselineCNN().eval(), [(3, 32), (32, 64), (64, 128)]
    layers = [layer for pair in stages for layer in (nn.Conv2d(*pair, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2))]
    published = nn.Sequential(*layers, nn.Flatten(), nn.Linear(2048, 256), nn.ReLU(), nn.Linear(256, 10))
    for theirs, own in zip(published.parameters(), ours.parameters(), strict=True):
        theirs.data.copy_(own)
    mean, std = torch.tensor([[0.4914, 0.4822, 0.4465], [0.2023, 0.1994, 0.2010]])[..., None, None]
    torch.testing.assert_close(ours(x := torch.rand(3, 3, 32, 32)), published((x - mean) / std))
    assert sum(weight.numel() for weight in ours.parameters()) == 620_362


@pytest.mark.parametrize("backbone", ["plain", "residual"])
@pytest.mark.parametrize("kind", KINDS)
def test_other_shapes_and_a_reset_that_equals_a_new_instance(kind, backbone):
    def make(seed):
        torch.manual_seed(seed)
        return kind(num_classes=3, in_channels=2, image_size=[5, 13], backbone=backbone)

    module = make(1)
    assert module(torch.rand(2, 2, 5, 13)).shape == (2, 3)
    torch.manual_seed(2)
    module.reset_parameters()
    assert same_weights(module, make(2))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "score", "draws"),
    [
        (BaselineCNN, "entropy", 1),
        (VariationalCNN, "variance", 30),
        (MultiHeadCNN, "variance", 5),
        (EvidentialCNN, "vacuity", 1),
    ],
)
def test_each_learns_as_an_ensemble_and_reopens_without_its_code(kind, score, draws):
    watch = monitor(score=score, attacks=[AdaptivePGD(0.2, 2, rows=30)])
    _, logged = fit_and_test(DeepEnsemble(2), module=kind(**SMALL), data=Digits(), watch=watch, max_epochs=5)
    assert watch.predictor.draws.count == 2 * draws
    assert logged["test_clean/accuracy"] > 0.85
    assert logged["test_clean/risk"] < 1 - logged["test_clean/accuracy"]
    x = torch.rand(5, 1, 8, 8)
    assert torch.equal(load_predictor(watch.folder / "predictor.pt")(x).score, watch.predictor(x).score)


def test_wrong_shapes_and_labels_stop_before_the_first_step():
    for change, cause in [
        ({"num_classes": 5}, "outside the 5 classes"),
        ({"image_size": 9}, "image_size"),
        ({"in_channels": 3}, "in_channels"),
    ]:
        with pytest.raises(HumbleError, match=cause):
            (run := trainer()).fit(BaselineCNN(**SMALL | change), datamodule=Digits())
        assert run.global_step == 0


@pytest.mark.slow
def test_heads_with_their_own_hidden_layer_stay_apart_where_linear_ones_collapse():
    disagreement = {}
    for shared in (True, False):
        seed_everything(0)
        module = MultiHeadCNN(share_hidden=shared, **SMALL)
        watch, _ = fit_and_test(module=module, data=Digits(), max_epochs=10)
        disagreement[shared] = watch.results[0].rows["clean"]["epistemic"].mean()
    assert disagreement[False] > 3 * disagreement[True]
    x = torch.rand(4, 1, 8, 8)
    torch.testing.assert_close(watch.predictor(x).probs, module.eval()(x).exp())


def test_the_dirichlets_uncertainty_matches_sampling():
    module = EvidentialCNN(**SMALL)
    watch, _ = fit_and_test(module=module, data=Digits(), watch=monitor(score="vacuity"), max_epochs=1)
    images = torch.rand(2, 1, 8, 8)
    alpha = module.eval()(images).detach().exp()
    entropies = torch.special.entr(Dirichlet(alpha).sample((50_000,))).sum(2)
    answer = watch.predictor(images)
    torch.testing.assert_close(answer.aleatoric, entropies.mean(0), atol=0.004, rtol=0)
    torch.testing.assert_close(answer.score, 10 / alpha.sum(1))


def test_the_evidential_loss_matches_sampling_and_torch():
    alpha = torch.tensor([[5.0, 1.5, 2.0]])
    target = torch.tensor([0])
    samples = Dirichlet(alpha[0]).sample((100_000,))
    misleading = torch.tensor([[1.0, 1.5, 2.0]])
    kl = torch.distributions.kl_divergence(Dirichlet(misleading), Dirichlet(torch.ones(1, 3)))
    torch.testing.assert_close(kl_from_uniform(misleading), kl)
    module, expected = EvidentialCNN(kl_weight=1), F.nll_loss(samples.log(), target.expand(100_000))
    assert float(module.loss(alpha.log(), target)) == pytest.approx(float(expected), abs=0.005)  # epoch 0: no KL yet
    assert float(module.eval().loss(alpha.log(), target)) == pytest.approx(float(expected + kl), abs=0.005)


@pytest.mark.slow
@pytest.mark.parametrize(
    "methods", [list, lambda: [Laplace()], lambda: [MCDropout(), DeepEnsemble(2)], lambda: [SWAG(3)]]
)
def test_with_mirror_an_image_and_its_mirror_image_get_one_answer(methods):
    module = BaselineCNN(backbone="residual", mirror=True, optimizer="muon", **SMALL)
    watch, logged = fit_and_test(*methods(), module=module, data=Digits(flip=True), max_epochs=6)
    assert logged["test_clean/accuracy"] > 0.7  # mirrored digits are hard
    images = torch.rand(5, 1, 8, 8)
    opened = load_predictor(watch.folder / "predictor.pt")
    torch.testing.assert_close(opened(images.flip(3)).probs, watch.predictor(images).probs)
