import pytest
import torch
from lightning.pytorch import Callback

from humble_lightning import HumbleError, Variational, VariationalCNN, load_predictor
from tests.helpers import Data, Manual, Project, blobs, fit_and_test, trainer


class NoDataLoss(Project):
    def training_step(self, batch, batch_idx):
        return {"loss": 0 * self.loss(batch)}


class FirstGradient(Callback):
    def on_before_optimizer_step(self, trainer, module, optimizer):
        self.ratio = (module.net[0].weight.grad / module.net[0].weight).detach()


@pytest.mark.parametrize(
    ("batch_size", "options"),
    [(8, {}), (64, {}), (8, {"accumulate_grad_batches": 4}), (8, {"precision": "bf16-mixed"})],
)
def test_the_kl_weighs_the_same_for_each_row(batch_size, options):
    run = trainer(Variational(prior_std=0.5), seen := FirstGradient(), max_steps=1, **options)
    run.fit(module := NoDataLoss(), datamodule=Data(batch_size=batch_size))
    torch.testing.assert_close(seen.ratio, torch.full((16, 8), 1 / 0.5**2 / 128))
    assert run.callback_metrics["variational/data_loss"] == 0 < run.callback_metrics["variational/kl_per_row"]
    assert "training_step" not in vars(module)


def test_chosen_layers_learn_and_the_predictor_fits_the_unconverted_module():
    module = Project()
    watch, logged = fit_and_test(Variational(["net.3"], prior_std=1.0), module=module, max_epochs=15)
    assert [name for name, _ in module.named_parameters() if "std" in name] == [
        "net.3.weight_log_std",
        "net.3.bias_log_std",
    ]
    assert logged["test_clean/accuracy"] > 0.8
    x = blobs(9)[0]
    assert torch.equal(load_predictor(watch.folder / "predictor.pt", Project())(x).probs, watch.predictor(x).probs)


def test_where_the_kl_cannot_be_added_right_it_says_what_to_do():
    with pytest.raises(HumbleError, match=r"Add `kl_divergence\(self\)"):
        trainer(Variational()).fit(Manual(), datamodule=Data())
    with pytest.raises(HumbleError, match="cannot be combined"):
        trainer(Variational()).fit(VariationalCNN(), datamodule=Data())
