import threading

import pytest
import torch
from lightning.pytorch import Callback, seed_everything
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from torch import nn

from humble_lightning import SWAG, AdversarialTraining, DeepEnsemble, HumbleError, Laplace, MCDropout, Variational
from tests.helpers import (
    Data,
    Interrupt,
    Manual,
    OneCycle,
    Project,
    Resettable,
    blobs,
    fit_and_test,
    mlp,
    monitor,
    same_weights,
    trained,
    trainer,
)


class Plateau(Resettable):
    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        schedule = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0, threshold=0.2)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": schedule, "monitor": "val_loss"}}


class Shrink(Callback):
    def on_train_batch_end(self, trainer, module, *_):
        module.net[0].weight.data *= 0.9


@pytest.mark.parametrize(
    ("kind", "options", "shared"),
    [
        (OneCycle, {"gradient_clip_val": 0.1, "accumulate_grad_batches": 3}, list),
        (Plateau, {"precision": "bf16-mixed", "val_check_interval": 0.5}, list),
        (Manual, {"max_epochs": -1, "max_steps": 10}, list),
        (Resettable, {"limit_train_batches": 2}, lambda: [AdversarialTraining(0.05), SWAG(start=1)]),
    ],
)
def test_each_member_equals_a_fit_of_its_own(kind, options, shared):
    def alone(seed):
        seed_everything(seed)
        trainer(*shared(), **options).fit(module := kind(mlp(norm=True)), datamodule=Data())
        return module

    seed_everything(3)
    trainer(ensemble := DeepEnsemble(3), *shared(), **options).fit(module := kind(mlp(norm=True)), datamodule=Data())
    members = [module.state_dict(), *(state["state_dict"] for state in ensemble.states.values())]
    assert len(set(ensemble.seeds)) == 3
    for seed, member in zip(ensemble.seeds, members, strict=True):
        assert same_weights(member, alone(seed))


@pytest.mark.slow
def test_the_prediction_is_the_members_mean_and_their_curves_are_logged():
    module, ensemble, logger = Resettable(), DeepEnsemble(3), CSVLogger("logs")
    run = trainer(ensemble, watch := monitor(), logger=logger)
    run.fit(module, datamodule=Data())
    assert run.progress_bar_metrics["mean_train_loss"] != run.progress_bar_metrics["train_loss"]
    assert "member_2/val_loss" in logger.experiment.metrics_keys
    run.test(module, datamodule=Data(), verbose=False)
    x, probs = blobs(9)[0], []
    for state in (module.state_dict(), *(state["state_dict"] for state in ensemble.states.values())):
        (member := Project().eval()).load_state_dict(state)
        probs.append(member(x).softmax(1))
    torch.testing.assert_close(watch.predictor(x).probs, torch.stack(probs).mean(0))


@pytest.mark.slow
@pytest.mark.parametrize("method", [SWAG, MCDropout, Laplace, lambda samples: Variational(samples=samples)])
def test_it_composes_with_every_sampler(method):
    watch, logged = fit_and_test(DeepEnsemble(2), method(4), module=Resettable(), max_epochs=10)
    outputs = watch.predictor.draws(blobs(20)[0])
    assert len(outputs) == 8
    assert (outputs[:4].mean(0) - outputs[4:].mean(0)).abs().mean() > 0.05
    assert logged["test_clean/accuracy"] > 0.7


@pytest.mark.parametrize(("reinit", "body_kept"), [("auto", True), ("all", False)])
def test_pretrained_and_frozen_parts_are_kept(reinit, body_kept):
    net = nn.Sequential(nn.Linear(8, 8).requires_grad_(False), nn.Linear(8, 8), nn.Linear(8, 3))
    trained(net)
    trainer(ensemble := DeepEnsemble(2, reinit=reinit), max_epochs=1).fit(Project(net, lr=0.0), datamodule=Data())
    member = Project(net).state_dict() | ensemble.states[1]["state_dict"]
    kept = [torch.equal(member[f"net.{k}.weight"], net[k].weight) for k in range(3)]
    assert kept == [True, body_kept, False]


