"""However many members and draws there are, frozen weights exist once."""

from pathlib import Path

import pytest
import torch
from torch import nn

from humble_lightning import SWAG, DeepEnsemble, HumbleError, MCDropout, calibrate, load_predictor
from tests.helpers import Data, Project, blobs, fit_and_test, loader, monitor, trainer

FROZEN_BYTES = 4 * 600 * 600


def adapted():
    torch.manual_seed(0)
    backbone = nn.Sequential(nn.Linear(8, 600), nn.Linear(600, 600)).requires_grad_(False)
    return Project(nn.Sequential(backbone, nn.Dropout(0.1), nn.Linear(600, 3)))


def copies(predictor):
    return {weight.data_ptr() for weight in predictor.draws.all_weights() if weight.shape == (600, 600)}


@pytest.mark.slow
@pytest.mark.parametrize("sampler", [list, lambda: [MCDropout(4)], lambda: [SWAG(4, start=0.3, rank=2)]])
def test_in_memory_in_the_checkpoint_and_in_the_predictor_file(sampler):
    module = adapted()
    watch = monitor()
    run = trainer(DeepEnsemble(3), *sampler(), watch, max_epochs=2)
    run.fit(module, datamodule=Data())
    run.save_checkpoint("fit.ckpt", weights_only=False)
    run.test(module, datamodule=Data(), verbose=False)
    assert copies(watch.predictor) == {module.net[0][1].weight.data_ptr()}
    for path in (Path("fit.ckpt"), watch.folder / "predictor.pt"):
        assert FROZEN_BYTES < path.stat().st_size < 1.7 * FROZEN_BYTES
    x = blobs(9)[0]
    expected = watch.predictor.draws(x)
    loaded = load_predictor(watch.folder / "predictor.pt", adapted())
    assert len(copies(loaded)) == len(copies(loaded.double())) == len(copies(watch.predictor.double())) == 1
    again = monitor()
    other = adapted()
    other.net[0][1].reset_parameters()
    trainer(DeepEnsemble(3), *sampler(), again).test(other, datamodule=Data(), ckpt_path="fit.ckpt", verbose=False)
    assert torch.equal(again.predictor.draws(x), expected)


@pytest.mark.slow
def test_a_resumed_ensemble_equals_an_unbroken_one():
    whole = DeepEnsemble(2)
    trainer(whole, max_epochs=2).fit(adapted(), datamodule=Data())
    run = trainer(DeepEnsemble(2), max_epochs=1)
    run.fit(adapted(), datamodule=Data())
    run.save_checkpoint("half.ckpt", weights_only=False)
    other = adapted()
    other.net[0][1].reset_parameters()
    trainer(resumed := DeepEnsemble(2), max_epochs=2).fit(other, datamodule=Data(), ckpt_path="half.ckpt")
    assert torch.equal(*(each.states[1]["state_dict"]["net.2.weight"] for each in (whole, resumed)))


def test_a_predictor_never_answers_from_weights_that_changed_under_it():
    module = adapted()
    x = blobs(9)[0]
    predictor = calibrate(module, loader(64, 2))
    module.net[0][1].weight.data *= 2
    with pytest.raises(HumbleError, match="have changed since"):
        predictor(x)

    watch, _ = fit_and_test(module=module, max_epochs=1)
    kept = watch.predictor
    expected = kept(x).probs
    fit_and_test(module=module.requires_grad_(), watch=watch, max_epochs=1)
    assert torch.equal(kept(x).probs, expected)
