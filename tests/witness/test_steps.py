"""Steps of many forms. Each gives its own figures, or stops at once with a line that then gives them."""

import copy
import logging
import re

import pytest
import torch
import torch.nn.functional as F
import torchmetrics
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from humble_lightning import PGD, Adapter, HumbleError, load_predictor
from tests.helpers import Data, Project, blobs, fit_and_test, loader, mlp, monitor, trained, trainer


class Scoring(Project):
    """Logs the accuracy and NLL of whatever ``logits`` gives."""

    def logits(self, x):
        return self(x)

    def loss(self, batch):
        return F.cross_entropy(self.logits(batch[0]), batch[1])

    def test_step(self, batch, batch_idx):
        logits = self.logits(batch[0])
        self.log("accuracy", (logits.argmax(1) == batch[1]).float().mean())
        self.log("nll", F.cross_entropy(logits, batch[1]))


class Averaged(Scoring):
    def __init__(self, norm=False):
        super().__init__(mlp(norm), lr=0.1)
        self.ema = copy.deepcopy(self.net).requires_grad_(False)

    def on_train_batch_end(self, *_):
        for average, weight in zip(self.ema.state_dict().values(), self.net.state_dict().values(), strict=True):
            average.copy_(0.8 * average + 0.2 * weight)

    def logits(self, x):
        return self.net(x) if self.training else self.ema(x)


class AveragedLater(Averaged):
    def logits(self, x):
        return super().logits(x) if self.global_step > 6 else self.net(x)


class Swapping(Averaged):
    def logits(self, x):
        return self(x)

    def swap(self, *_):
        for average, weight in zip(self.ema.parameters(), self.net.parameters(), strict=True):
            average.data, weight.data = weight.data, average.data

    on_validation_start = on_validation_end = on_test_start = on_test_end = swap


class SwappingEachBatch(Averaged):
    logits = Swapping.logits
    on_validation_batch_start = on_validation_batch_end = on_test_batch_start = on_test_batch_end = Swapping.swap


class Auxiliary(Scoring):
    def __init__(self):
        super().__init__()
        self.aux = nn.Linear(8, 3)

    def forward(self, x):
        return self.aux(x), self.net(x)

    def logits(self, x):
        return self(x)[1]


class Named(Auxiliary):
    def forward(self, x):
        return {"logits": self.aux(x), "refined": {"scores": self.net(x)}}

    def logits(self, x):
        return self(x)["refined"]["scores"]


class Optioned(Scoring):
    def forward(self, x, features=True):
        return self.net[:2](x) if features else self.net(x)

    def logits(self, x):
        return self.forward(x, features=False)


class Normalised(Scoring):
    def logits(self, x):
        return self(x).log_softmax(1)


