"""peft's LoRA adapters on a frozen encoder."""

import pytest
import torch
import torch.nn.functional as F
from peft import LoraConfig, get_peft_model
from torch import nn
from transformers import AutoModelForTokenClassification, DataCollatorForTokenClassification

import humble_lightning as H
from tests.helpers import Data, Project, blobs, fit_and_test, trainer
from tests.projects.test_hugging_face import COLLATE, TOKENIZER, Reviews, Transformer, reviews

METHODS = {
    "ensemble": lambda: H.DeepEnsemble(2),
    "swag": lambda: H.SWAG(3, start=0.5),
    "laplace": lambda: H.Laplace(4, prior_precision=1.0),
    "variational": lambda: H.Variational(samples=3, kl_weight=0.01),
}


def adapted(base_seed=1, tags=False):
    """The encoder's weights are those of its seed. The head and the adapters are fresh each time."""
    with torch.random.fork_rng():
        torch.manual_seed(base_seed)
        module = Transformer()
        if tags:
            module.model.config.num_labels = 3
            module.model = AutoModelForTokenClassification.from_config(module.model.config)
    module.model.classifier.reset_parameters()
    module.model = get_peft_model(module.model, LoraConfig("TOKEN_CLS" if tags else "SEQ_CLS", r=2))
    return module


@pytest.mark.slow
@pytest.mark.parametrize("method", METHODS)
def test_only_trainable_weights_vary_and_only_they_are_saved(method):
    module = adapted()
    watch, _ = fit_and_test(METHODS[method](), module=module, data=Reviews(), max_epochs=2)
    varied = watch.predictor.draws.arguments()["overrides"].keys()
    assert varied <= {name for name, weight in module.named_parameters() if weight.requires_grad}
    assert method == "laplace" or any("lora_B" in name for name in varied)

    watch.predictor.save("small.pt", frozen=False)
    stored = {tensor.shape for tensor in H.core.trees.tensors_in(torch.load("small.pt"))}
    assert module.model.get_input_embeddings().weight.shape not in stored
    batch = {name: values for name, values in COLLATE(reviews(9, 4)).items() if name != "labels"}
    expected = watch.predictor(**batch)
    assert expected.epistemic.mean() > 0
    torch.testing.assert_close(H.load_predictor("small.pt", adapted())(**batch), expected)
    with pytest.raises(H.HumbleError, match="without its frozen weights.*word_embeddings"):
        H.load_predictor("small.pt", adapted(base_seed=2))


def test_statistics_that_moved_under_frozen_weights_are_saved():
    def made():
        torch.manual_seed(0)
        module = Project(nn.Sequential(nn.Linear(8, 16), nn.BatchNorm1d(16), nn.Linear(16, 3)))
        module.net = get_peft_model(module.net, LoraConfig(r=2, target_modules=["0"], modules_to_save=["2"]))
        return module

    watch, _ = fit_and_test(module=made())
    watch.predictor.save("small.pt", frozen=False)
    x = blobs(9, 4)[0]
    torch.testing.assert_close(H.load_predictor("small.pt", made())(x).probs, watch.predictor(x).probs)


class Attending(nn.Module):
    def __init__(self):
        super().__init__()
        self.attention = nn.MultiheadAttention(4, 2, batch_first=True)
        self.head = nn.Linear(8, 3)

    def forward(self, x):
        x = x.reshape(len(x), 2, 4)
        return self.head(self.attention(x, x, x)[0].flatten(1))


@pytest.mark.slow
@pytest.mark.parametrize("method", METHODS)
def test_an_adapter_on_torchs_attention_changes_the_draws_or_is_refused_before_training(method, monkeypatch):
    monkeypatch.setattr(H.core.network, "SHARED_FROM", 1)
    plain = Attending().eval()
    x = blobs(9, 4)[0]
    untrained = plain(x).softmax(1)
    module = Project(get_peft_model(plain, LoraConfig(r=2, target_modules=["attention"])))
    torch.testing.assert_close(H.calibrate(module, Data().val_dataloader())(x).probs, untrained)
    try:
        watch, _ = fit_and_test(METHODS[method](), module=module)
    except H.HumbleError:
        assert (method, module.trainer.global_step) == ("variational", 0)
        return
    outputs = watch.predictor.draws(x)
    assert (outputs.softmax(2).mean(0) - untrained).abs().max() > 0.05
    assert outputs.std(0).min() > 0
    if method == "ensemble":
        torch.testing.assert_close(outputs[0], module.eval()(x))


class Tagged(Reviews):
    """Each word is tagged as bad or good, and the marks around a review have no label."""

    def loader(self, rows, seed):
        examples = [
            {"input_ids": row["input_ids"], "labels": [-100 if i < 5 else 1 + (i > 7) for i in row["input_ids"]]}
            for row in reviews(rows, seed)
        ]
        return torch.utils.data.DataLoader(examples, 16, collate_fn=DataCollatorForTokenClassification(TOKENIZER))

    def train_dataloader(self):
        return self.loader(64, 1)

    def val_dataloader(self):
        return self.loader(48, 2)

    def test_dataloader(self):
        return self.loader(32, 3)


@pytest.mark.slow
def test_tokens_get_the_models_own_loss_and_the_same_answer_under_any_padding():
    module = adapted(tags=True)
    module.evaluate = lambda batch, stage: module(**batch).loss
    watch, logged = fit_and_test(module=module, data=Tagged())
    batches = list(Tagged().test_dataloader())
    counts = torch.tensor([(batch["labels"] != -100).sum() for batch in batches])
    losses = torch.tensor([module.eval()(**batch).loss.item() for batch in batches])
    assert logged["test_clean/nll"] == pytest.approx(float(losses @ counts.float() / counts.sum()), rel=1e-5)

    alone = TOKENIZER("bad good", return_tensors="pt", return_token_type_ids=False)
    padded = {name: F.pad(values, (0, 5)) for name, values in alone.items()}
    torch.testing.assert_close(watch.predictor(**padded).score, watch.predictor(**alone).score)
    saved = H.SavedPredictor(watch.folder / "predictor.pt")
    (row,) = trainer(saved).predict(module, torch.utils.data.DataLoader([padded], batch_size=None))
    assert len(row["label"].split()) == len(row["token_confidence"].split()) == 4
