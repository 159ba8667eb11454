import logging

import pytest
import torch
import torch.nn.functional as F
from lightning.pytorch import Callback
from lightning.pytorch.callbacks import EMAWeightAveraging

from humble_lightning import HumbleError, Variational, VariationalCNN, load_predictor
from tests.helpers import Data, Manual, Project, blobs, fit_and_test, monitor, trainer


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


@pytest.mark.slow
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


class Reading(Project):
    def forward(self, x):
        return self.net[3](F.linear(x, self.net[0].weight, self.net[0].bias).relu())


def test_a_layer_whose_weights_are_read_directly_is_skipped_and_listed(caplog):
    module = Reading()
    with caplog.at_level(logging.INFO):
        watch, _ = fit_and_test(Variational(), module=module, max_epochs=8)
    assert "Skipped net.0: other code reads its weights" in caplog.text
    drawn = watch.predictor.draws.arguments()["overrides"]
    assert torch.allclose(drawn["net.0.weight"], module.net[0].weight, atol=1e-9)
    assert drawn["net.3.weight"].std(0).amin() > 1e-3


@pytest.mark.parametrize("optimizer", [torch.optim.SGD, torch.optim.Adam, torch.optim.AdamW])
def test_weight_decay_leaves_the_spreads_alone_and_still_shrinks_the_means(optimizer):
    class Decayed(Project):
        def configure_optimizers(self):
            return optimizer(self.parameters(), 0.05, weight_decay=self.decay)

    layers = []
    for decay in (0.0, 0.5):
        torch.manual_seed(0)
        module = Decayed(torch.nn.Linear(8, 3))
        module.decay = decay
        trainer(Variational(), max_steps=1).fit(module, datamodule=Data())
        layers.append(module.net)
    assert torch.allclose(layers[0].weight_log_std, layers[1].weight_log_std, atol=1e-6)
    assert (layers[0].weight_log_std != -5).all()
    assert layers[1].weight.norm() < layers[0].weight.norm()


@pytest.mark.slow
@pytest.mark.parametrize("order", [1, -1])
def test_an_average_of_the_weights_holds_the_spreads_in_either_order(order):
    module = Project()
    run = trainer(*[Variational(), EMAWeightAveraging(decay=0.5)][::order], monitor())
    run.fit(module, datamodule=Data())
    run.save_checkpoint("fit.ckpt")
    expected = run.test(module, datamodule=Data(), verbose=False)
    assert trainer(Variational(), monitor()).test(Project(), datamodule=Data(), ckpt_path="fit.ckpt") == expected
