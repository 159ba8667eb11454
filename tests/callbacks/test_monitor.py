import math
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from lightning.pytorch import seed_everything
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from torch.utils.data import DataLoader, TensorDataset, random_split

from humble_lightning import PGD, SWAG, AdaptivePGD, HumbleError, Laplace, MCDropout, TransferPGD, load_predictor
from humble_lightning.callbacks import Method
from humble_lightning.core.draws import NetworkDraws
from humble_lightning.evaluation.leaks import shared_rows
from humble_lightning.metrics import ExpectedCalibrationError
from tests.helpers import Data, Project, blobs, fit_and_test, loader, mlp, monitor, same_weights, trained, trainer


def test_logged_figures_equal_a_direct_calculation():
    module = Project()
    watch, logged = fit_and_test(module=module)
    (x, y), (x_val, _) = blobs(101, 3), blobs(100, 2)
    probs = module.eval()(x).softmax(1).detach()
    doubts = (1 - module(x_val).softmax(1).amax(1)).sort().values
    deferred, wrong = 1 - probs.amax(1) > doubts[74:76].mean(), probs.argmax(1) != y
    expected = {
        "accuracy": 1 - wrong.double().mean(),
        "nll": F.nll_loss(probs.log(), y),
        "ece": ExpectedCalibrationError()(probs, y),
        "deferral": deferred.double().mean(),
        "risk": wrong[~deferred].double().mean(),
        "wrong_answered": (wrong & ~deferred).double().mean(),
    }
    for name, value in expected.items():
        assert logged[f"test_clean/{name}"] == pytest.approx(float(value), abs=1e-6)
    assert torch.equal(load_predictor(watch.folder / "predictor.pt", Project())(x).deferred, deferred)


