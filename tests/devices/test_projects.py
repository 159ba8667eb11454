"""What projects do on a device that never shows on a CPU."""

from pathlib import Path

import lightning.pytorch as L
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import humble_lightning as H
from humble_lightning import PGD, SWAG, AdaptivePGD, DeepEnsemble, Laplace, MCDropout, Variational, load_predictor
from humble_lightning.cli import main
from humble_lightning.core.randomness import own_randomness
from tests.helpers import (
    Data,
    Interrupt,
    Project,
    Resettable,
    blobs,
    fit_and_test,
    loader,
    mlp,
    monitor,
    photo_folders,
    read_csv,
    trainer,
)

METHODS = [SWAG, MCDropout, Laplace, Variational]
CNNS = [H.BaselineCNN, H.EvidentialCNN, H.MultiHeadCNN, H.VariationalCNN]


@pytest.mark.parametrize("method", METHODS)
def test_an_ensemble_with_every_aim_answers_alike_on_the_cpu(method, accelerator):
    attacks = [PGD(0.1, 2, restarts=2), AdaptivePGD(0.1, 2, norm="l2"), H.TransferPGD(Project(), 0.1, 2, cache="c")]
    watch = monitor(attacks=attacks, temperature=True, conformal=H.Conformal(0.9, "aps", True), ood=loader(20, 7))
    run = trainer(DeepEnsemble(2), method(samples=4), watch, H.PredictionWriter(), accelerator=accelerator)
    run.fit(module := Resettable(mlp(norm=True)), datamodule=Data())
    run.test(module, datamodule=Data(), verbose=False)
    assert len(run.predict(module, datamodule=Data())) == 101
    assert (watch.predictor.device.type, module.device.type) == (accelerator, "cpu")
    x = blobs(50, 9)[0]
    on_cpu = load_predictor(watch.folder / "predictor.pt", Project(mlp(norm=True)))
    torch.testing.assert_close(on_cpu(x).probs, watch.predictor(x).probs.cpu(), atol=1e-5, rtol=0)


def shipped_cnn_agrees_with_the_cpu(kind, accelerator):
    shifts = [H.Shift(name, [3]) for name in ("noise", "blur", "contrast", "rotation", "jpeg")]
    baseline = {"report": True, "score": "boundary_distance"} if kind is H.BaselineCNN else {}
    watch = monitor(attacks=[PGD(0.1, 2, rows=8)], shifts=shifts, ood=H.Scraps(), max_risk=0.5, **baseline)
    module = kind(in_channels=1, image_size=8, widths=(32,), hidden=8, backbone="residual", optimizer="sgd")
    data = H.Digits(flip=True, shift=1, test=60)
    fit_and_test(module=module, data=data, watch=watch, max_epochs=1, accelerator=accelerator)
    x = torch.rand(40, 1, 8, 8)
    on_cpu = load_predictor(watch.folder / "predictor.pt")
    torch.testing.assert_close(on_cpu(x).probs, watch.predictor(x).probs.cpu(), atol=2e-6, rtol=0)


@pytest.mark.parametrize("kind", CNNS)
def test_a_shipped_cnn_answers_alike_on_the_cpu(kind, accelerator):
    shipped_cnn_agrees_with_the_cpu(kind, accelerator)


class Table(Data):
    def rows(self, seed):
        x = torch.rand(96, 4, generator=torch.Generator().manual_seed(seed))
        return DataLoader(TensorDataset(x, x[:, :2] * 2), 32)

    def train_dataloader(self):
        return self.rows(1)

    def val_dataloader(self):
        return self.rows(2)

    def test_dataloader(self):
        return self.rows(3)


def regression_agrees_with_the_cpu(method, variance, accelerator):
    watch = monitor(attacks=[AdaptivePGD(0.1, 2)])
    module = H.TabularMLP(4, 2, hidden=(8,), variance=variance)
    fit_and_test(method(samples=4), module=module, data=Table(), watch=watch, accelerator=accelerator)
    x = torch.rand(40, 4)
    on_cpu = load_predictor(watch.folder / "predictor.pt")
    torch.testing.assert_close(on_cpu(x).score, watch.predictor(x).score.cpu())


@pytest.mark.parametrize("variance", [True, False])
@pytest.mark.parametrize("method", METHODS)
def test_regression_answers_alike_on_the_cpu(method, variance, accelerator):
    regression_agrees_with_the_cpu(method, variance, accelerator)


def test_an_ensemble_resumes_exactly(accelerator):
    def fit(*extra, **options):
        L.seed_everything(0)
        keeper = L.callbacks.ModelCheckpoint("kept", save_last=True, enable_version_counter=False)
        run = trainer(ensemble := DeepEnsemble(2), SWAG(3), keeper, *extra, accelerator=accelerator)
        run.fit(module := Resettable(), datamodule=Data(), **options)
        return dict(module.state_dict()), ensemble.states[1]["state_dict"]

    unbroken = fit()
    with pytest.raises(InterruptedError):
        fit(Interrupt(2))
    torch.testing.assert_close(fit(ckpt_path="kept/last.ckpt"), unbroken, atol=0, rtol=0)


