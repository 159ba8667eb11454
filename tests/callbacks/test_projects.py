"""Projects of many shapes, each of which must give the plain project's numbers."""

import threading
import types

import lightning.pytorch as L
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

from humble_lightning import PGD, SWAG, Adapter, HumbleError, Laplace, MCDropout
from tests.helpers import Data, Manual, Project, blobs, fit_and_test, loader, mlp, monitor, trained, trainer


def evaluate(module, shape=lambda x, y: (x, y), **options):
    calibration, test = (DataLoader([shape(*row) for row in zip(*blobs(64, seed), strict=True)], 16) for seed in (2, 3))
    watch = monitor(calibration=calibration, attacks=[PGD(0.05, 2)], **options)
    logged = trainer(MCDropout(5), watch).test(module, test, verbose=False)[0]
    return [logged[key] for key in ("test_clean/nll", "test_clean/deferral", "test_pgd/nll")]


@pytest.fixture(scope="module")
def net():
    return trained()


@pytest.fixture
def expected(net):
    return pytest.approx(evaluate(Project(net)), rel=1e-4)


class Dicts(Project):
    def loss(self, batch):
        return F.cross_entropy(self(batch["image"]), batch["label"])


class TwoInputs(Project):
    def forward(self, x, mask):
        return self.net(x * mask)

    def loss(self, batch):
        return F.cross_entropy(self(*batch[:2]), batch[2])


class Wrapped(Project):
    def forward(self, x):
        return types.SimpleNamespace(logits=self.net(x))

    def loss(self, batch):
        return F.cross_entropy(self(batch[0]).logits, batch[1])


class NoForward(L.LightningModule):
    def __init__(self, net):
        super().__init__()
        self.model, self.criterion = net, nn.CrossEntropyLoss()

    def test_step(self, batch, batch_idx):
        self.criterion(self.model(batch[0]), batch[1])


class TransferHook(Project):
    def on_after_batch_transfer(self, batch, dataloader_idx):
        return batch[0] / 255, batch[1]


class Caching(Project):
    def forward(self, x):
        if not hasattr(self, "ones"):
            self.ones, self.lock = torch.ones(8), threading.Lock()
        return self.net(x * self.ones)


class Normalising(Project):
    def loss(self, batch):
        return F.cross_entropy(self(1 - batch[0]), batch[1])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "shape"),
    [
        (Project, lambda x, y: (x, y, "name")),
        (Dicts, lambda x, y: {"image": x, "label": y, "id": 3}),
        (TwoInputs, lambda x, y: (x, torch.ones(8, dtype=torch.long), y)),
        (Wrapped, lambda x, y: (x, y)),
        (NoForward, lambda x, y: (x, y)),
        (TransferHook, lambda x, y: (255 * x, y)),
        (Caching, lambda x, y: (x, y)),
    ],
)
def test_usual_shapes_work_unasked(net, expected, kind, shape):
    assert evaluate(kind(net), shape) == expected


@pytest.mark.parametrize("adapter", [Adapter(inputs=1, target=0), lambda batch: (batch[1], batch[0])])
def test_one_argument_describes_any_other(net, expected, adapter):
    class Reversed(Project):
        def loss(self, batch):
            return super().loss(batch[::-1])

    assert evaluate(Reversed(net), lambda x, y: (y, x), adapter=adapter) == expected


def test_a_step_that_preprocesses_is_noticed_and_an_adapter_mends_it(net, expected):
    with pytest.raises(HumbleError, match="adapter=Adapter"):
        evaluate(Normalising(net), lambda x, y: (1 - x, y))
    run = trainer(monitor())
    with pytest.raises(HumbleError, match="adapter=Adapter"):
        run.fit(Normalising(), datamodule=Data())
    assert run.global_step == 0
    adapter = Adapter(forward=lambda module, x: module(1 - x))
    assert evaluate(Normalising(net), lambda x, y: (1 - x, y), adapter=adapter) == expected


