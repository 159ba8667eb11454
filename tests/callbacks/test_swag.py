import pytest
import torch
from lightning.pytorch import Callback, seed_everything
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint

from humble_lightning import SWAG, HumbleError
from tests.helpers import Data, Interrupt, OneCycle, Project, fit_and_test, mlp, monitor, same_weights, trainer


class Recorder(Callback):
    def __init__(self):
        self.rates, self.weights = [], []

    def on_before_optimizer_step(self, trainer, module, optimizer):
        self.rates.append(optimizer.param_groups[0]["lr"])

    def on_train_batch_end(self, trainer, module, *_):
        self.weights.append(torch.nn.utils.parameters_to_vector(module.parameters()).detach())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("settings", "options", "snapshots"),
    [
        ({}, {"max_epochs": 8}, 8),
        ({}, {"max_epochs": 40}, 20),
        ({}, {"max_epochs": 8, "limit_val_batches": 0}, 8),
        ({}, {"max_epochs": 8, "val_check_interval": 0.25}, 8),
        ({}, {"max_epochs": -1, "max_steps": 22}, 6),
        ({}, {"max_epochs": 8, "accumulate_grad_batches": 2}, 4),
        ({"start": 2, "every": 4}, {"max_epochs": 5}, 3),
    ],
)
def test_the_number_of_snapshots(settings, options, snapshots):
    run = trainer(swag := SWAG(**settings), **options)
    run.fit(Project(), datamodule=Data())
    assert swag.moments.count == snapshots
    assert run.max_epochs == options["max_epochs"]


def test_the_schedule_is_untouched_until_the_start_and_the_mean_is_of_what_follows():
    plain, held, swag = Recorder(), Recorder(), SWAG(start=0.9)
    trainer(plain, max_epochs=10).fit(OneCycle(), datamodule=Data())
    trainer(swag, held, max_epochs=10).fit(OneCycle(), datamodule=Data())
    assert held.rates[:36] == plain.rates[:36]
    assert held.rates[36:] == pytest.approx([0.03] * 4)
    torch.testing.assert_close(swag.moments.mean, torch.stack(held.weights[36:]).mean(0))


@pytest.mark.slow
def test_holding_the_rate_gives_more_spread_than_a_dying_schedule():
    spread = {}
    for lr in ("keep", "auto"):
        seed_everything(0)
        watch, _ = fit_and_test(SWAG(lr=lr), module=OneCycle(), max_epochs=20)
        spread[lr] = watch.results[0].rows["clean"]["epistemic"].mean()
    assert spread["auto"] > 4 * spread["keep"]


@pytest.mark.parametrize(
    ("callbacks", "options", "cause"),
    [
        ([SWAG(), EarlyStopping("val_loss")], {}, "stop early"),
        ([SWAG()], {"max_epochs": -1}, "no known end"),
        ([SWAG(start=4)], {}, "fewer than two"),
    ],
)
def test_impossible_starts_are_refused_before_training(callbacks, options, cause):
    run = trainer(*callbacks, **options)
    with pytest.raises(HumbleError, match=cause):
        run.fit(Project(), datamodule=Data())
    assert run.global_step == 0


def test_a_fit_that_stops_before_the_start_is_tested_as_the_plain_network_and_says_so():
    watch, _ = fit_and_test(SWAG(start=3), EarlyStopping("val_loss", min_delta=9, patience=1), max_epochs=9)
    assert (watch.results[0].name, watch.predictor.draws.count) == ("Project", 1)
    assert "These figures are without SWAG" in watch.results[0].warnings[0]


@pytest.mark.slow
@pytest.mark.parametrize("stop", [2, 5])
@pytest.mark.parametrize("saving", [{}, {"save_on_train_epoch_end": False}, {"every_n_train_steps": 4}])
def test_a_resumed_run_equals_an_unbroken_one(stop, saving):
    def fit(*callbacks, seed=0, ckpt_path=None):
        seed_everything(seed)
        module, swag = OneCycle(mlp(norm=True)), SWAG(start=0.5)
        trainer(swag, *callbacks, max_epochs=6).fit(module, datamodule=Data(), ckpt_path=ckpt_path)
        return module, swag.moments

    with pytest.raises(InterruptedError):
        fit(saver := ModelCheckpoint(**saving), Interrupt(stop))
    (whole, expected), (resumed, found) = fit(), fit(seed=5, ckpt_path=saver.best_model_path)
    assert same_weights(whole, resumed)
    assert torch.equal(found.mean, expected.mean)
    assert torch.equal(found.variance, expected.variance)


@pytest.mark.slow
@pytest.mark.parametrize("weights_only", [False, True])
def test_a_checkpoint_gives_the_same_draws_with_their_own_batch_norm(weights_only):
    saver = ModelCheckpoint(save_weights_only=weights_only)
    _, expected = fit_and_test(SWAG(4), saver, module=Project(mlp(norm=True)))
    assert "test_clean/nll" in expected
    path, module, watch = saver.best_model_path, Project(mlp(norm=True)), monitor()
    assert trainer(SWAG(4), watch).test(module, datamodule=Data(), ckpt_path=path, verbose=False)[0] == expected
    assert same_weights(module, torch.load(path, weights_only=True)["state_dict"])
    assert len(watch.predictor.draws.arguments()["overrides"]["net.1.running_mean"].unique(dim=0)) == 4
    with pytest.raises(HumbleError, match="trained with SWAG"):
        trainer(monitor()).test(module, datamodule=Data(), ckpt_path=path)


@pytest.mark.slow
@pytest.mark.parametrize("weights_only", [False, True])
def test_a_checkpoint_without_its_state_is_never_tested_under_its_name(weights_only):
    trainer(saver := ModelCheckpoint(save_weights_only=weights_only)).fit(Project(), datamodule=Data())
    run = trainer(SWAG(), monitor())
    run.fit(Project(), datamodule=Data())
    with pytest.raises(HumbleError, match="0 snapshots"):
        run.test(Project(), datamodule=Data(), ckpt_path=saver.best_model_path)


def test_a_best_checkpoint_from_before_the_start_is_tested_with_the_end_of_its_fit():
    run = trainer(SWAG(), watch := monitor(), ModelCheckpoint(monitor="val_loss", mode="max"))
    run.fit(Project(), datamodule=Data())
    expected = run.test(datamodule=Data(), verbose=False, model=run.lightning_module)[0]
    best = run.checkpoint_callback.best_model_path
    logged = trainer(SWAG(), watch).test(Project(), datamodule=Data(), ckpt_path=best, verbose=False)[0]
    assert logged["test_clean/nll"] == expected["test_clean/nll"]
    assert logged["test_loss"] > expected["test_loss"]
    assert "step 16, in swag-last.ckpt" in watch.results[0].warnings[0]