def assert_own_figures(logged):
    assert logged["test_clean/accuracy"] == pytest.approx(logged["accuracy"])
    assert logged["test_clean/nll"] == pytest.approx(logged["nll"], rel=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(
    "kind", [Averaged, AveragedLater, Swapping, SwappingEachBatch, Auxiliary, Named, Optioned, Normalised]
)
def test_the_figures_are_the_steps_own_and_so_is_the_saved_predictor(kind):
    watch, logged = fit_and_test(module=kind())
    assert_own_figures(logged)
    assert watch.results[0].summary["adapter"]["checked"]
    x, y = blobs(101, 3)
    for predictor in (watch.predictor, load_predictor(watch.folder / "predictor.pt", kind())):
        assert F.nll_loss(predictor(x).log_probs, y).item() == pytest.approx(logged["nll"], rel=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("kind", [Averaged, AveragedLater, Swapping, Auxiliary])
def test_validation_in_a_fit_measures_the_same_network(kind):
    module = kind()
    run = trainer(monitor())
    run.fit(module, loader(128, 1), loader(100, 2, batch_size=25))
    assert run.callback_metrics["val_clean/nll"] == pytest.approx(run.callback_metrics["val_loss"].item(), rel=1e-4)


class Scaled(Scoring):
    def logits(self, x):
        return 3 * self(x)


class Tempered(Scoring):
    """At first it divides by 1, and its values equal the network's."""

    def __init__(self):
        super().__init__()
        self.temperature = nn.Parameter(torch.ones(()))

    def logits(self, x):
        return self(x) / self.temperature


class Encoder(Scoring):
    def forward(self, x):
        return self.net[:3](x)

    def logits(self, x):
        return self.net[3](self(x))


class Flattening(Scoring):
    def logits(self, x):
        return self((x - 0.5).view(x.size(0), -1))


class Mirrored(Scoring):
    def logits(self, x):
        return torch.stack([self(x), self(x.flip(1))]).mean(0)


class Sliced(Scoring):
    def __init__(self):
        super().__init__(mlp(outputs=5))

    def logits(self, x):
        return F.softplus(self(x)[:, 1:4])


def line_in(error):
    return eval(re.search(r"adapter=(Adapter\(.*\))\n", str(error.value))[1], {"Adapter": Adapter, "torch": torch})


@pytest.mark.slow
@pytest.mark.parametrize("kind", [Scaled, Tempered, Encoder, Flattening, Mirrored, Sliced])
@pytest.mark.parametrize("sanity_steps", [0, 2])
def test_a_step_that_no_call_explains_stops_before_training_with_the_line_that_mends_it(kind, sanity_steps):
    run = trainer(monitor(), num_sanity_val_steps=sanity_steps)
    with pytest.raises(HumbleError, match="this line") as error:
        run.fit(kind(), datamodule=Data())
    assert run.global_step == 0
    assert_own_figures(fit_and_test(module=kind(), watch=monitor(adapter=line_in(error)))[1])


def amounts(rows, seed):
    x = torch.randn(rows, 8, generator=torch.Generator().manual_seed(seed))
    return DataLoader(TensorDataset(x, 35 + 15 * x[:, :1] + 2 * x[:, 1:2].sign()), 50)


class Standardising(Project):
    def __init__(self):
        super().__init__(nn.Linear(8, 1), lr=0.1)

    def loss(self, batch):
        return F.mse_loss(self(batch[0]), (batch[1] - 35) / 15)

    def test_step(self, batch, batch_idx):
        self.log("mse", F.mse_loss(self(batch[0]) * 15 + 35, batch[1]))


def test_a_scaled_target_stops_and_either_steps_line_gives_that_steps_units():
    run = trainer(monitor())
    with pytest.raises(HumbleError, match=r"target=lambda batch: \(batch\[1\] - 35\) / 15"):
        run.fit(Standardising(), amounts(200, 1), amounts(100, 2))
    assert run.global_step == 0
    run = trainer(monitor(calibration=amounts(100, 2)))
    with pytest.raises(HumbleError, match="this line") as error:
        run.fit(Standardising(), amounts(200, 1))
    assert run.global_step == 0
    module = Standardising()
    run = trainer(monitor(adapter=line_in(error)), max_epochs=10)
    run.fit(module, amounts(200, 1), amounts(100, 2))
    assert run.callback_metrics["val_clean/rmse"] == pytest.approx(
        15 * run.callback_metrics["val_loss"].item() ** 0.5, rel=1e-3
    )
    logged = run.test(module, amounts(100, 3), verbose=False)[0]
    assert logged["test_clean/rmse"] == pytest.approx(logged["mse"] ** 0.5, rel=1e-4)


class Focal(nn.Module):
    def forward(self, logits, target):
        return -(logits.softmax(1).gather(1, target[:, None]).log() * 0.5).mean()


def top_two(logits, target):
    return logits.topk(2, 1).indices.t().eq(target.reshape(1, -1).expand(2, -1)).sum()


@pytest.mark.slow
@pytest.mark.parametrize(
    "score",
    [
        lambda module, logits, y: module.focal(logits, y),
        lambda module, logits, y: module.accuracy(logits.softmax(1), y),
        lambda module, logits, y: module.accuracy.update(preds=logits.argmax(1), target=y),
        lambda module, logits, y: (
            torchmetrics.functional.accuracy(logits, y, "multiclass", num_classes=3, top_k=2) + top_two(logits, y)
        ),
        lambda module, logits, y: F.cross_entropy(logits, F.one_hot(y, 3).type_as(logits)),
        lambda module, logits, y: F.nll_loss(logits.softmax(1).log(), y.view(-1)),
        lambda module, logits, y: F.mse_loss(logits.softmax(1), F.one_hot(y, 3).float()),
        lambda module, logits, y: (y == logits.max(1)[1]).sum(),
    ],
)
def test_each_way_of_scoring_shows_the_part_and_the_target(score):
    class Shuffled(Auxiliary):
        def test_step(self, batch, batch_idx):
            score(self, self(batch[2])[1], batch[0])

    def shuffled(seed):
        x, y = blobs(64, seed)
        return DataLoader(TensorDataset(y, y.roll(1), x), 32)

    module = Shuffled()
    module.net = trained()
    module.focal = Focal()
    module.accuracy = torchmetrics.Accuracy("multiclass", num_classes=3)
    watch = monitor(calibration=shuffled(2))
    logged = trainer(watch).test(module, shuffled(3), verbose=False)[0]
    x, y = blobs(64, 3)
    assert logged["test_clean/nll"] == pytest.approx(F.cross_entropy(module.net.eval()(x), y).item(), rel=1e-5)
    assert watch.results[0].summary["adapter"] == {
        "description": "Shuffled gives logits for classification, with inputs=2, target=0, output=1.",
        "checked": True,
    }


def test_probabilities_and_a_pair_are_recognised():
    class Squashed(Project):
        def loss(self, batch):
            return F.binary_cross_entropy(self(batch[0]).squeeze(1), batch[1].float())

    module = Squashed(nn.Sequential(nn.Linear(8, 1), nn.Sigmoid()))
    watch, logged = fit_and_test(module=module, data=Data(classes=2, test_rows=96))
    assert watch.predictor.task.output == "probs"
    assert logged["test_clean/nll"] == pytest.approx(logged["test_loss"], rel=1e-4)

    class Gaussian(Project):
        def forward(self, x):
            mean, spread = self.net(x).chunk(2, 1)
            return {"features": x * 1, "var": spread.exp(), "mu": mean}

        def loss(self, batch):
            result = self(batch[0])
            return F.gaussian_nll_loss(result["mu"], batch[1], result["var"], full=True)

    logged = trainer(monitor(calibration=amounts(50, 2))).test(Gaussian(mlp(outputs=2)), amounts(50, 3), verbose=False)
    assert logged[0]["test_clean/nll"] == pytest.approx(logged[0]["test_loss"], rel=1e-4)


def test_two_predictions_that_are_scored_alike_need_a_choice():
    class Both(Auxiliary):
        def loss(self, batch):
            return sum(F.cross_entropy(logits, batch[1]) for logits in self(batch[0]))

    with pytest.raises(HumbleError, match=r"Adapter\(output=0\) or adapter=Adapter\(output=1\)"):
        fit_and_test(module=Both())
    assert_own_figures(fit_and_test(module=Both(), watch=monitor(adapter=Adapter(output=1)))[1])


def test_a_declaration_wins_and_is_checked():
    with pytest.raises(HumbleError, match="check=False"):
        fit_and_test(module=Averaged(), watch=monitor(adapter=Adapter(forward="net")))
    module = Averaged()
    watch, logged = fit_and_test(module=module, watch=monitor(adapter=Adapter(forward="net", check=False)))
    x, y = blobs(101, 3)
    assert logged["test_clean/nll"] == pytest.approx(F.cross_entropy(module.net.eval()(x), y).item(), rel=1e-4)
    assert not watch.results[0].summary["adapter"]["checked"]


def test_an_empty_test_step_follows_the_validation_step_in_a_new_trainer_too():
    class Quiet(Averaged):
        def test_step(self, batch, batch_idx):
            pass

    module = Quiet()
    _, after_fit = fit_and_test(module=module)
    watch = monitor()
    alone = trainer(watch).test(module, datamodule=Data(), verbose=False)[0]
    rows = trainer(monitor()).predict(module, datamodule=Data())
    x, y = blobs(101, 3)
    logits = module.ema.eval()(x)
    assert after_fit["test_clean/nll"] == alone["test_clean/nll"] == pytest.approx(F.cross_entropy(logits, y).item())
    assert [row["confidence"] for row in rows] == pytest.approx(logits.softmax(1).amax(1).tolist(), rel=1e-5)


def test_a_step_that_scores_nothing_is_reported_as_not_checked_and_still_shows_its_network():
    class ByHand(Averaged):
        def loss(self, batch):
            return -self.logits(batch[0]).log_softmax(1).gather(1, batch[1][:, None]).mean()

        test_step = Project.test_step

    watch, logged = fit_and_test(module=ByHand(), data=Data(test_rows=96))
    assert logged["test_clean/nll"] == pytest.approx(logged["test_loss"], rel=1e-4)
    assert not watch.results[0].summary["adapter"]["checked"]


def test_the_finding_is_printed_once(caplog):
    with caplog.at_level(logging.INFO):
        fit_and_test(module=Averaged())
    (message,) = [message for message in caplog.messages if "gives logits" in message]
    assert message.endswith("with inputs=0, target=1, forward='ema'. This is what its step scores.")


def test_a_rehearsal_leaves_the_projects_metrics_and_lists_alone():
    class Counting(Project):
        def __init__(self):
            super().__init__()
            self.accuracy = torchmetrics.Accuracy("multiclass", num_classes=3)
            self.outputs = []

        def validation_step(self, batch, batch_idx):
            self.outputs.append(batch_idx)
            self.accuracy(self(batch[0]), batch[1])

    module = Counting()
    trainer(monitor(), max_epochs=1, num_sanity_val_steps=0).fit(module, loader(32, 1), loader(64, 2))
    assert module.outputs == [0, 1]
    assert module.accuracy.tp + module.accuracy.fn == 64


def test_rows_that_the_loss_ignores_are_left_out():
    def partly_labelled(seed):
        x, y = blobs(90, seed)
        return DataLoader(TensorDataset(x, y.masked_fill(torch.arange(90) % 3 == 0, 255)), 30)

    class Ignoring(Project):
        def loss(self, batch):
            return F.cross_entropy(self(batch[0]), batch[1], ignore_index=255)

    module = Ignoring()
    watch = monitor(attacks=[PGD(0.05, 2)], conformal=0.8)
    run = trainer(watch)
    run.fit(module, partly_labelled(1), partly_labelled(2))
    assert run.callback_metrics["val_clean/nll"] == pytest.approx(run.callback_metrics["val_loss"].item(), rel=1e-4)
    logged = run.test(module, partly_labelled(3), verbose=False)[0]
    assert logged["test_clean/nll"] == pytest.approx(logged["test_loss"], rel=1e-4)
    assert watch.results[0].conditions["pgd"]["rows"] == watch.predictor.info["calibration"]["rows"] == 60