def test_a_step_that_changes_its_batch_in_place_is_noticed(net):
    class InPlace(Project):
        def loss(self, batch):
            return F.cross_entropy(self(batch[0].mul_(2)), batch[1])

    with pytest.raises(HumbleError, match=r"module\(x \* 2\)"):
        evaluate(InPlace(net))


def test_one_logit_for_two_classes():
    class Binary(Project):
        def loss(self, batch):
            return F.binary_cross_entropy_with_logits(self(batch[0])[:, 0], batch[1].float())

    _, logged = fit_and_test(Laplace(), module=Binary(mlp(outputs=1)), data=Data(classes=2), max_epochs=8)
    assert logged["test_clean/accuracy"] > 0.85


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["bf16-mixed", "bf16-true", "64-true"])
def test_precisions(precision):
    watch = monitor(attacks=[PGD(0.1, 3)])
    _, logged = fit_and_test(SWAG(5), module=Project(mlp(norm=True)), watch=watch, precision=precision, max_epochs=6)
    assert logged["test_clean/accuracy"] > max(0.8, logged["test_pgd/accuracy"])


@pytest.mark.slow
@pytest.mark.parametrize("whole", [True, False])
@pytest.mark.parametrize("method", [MCDropout, SWAG])
def test_compiled_modules(whole, method):
    module = torch.compile(Project(), backend="eager") if whole else Project(torch.compile(mlp(), backend="eager"))
    watch, logged = fit_and_test(method(5), module=module, max_epochs=8)
    assert logged["test_clean/accuracy"] > 0.8
    assert watch.results[0].rows["clean"]["epistemic"].min() > 0


@pytest.mark.slow
def test_manual_optimisation():
    assert fit_and_test(SWAG(5), module=Manual(), max_epochs=8)[1]["test_clean/accuracy"] > 0.8


def test_a_default_trainer_and_a_bare_test():
    watch, module = monitor(), Project()
    run = L.Trainer(max_epochs=4, accelerator="cpu", callbacks=[SWAG(), watch])
    run.fit(module, loader(128, 1), loader(64, 2))
    run.test(dataloaders=loader(64, 3), ckpt_path="best")
    assert watch.predictor.draws.count == 30
    assert watch.results[0].summary["step"] == 16


def test_lightnings_own_demo_module():
    from lightning.pytorch.demos.boring_classes import BoringModel

    def rows(seed):
        return DataLoader(torch.randn(64, 32, generator=torch.Generator().manual_seed(seed)), 16)

    watch = monitor(output="mean", adapter=lambda x: (x, torch.ones(len(x), 2)), calibration=rows(1))
    run, module = trainer(SWAG(5, start=1), watch), BoringModel()
    run.fit(module, rows(0), rows(3))
    assert run.test(module, rows(2), verbose=False)[0]["test_clean/interval_coverage"] > 0.75


@pytest.mark.slow
def test_a_torchvision_resnet():
    from torchvision.models import resnet18

    options = {"shape": (3, 16, 16), "batch_size": 16}
    watch = monitor(calibration=loader(16, 2, **options), training=loader(16, 1, **options), attacks=[PGD(0.03, 1)])
    logged = trainer(Laplace(4), watch).test(Project(resnet18(num_classes=3)), loader(8, 3, **options), verbose=False)[
        0
    ]
    assert watch.predictor.draws.noise.layer == "net.fc"
    assert logged["test_pgd/nll"] > logged["test_clean/nll"]


def test_a_module_that_owns_its_data_and_sets_it_up_by_stage():
    class Owning(Project):
        def setup(self, stage):
            if stage == "fit":
                self.validation, self.net = loader(40, 2), mlp()

        def val_dataloader(self):
            return self.validation

        def test_dataloader(self):
            return loader(40, 3)

    module, watch = Owning(net := trained()), monitor()
    assert trainer(watch).test(module, verbose=False)[0]["test_clean/accuracy"] > 0.8
    assert module.net is net
    assert watch.predictor.info["calibration"]["rows"] == 40
