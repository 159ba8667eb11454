"""A timm network whose validation and test steps evaluate its moving average."""

import lightning.pytorch as L
import pytest
import timm
import torch
import torch.nn.functional as F
from timm.loss import LabelSmoothingCrossEntropy
from timm.optim import create_optimizer_v2
from timm.utils import ModelEmaV3, accuracy

from humble_lightning import DeepEnsemble, Laplace
from tests.helpers import Data, blobs, fit_and_test
from tests.projects import checks

IMAGES = {"shape": (3, 8, 8), "noise": 0.38}


class Classifier(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.model = timm.create_model(
            "test_resnet", num_classes=3, channels=(8, 8, 8, 8), stem_width=8, output_stride=8
        )
        self.ema = ModelEmaV3(self.model, decay=0.6)
        self.train_loss = LabelSmoothingCrossEntropy(0.1)

    def forward(self, x):
        return self.model(x)

    def training_step(self, batch, batch_idx):
        x, y = batch
        return self.train_loss(self(x), y)

    def on_train_batch_end(self, outputs, batch, batch_idx):
        self.ema.update(self.model, step=self.global_step)

    def evaluate(self, batch, stage):
        x, y = batch
        logits = self.ema.module(x)
        top1, top2 = accuracy(logits, y, topk=(1, 2))
        self.log_dict({f"{stage}_loss": F.cross_entropy(logits, y), f"{stage}_top1": top1 / 100, f"{stage}_top2": top2})

    def validation_step(self, batch, batch_idx):
        self.evaluate(batch, "val")

    def test_step(self, batch, batch_idx):
        self.evaluate(batch, "test")

    def configure_optimizers(self):
        return create_optimizer_v2(self.model, "adamw", lr=0.02, weight_decay=0.01)


@pytest.mark.slow
def test_figures_are_those_of_the_average():
    module = Classifier()
    _, logged = fit_and_test(module=module, data=Data(**IMAGES), max_epochs=5)
    checks.assert_figures_are_the_steps(logged, "test_top1", "test_loss")
    x, y = blobs(101, 3, **IMAGES)
    raw_loss = F.cross_entropy(module.eval()(x), y).item()
    assert logged["test_clean/nll"] != pytest.approx(raw_loss, rel=0.01)


@pytest.mark.slow
def test_ensemble_with_laplace_is_gated_and_reloads():
    methods = DeepEnsemble(2, reinit="all"), Laplace(8, prior_precision=10)
    monitor, logged = fit_and_test(*methods, module=Classifier(), data=Data(**IMAGES), max_epochs=5)
    x, y = blobs(101, 3, **IMAGES)
    checks.assert_sampled_ensemble_works(monitor, logged, Classifier(), (x,), y)


@pytest.mark.slow
def test_members_are_their_averages():
    module = Classifier()
    ensemble = DeepEnsemble(2)
    monitor, _ = fit_and_test(ensemble, module=module, data=Data(**IMAGES), max_epochs=2)
    other = Classifier()
    other.load_state_dict(module.state_dict() | ensemble.states[1]["state_dict"])
    x, _ = blobs(101, 3, **IMAGES)
    expected = torch.stack([each.eval().ema.module(x) for each in (module, other)])
    torch.testing.assert_close(monitor.predictor.draws(x), expected)