def test_a_member_equals_a_fit_of_its_own(accelerator):
    trainer(ensemble := DeepEnsemble(2), accelerator=accelerator).fit(Resettable(), datamodule=Data())
    L.seed_everything(ensemble.seeds[1])
    trainer(accelerator=accelerator).fit(alone := Resettable(), datamodule=Data())
    torch.testing.assert_close(ensemble.states[1]["state_dict"], dict(alone.state_dict()))


class UsesOwnDevice(Resettable):
    def forward(self, x):
        return self.net(x * torch.linspace(0.9, 1, 8, device=self.device))


def test_a_forward_may_read_its_own_device(accelerator):
    watch, _ = fit_and_test(MCDropout(3), module=UsesOwnDevice(), accelerator=accelerator)
    path = watch.folder / "predictor.pt"
    x = blobs(5)[0]
    expected = load_predictor(path, module := UsesOwnDevice())(x).probs
    torch.testing.assert_close(watch.predictor(x).probs.cpu(), expected)
    torch.testing.assert_close(load_predictor(path, module).to(accelerator)(x).probs.cpu(), expected)
    assert module.device.type == "cpu"
    assert len(trainer(H.SavedPredictor(path), accelerator=accelerator).predict(module, loader(5))) == 5


class Weighted(Resettable):
    def setup(self, stage):
        self.class_weights = torch.ones(3, device=self.trainer.strategy.root_device)
        self.on_host = torch.ones(3)

    def loss(self, batch):
        assert self.on_host.is_cpu
        return nn.functional.cross_entropy(self(batch[0]), batch[1], weight=self.class_weights)


def test_plain_tensors_follow_each_member_to_its_device(accelerator):
    devices = ["sim:0", "sim:1"] if accelerator == "sim" else None
    trainer(ensemble := DeepEnsemble(2, devices=devices), accelerator=accelerator).fit(Weighted(), datamodule=Data())
    assert ensemble.states[1]["global_step"] == 16


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(2, 8, 2, batch_first=True, dropout=0.2)
        self.head = nn.Linear(8, 3)

    def forward(self, x):
        return self.head(self.lstm(x.reshape(len(x), 4, 2))[0][:, -1])


@pytest.mark.parametrize("method", [MCDropout, Laplace, SWAG, lambda _: H.AdversarialTraining(0.02)])
def test_a_recurrent_network_is_attacked_as_on_the_cpu(method, accelerator):
    watch = monitor(attacks=[attack := PGD(0.1, 2)], score="boundary_distance")
    fit_and_test(method(4), module=Project(Recurrent()), watch=watch, accelerator=accelerator)
    x, y = blobs(20, 5)
    on_cpu = attack(load_predictor(watch.folder / "predictor.pt", Project(Recurrent())), x, y)
    assert (on_cpu != x).any(1).all()
    torch.testing.assert_close(attack(watch.predictor, x, y).cpu(), on_cpu)
    assert torch.backends.cudnn.enabled


def test_the_tested_predictor_is_exported_and_calibrated_again(accelerator):
    watch, _ = fit_and_test(MCDropout(3), accelerator=accelerator)
    assert "deferred" in H.export_onnx(watch.predictor, "model.onnx")
    again = H.calibrate(watch.predictor, loader(50, 5), deferral=0.1)
    assert again.info["calibration"]["deferral_achieved"] == 0.1
    assert watch.predictor.device.type == again.device.type == accelerator


def test_the_devices_random_numbers_are_seeded_and_given_back(accelerator):
    device = torch.device(accelerator, 0)

    def draw(seed):
        torch.manual_seed(seed)
        with own_randomness(device):
            inside = torch.rand(3, device=device).tolist()
        return inside, torch.rand(3, device=device).tolist()

    inside, after = draw(1)
    assert inside == draw(2)[0]
    torch.manual_seed(1)
    assert after == torch.rand(3, device=device).tolist()


def test_the_commands_run(accelerator):
    placed = f"--trainer.accelerator {accelerator} --trainer.devices 1 --trainer.enable_progress_bar false".split()
    fit = "fit --config digits --config mc_dropout --model.widths [4] --trainer.max_epochs 1"
    main([*fit.split(), *placed])
    main(["test", "--ckpt_path", str(next(Path().rglob("*.ckpt"))), "--monitor.report", "false", *placed])
    photo_folders("new", ["a"], 3)
    Path("new/broken.png").write_bytes(b"no")
    main(["predict", "--predictor", str(next(Path().rglob("predictor.pt"))), "--inputs", "new", *placed])
    assert len(read_csv("predictions.csv")) == 4
