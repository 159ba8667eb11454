"""A method's state belongs to particular weights."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from lightning.pytorch import seed_everything
from lightning.pytorch.callbacks import GradientAccumulationScheduler, LambdaCallback
from torch import nn
from torch.nn.utils import prune
from torch.utils.data import DataLoader, IterableDataset

from humble_lightning import SWAG, DeepEnsemble, HumbleError, MCDropout, Variational
from tests.helpers import Data, Project, blobs, fit_and_test, loader, monitor, trainer


@pytest.mark.slow
@pytest.mark.parametrize("make", [lambda: SWAG(4, start=0.5), lambda: DeepEnsemble(2)])
def test_folds_that_share_their_callbacks_each_get_their_own_figures(make):
    shared = [make(), monitor()]
    folds = []
    for fold in range(2):
        module = Project()
        run = trainer(*shared, max_epochs=2 + 3 * fold)
        run.fit(module, loader(96, 10 + fold), loader(64, 11 - fold))
        folds.append((module, run, run.test(module, loader(50, 3), verbose=False)))
    assert folds[0][2] != folds[1][2]
    for module, run, expected in folds:
        assert run.test(module, loader(50, 3), verbose=False) == expected


@pytest.mark.slow
@pytest.mark.parametrize("make", [lambda: SWAG(4, start=0.5), lambda: DeepEnsemble(2)])
def test_weights_that_were_trained_since_or_never_are_refused_and_a_saved_copy_is_not(make):
    method = make()
    module = Project()
    _, expected = fit_and_test(method, module=module)
    copy = Project()
    copy.load_state_dict(module.state_dict())
    assert trainer(method, monitor()).test(copy, datamodule=Data(), verbose=False)[0] == expected
    trainer(max_epochs=1).fit(module, datamodule=Data())
    for other in (module, Project()):
        with pytest.raises(HumbleError, match="of other weights"):
            trainer(method, monitor()).test(other, datamodule=Data())


def test_swag_follows_a_layer_that_is_unfrozen_and_one_that_is_pruned_after_it_began():
    visited = []

    def change(run, module):
        if run.current_epoch == 2:
            module.net[0].requires_grad_()
            run.optimizers[0].add_param_group({"params": module.net[0].parameters()})
            prune.l1_unstructured(module.net[3], "weight", 0.25)

    def note(run, module, *_):
        visited.append(module.net[3].bias.detach().clone())

    module = Project()
    module.net[0].requires_grad_(False)
    swag = SWAG(6, start=1, every=1)
    hooks = LambdaCallback(
        on_train_epoch_start=change, on_train_batch_end=note, on_train_end=lambda _, m: prune.remove(m.net[3], "weight")
    )
    watch, _ = fit_and_test(swag, hooks, module=module)
    mean = swag.moments.sample(torch.Generator(), scale=0.0)
    assert torch.allclose(mean["net.3.bias"], torch.stack(visited[4:]).mean(0), atol=1e-6)
    drawn = watch.predictor.draws.arguments()["overrides"]
    assert drawn["net.0.weight"].std(0).amax() > 0
    assert torch.equal((drawn["net.3.weight"] == 0).all(0), module.net[3].weight == 0)


class TwoOptimisers(Project):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def configure_optimizers(self):
        return [torch.optim.Adam(self.net[index].parameters()) for index in (0, 3)]

    def training_step(self, batch, batch_idx):
        self.manual_backward(self.loss(batch))
        for optimizer in self.optimizers()[: 1 if batch_idx % 5 else 2]:
            optimizer.step()
            optimizer.zero_grad()


class Stream(IterableDataset):
    def __iter__(self):
        return zip(*blobs(64, 1), strict=True)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("module", "others", "data"),
    [
        (TwoOptimisers, list, lambda: loader(64, 1, batch_size=8)),
        (Project, lambda: [GradientAccumulationScheduler({0: 8, 4: 4, 8: 1})], lambda: loader(64, 1, batch_size=8)),
        (Project, lambda: [GradientAccumulationScheduler({0: 1, 4: 4})], lambda: loader(64, 1, batch_size=8)),
        (Project, list, lambda: DataLoader(Stream(), 8)),
    ],
)
def test_swag_takes_the_last_quarter_however_steps_are_counted(module, others, data):
    swag = SWAG()
    counts = []
    note = LambdaCallback(on_train_epoch_end=lambda *_: counts.append(swag.moments.count))
    trainer(*others(), swag, note, max_epochs=12).fit(module(), data())
    assert counts[8] == 0 < counts[9] < counts[10] < counts[11]


class Unvalidated(Project):
    def validation_step(self, batch, batch_idx):
        pass


@pytest.mark.slow
@pytest.mark.parametrize("callbacks", [lambda: [monitor()], lambda: [MCDropout(), monitor()], lambda: [Variational()]])
@pytest.mark.parametrize(("kind", "sanity_steps"), [(Project, 0), (Project, 2), (Unvalidated, 2)])
def test_lazy_layers_start_from_the_users_seed(callbacks, kind, sanity_steps):
    def start(seed, added):
        seed_everything(seed)
        module = kind(nn.Sequential(nn.LazyLinear(4), nn.Dropout(), nn.LazyLinear(3)), lr=0.0)
        trainer(*added, max_epochs=1, num_sanity_val_steps=sanity_steps).fit(module, datamodule=Data())
        return module.net[0].weight

    # Where the step runs no layer, the monitor's own call makes them, at another point of the same stream.
    assert torch.equal(start(1, callbacks()), start(1, callbacks() if kind is Unvalidated else []))
    assert not torch.equal(start(1, callbacks()), start(2, callbacks()))


@pytest.mark.slow
@pytest.mark.parametrize("strategy", ["ddp_spawn", "ddp_fork"])
def test_callbacks_come_back_from_spawned_processes(strategy):
    # Autograd cannot be forked from a process that has used it.
    program = f"from {__name__} import come_back; come_back({strategy!r})"
    subprocess.run(
        [sys.executable, "-c", program], env=os.environ | {"PYTHONPATH": str(Path(__file__).parents[2])}, check=True
    )


def come_back(strategy):
    torch.manual_seed(0)
    swag = SWAG(4, start=0.5)
    module = Project()
    watch, logged = fit_and_test(swag, module=module, strategy=strategy, devices=2, max_epochs=8)
    assert swag.moments.count == 8
    assert watch.results[0]["clean/nll"] == pytest.approx(logged["test_clean/nll"])
    x, y = blobs(101, 3)
    assert -watch.predictor(x).log_probs[range(101), y].mean().item() == pytest.approx(logged["test_clean/nll"], 1e-4)