def test_validation_during_fit_reuses_the_steps_own_pass():
    passes = {}
    for batch_size in (10, 5):
        module, calls = Project(), []
        module.net[0].register_forward_hook(lambda *_, calls=calls: calls.append(1))
        run = trainer(monitor(), max_epochs=1, num_sanity_val_steps=0)
        run.fit(module, loader(32, 1), loader(100, 2, batch_size=batch_size))
        passes[100 // batch_size] = len(calls)
    assert passes[20] - passes[10] == 10
    x, y = blobs(100, 2)
    assert run.callback_metrics["val_clean/nll"] == pytest.approx(F.cross_entropy(module.eval()(x), y).item())


@pytest.mark.slow
def test_observers_change_neither_weights_nor_the_users_metrics():
    outcomes = []
    for callbacks in (
        [],
        [monitor(attacks=[PGD(0.1, 2)]), MCDropout()],
        [monitor(), Laplace()],
        [monitor(), SWAG(lr="keep")],
    ):
        seed_everything(1)
        module, run = Project(mlp(norm=True)), trainer(*callbacks)
        run.fit(module, datamodule=Data())
        loss = run.test(module, datamodule=Data(), verbose=False)[0]["test_loss"]
        outcomes.append((module, loss, float(torch.rand(()))))
    for module, *rest in outcomes[1:]:
        assert same_weights(module, outcomes[0][0])
        assert rest == list(outcomes[0][1:])


def test_a_trained_module_needs_only_a_test():
    watch = monitor(temperature=True, conformal=0.9, calibration=loader(400, 8))
    logged = trainer(MCDropout(), watch).test(Project(trained()), loader(600, 3), verbose=False)[0]
    assert logged["test_clean/deferral"] == pytest.approx(0.25, abs=0.07)
    assert logged["test_clean/set_coverage"] == pytest.approx(0.9, abs=0.06)
    assert logged["test_clean/ece"] != logged["test_clean/ece_unscaled"]
    assert watch.predictor.info["calibration"]["guaranteed"]


def test_no_guarantee_on_validation_rows():
    watch, _ = fit_and_test(watch=monitor(max_risk=0.3))
    assert watch.predictor.threshold > -math.inf
    assert not watch.predictor.info["calibration"]["guaranteed"]
    assert "No guarantee" in watch.results[0].warnings[0]


def test_all_deferred_has_an_undefined_risk():
    watch, logged = fit_and_test(watch=monitor(deferral=1))
    assert math.isnan(logged["test_clean/risk"])
    assert '"risk": {\n     "value": null' in (watch.folder / "results.json").read_text()


@pytest.mark.slow
def test_conditions_and_the_worst_case():
    attacks = [PGD(0.1, 5, sweep=[0, 0.2]), AdaptivePGD(0.1, 5), TransferPGD(Project(trained(seed=3)), 0.1, 5)]
    unfamiliar = DataLoader(TensorDataset(torch.full((20, 8), 0.5) + 0.01 * torch.rand(20, 8)), 8)
    watch, logged = fit_and_test(watch=monitor(attacks=attacks, ood=unfamiliar), max_epochs=10)
    assert logged["test_pgd_eps0/risk"] == logged["test_clean/risk"]
    assert logged["test_clean/accuracy"] > logged["test_pgd/accuracy"] > logged["test_pgd_eps0.2/accuracy"]
    rows = watch.results[0].rows
    harmed = torch.stack([rows[name]["wrong"] & ~rows[name]["deferred"] for name in ("pgd", "adaptive", "transfer")])
    assert logged["test_worst/wrong_answered"] == pytest.approx(float(harmed.any(0).double().mean()))
    assert logged["test_ood/auroc"] > 0.7


def test_several_loaders_another_logger_and_no_overwriting():
    module, watch = Project(trained()), monitor(calibration=loader(50, 2))
    run = trainer(watch, logger=CSVLogger("logs"))
    logged = run.test(module, [loader(40, 3), loader(30, 4, noise=0.9)], verbose=False)[0]
    assert [results.conditions["clean"]["rows"] for results in watch.results] == [40, 30]
    assert logged["test_clean/accuracy/dataloader_idx_0"] > logged["test_clean/accuracy/dataloader_idx_1"]
    assert "test_clean/ece/dataloader_idx_1" in Path(run.log_dir, "metrics.csv").read_text()
    first = watch.folder
    run.test(module, loader(40, 3), verbose=False)
    assert watch.folder != first
    assert (first / "loader_1" / "results.json").exists()


def test_validate_says_that_its_gate_saw_the_rows():
    watch = monitor()
    logged = trainer(watch).validate(Project(trained()), datamodule=Data(), verbose=False)[0]
    assert logged["val_clean/deferral"] == 0.25
    assert "no test" in watch.results[0].warnings[-1]


def test_calibration_never_falls_back_on_test_rows():
    with pytest.raises(HumbleError, match="needs calibration data"):
        trainer(monitor()).test(Project(), loader(40))
    with pytest.raises(HumbleError, match="test rows are also calibration rows"):
        trainer(monitor(calibration=loader(40))).test(Project(), loader(40))


class Unseeded(Data):
    def setup(self, stage):
        if stage == "fit":
            self.train, self.val = random_split(TensorDataset(*blobs(200, 1)), [150, 50])

    def train_dataloader(self):
        return DataLoader(self.train, 32)

    def val_dataloader(self):
        return DataLoader(self.val, 32)


def test_a_redrawn_split_is_noticed():
    saver = ModelCheckpoint()
    watch, _ = fit_and_test(saver, data=Unseeded())
    assert not watch.results[0].summary["calibration"]["notes"][1:]
    with pytest.raises(HumbleError, match="not those of the fit"):
        trainer(monitor()).test(Project(), datamodule=Unseeded(), ckpt_path=saver.best_model_path)


@pytest.mark.slow
def test_calibrating_on_training_rows_is_refused_but_natural_repeats_are_not():
    with pytest.raises(HumbleError, match="calibration rows are also training rows"):
        fit_and_test(watch=monitor(calibration=loader(128, 1)))

    def coarse(rows, seed):
        x, y = blobs(rows, seed)
        return DataLoader(TensorDataset(x.round() * (torch.arange(8) < 4), y), 32)

    module, watch = Project(), monitor()
    run = trainer(watch)
    run.fit(module, coarse(300, 1), coarse(100, 2))
    run.test(module, coarse(100, 3), verbose=False)
    assert not any("also" in warning for warning in watch.results[0].warnings)


def test_the_module_is_left_as_it_was_even_after_an_exception():
    class Failing(PGD):
        def step(self, *args):
            raise InterruptedError

    module = Project(trained(mlp(norm=True))).train()
    module.net[0].requires_grad_(False)
    module.net[1].eval()
    before, attributes = {name: tensor.clone() for name, tensor in module.state_dict().items()}, set(vars(module))
    run = trainer(MCDropout(), monitor(attacks=[PGD(0.1, 2)]))
    run.test(module, datamodule=Data(), verbose=False)
    assert [layer.training for layer in module.net] == [True, False, True, True, True]
    with pytest.raises(InterruptedError):
        trainer(MCDropout(), monitor(attacks=[Failing(0.1)])).test(module, datamodule=Data())
    assert same_weights(module, before)
    assert [weight.requires_grad for weight in module.parameters()] == [False, False, True, True, True, True]
    assert all(weight.grad is None or not weight.grad.any() for weight in module.parameters())
    assert not any(layer._forward_hooks or layer._forward_pre_hooks for layer in module.modules())
    assert set(vars(module)) - attributes <= {"log", "log_dict", "_hparams"}


@pytest.mark.parametrize(
    ("methods", "options", "cause"),
    [
        ([], {"score": "variance"}, "only one"),
        ([], {"score": "margin"}, "score must be one of"),
        ([], {"attacks": [TransferPGD("gone.ckpt", 0.1)]}, "gone.ckpt does not exist"),
        ([MCDropout(), SWAG()], {}, "cannot be combined"),
    ],
)
def test_bad_settings_stop_before_training(methods, options, cause):
    run = trainer(*methods, monitor(**options))
    with pytest.raises(HumbleError, match=cause):
        run.fit(Project(), datamodule=Data())
    assert run.global_step == 0


def test_no_dropout_stops_before_the_first_step():
    run = trainer(MCDropout())
    with pytest.raises(HumbleError, match="no dropout"):
        run.fit(Project(mlp(dropout=0)), datamodule=Data())
    assert run.global_step == 0


def test_a_few_natural_twins_are_no_overlap():
    draws = [torch.randint(1500, (2, 170)) for _ in range(50)]
    assert not any(shared_rows(rows, other[:56]) for rows, other in draws)
    assert shared_rows(torch.arange(170), torch.arange(56)) == pytest.approx(56 / 170)


def test_a_new_method_needs_only_its_draws():
    class WeightNoise(Method):
        def draws(self, network, context):
            weight = network.weights["net.3.weight"]
            noise = torch.randn(20, *weight.shape, generator=context.generator).to(weight)
            return NetworkDraws(network, 20, {"net.3.weight": weight + 0.01 * noise})

    watch, _ = fit_and_test(WeightNoise(), watch=monitor(score="variance", attacks=[AdaptivePGD(0.1, 2)]))
    assert (load_predictor(watch.folder / "predictor.pt", Project())(blobs(5)[0]).epistemic > 0).all()


def test_rows_that_the_loader_drops_are_counted():
    watch = monitor(calibration=loader(50, 2))
    rows = TensorDataset(*blobs(100, 3))
    trainer(watch).test(Project(trained()), DataLoader(rows, 60, drop_last=True))
    assert "40 of the 100 rows were not evaluated" in watch.results[0].warnings[-1]
    trainer(watch, limit_test_batches=1).test(Project(trained()), DataLoader(rows, 30, drop_last=True))
    assert not any("not evaluated" in warning for warning in watch.results[0].warnings)
