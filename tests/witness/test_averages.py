"""Methods on a project whose step evaluates an average of its weights."""

import pytest
import torch

from humble_lightning import SWAG, DeepEnsemble, HumbleError, Laplace, Variational
from tests.helpers import Data, blobs, fit_and_test, monitor, trainer
from tests.witness.test_steps import Averaged, Swapping


@pytest.mark.slow
@pytest.mark.parametrize("method", [lambda: SWAG(8), lambda: Laplace(8, prior_precision=1.0), lambda: DeepEnsemble(2)])
def test_methods_vary_the_average_that_is_evaluated(method):
    watch, logged = fit_and_test(method(), module=Averaged(norm=True), max_epochs=8)
    assert watch.results[0].rows["clean"]["epistemic"].mean() > 1e-4
    assert logged["test_clean/accuracy"] > logged["accuracy"] - 0.1


@pytest.mark.slow
def test_an_ensembles_members_are_evaluated_with_their_own_swapped_weights():
    module = Swapping()
    ensemble = DeepEnsemble(2)
    watch, _ = fit_and_test(ensemble, module=module)
    other = Swapping()
    other.load_state_dict(ensemble.states[1]["state_dict"], strict=False)
    x = blobs(20, 5)[0]
    expected = torch.stack([module.ema.eval()(x), other.ema.eval()(x)])
    assert torch.allclose(watch.predictor.draws(x), expected, atol=1e-5)


def test_variational_layers_that_the_step_never_runs_are_refused_before_training():
    run = trainer(Variational(), monitor())
    with pytest.raises(HumbleError, match="runs no variational layer"):
        run.fit(Averaged(), datamodule=Data())
    assert run.global_step == 0