@pytest.mark.slow
@pytest.mark.parametrize(
    "saving", [{}, {"save_on_train_epoch_end": False}, {"every_n_train_steps": 4}, {"save_on_exception": True}]
)
def test_one_checkpoint_resumes_every_member_exactly(saving):
    def fit(*callbacks, seed=0, ckpt_path=None):
        seed_everything(seed)
        ensemble = DeepEnsemble(2, callbacks=[])
        trainer(ensemble, SWAG(start=0.5), *callbacks, max_epochs=6).fit(
            OneCycle(), datamodule=Data(), ckpt_path=ckpt_path
        )
        return ensemble.states[1]

    with pytest.raises(InterruptedError), pytest.warns(UserWarning, match="Interrupt will run for member 0 only"):
        fit(saver := ModelCheckpoint(**saving), Interrupt(4))
    torch.load(path := saver._last_checkpoint_saved, weights_only=True)
    whole, resumed = fit(), fit(seed=8, ckpt_path=path)
    assert same_weights(whole["state_dict"], resumed["state_dict"])
    means = [state["callbacks"]["humble_lightning.SWAG"]["moments"]["mean"] for state in (whole, resumed)]
    assert torch.equal(*means)


@pytest.mark.slow
@pytest.mark.parametrize("weights_only", [False, True])
def test_a_checkpoint_holds_the_whole_ensemble(weights_only):
    saver = ModelCheckpoint(save_weights_only=weights_only)
    _, expected = fit_and_test(DeepEnsemble(2), SWAG(3), saver, module=Resettable())

    def test(*methods):
        return trainer(*methods, monitor()).test(
            Project(), datamodule=Data(), ckpt_path=saver.best_model_path, verbose=False
        )

    assert test(DeepEnsemble(2), SWAG(3))[0] == expected
    with pytest.raises(HumbleError, match="trained with DeepEnsemble"):
        test(SWAG(3))
    with pytest.raises(HumbleError, match="has 2 members"):
        test(DeepEnsemble(5), SWAG(3))


def test_member_zero_decides_when_all_stop_and_which_epoch_is_best():
    ensemble, saver = DeepEnsemble(2), ModelCheckpoint(monitor="val_loss", mode="max")
    run = trainer(
        ensemble, saver, EarlyStopping("val_loss", min_delta=9, patience=2), max_epochs=50, val_check_interval=0.25
    )
    run.fit(Resettable(), datamodule=Data())
    best = torch.load(saver.best_model_path)
    assert ensemble.states[1]["global_step"] == run.global_step == 3
    assert best["callbacks"]["humble_lightning.DeepEnsemble"]["members"][1]["global_step"] == best["global_step"] == 1


def test_listed_callbacks_reach_the_workers():
    trainer(ensemble := DeepEnsemble(2, reinit="last", callbacks=[Shrink()]), Shrink()).fit(
        module := Project(lr=0.0), datamodule=Data()
    )
    assert torch.equal(ensemble.states[1]["state_dict"]["net.0.weight"], module.net[0].weight)


@pytest.mark.slow
def test_workers_never_set_the_data_up_again():
    class Once(Data):
        def setup(self, stage):
            assert not hasattr(self, "done")
            self.done = True

    trainer(ensemble := DeepEnsemble(2)).fit(torch.compile(Project(), backend="eager"), datamodule=Once())
    assert ensemble.states[1]["global_step"] == 16


def test_an_attribute_that_cannot_be_copied_is_named():
    module = Project()
    module.net[0].guard = threading.Lock()
    with pytest.raises(HumbleError, match=r"module\.net\.0\.guard cannot be copied"):
        trainer(DeepEnsemble(2)).fit(module, datamodule=Data())


def test_separate_checkpoints_make_an_ensemble():
    members, x = [Project(trained(seed=seed)) for seed in range(2)], blobs(9)[0]
    for number, member in enumerate(members):
        torch.save({"state_dict": member.state_dict()}, f"{number}.ckpt")

    def test(*paths):
        trainer(DeepEnsemble(checkpoints=paths), watch := monitor()).test(Project(), datamodule=Data(), verbose=False)
        return watch.predictor

    torch.testing.assert_close(test("0.ckpt", "1.ckpt")(x).probs, sum(member(x).softmax(1) for member in members) / 2)
    with pytest.raises(HumbleError, match="are the same"):
        test("0.ckpt", "0.ckpt")
    torch.save({"state_dict": Project(mlp(norm=True)).state_dict()}, "other.ckpt")
    with pytest.raises(HumbleError, match="not those of this Project"):
        test("0.ckpt", "other.ckpt")
    members[1].net[0].bias.data[0] = torch.nan
    torch.save({"state_dict": members[1].state_dict()}, "nan.ckpt")
    with pytest.raises(HumbleError, match="member 1 has weights that are not finite"):
        test("0.ckpt", "nan.ckpt")


def test_an_untrained_ensemble_is_refused():
    with pytest.raises(HumbleError, match="Fit with DeepEnsemble"):
        trainer(DeepEnsemble(), monitor()).test(Project(), datamodule=Data())
