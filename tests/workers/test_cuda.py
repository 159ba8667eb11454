import pytest
import torch
from lightning.pytorch import seed_everything

from humble_lightning import PGD, SWAG, AdaptivePGD, DeepEnsemble, Laplace, MCDropout, Variational, load_predictor
from tests.helpers import Data, Project, Resettable, blobs, fit_and_test, mlp, monitor, trainer

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("precision", ["32-true", "16-mixed"])
@pytest.mark.parametrize("method", [SWAG, MCDropout, Laplace, Variational])
def test_a_predictor_made_on_a_gpu_answers_alike_on_the_cpu(method, precision):
    watch = monitor(attacks=[PGD(0.1, 3), AdaptivePGD(0.1, 3)], temperature=True, conformal=0.9)
    options = {"accelerator": "cuda", "precision": precision, "max_epochs": 10}
    _, logged = fit_and_test(DeepEnsemble(2), method(), module=Resettable(mlp(norm=True)), watch=watch, **options)
    assert logged["test_clean/accuracy"] > 0.8
    x, on_cpu = blobs(50, 9)[0], load_predictor(watch.folder / "predictor.pt", Project(mlp(norm=True)))
    torch.testing.assert_close(on_cpu(x).probs, watch.predictor(x).probs.cpu(), atol=1e-3, rtol=0)


def test_a_member_equals_a_fit_of_its_own():
    trainer(ensemble := DeepEnsemble(2), accelerator="cuda").fit(Resettable(), datamodule=Data())
    seed_everything(ensemble.seeds[1])
    trainer(accelerator="cuda").fit(alone := Resettable(), datamodule=Data())
    torch.testing.assert_close(ensemble.states[1]["state_dict"], dict(alone.state_dict()))
