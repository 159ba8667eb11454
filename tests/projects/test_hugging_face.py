"""A Hugging Face sequence classifier that is given its labels, on batches that are padded to their longest row."""

import lightning.pytorch as L
import onnxruntime
import pytest
import torch
from torch.utils.data import DataLoader
from transformers import (
    AutoModelForSequenceClassification,
    BertConfig,
    BertTokenizer,
    DataCollatorWithPadding,
    get_linear_schedule_with_warmup,
)

from humble_lightning import DeepEnsemble, Laplace, MCDropout, export_onnx
from tests.helpers import fit_and_test
from tests.projects import checks

WORDS = ["bad", "poor", "dull", "good", "fine", "great"]
VOCABULARY = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *WORDS]
TOKENIZER = BertTokenizer(vocab={token: number for number, token in enumerate(VOCABULARY)})
COLLATE = DataCollatorWithPadding(TOKENIZER)


def reviews(rows, seed):
    """Two words in three agree with the label."""
    generator = torch.Generator().manual_seed(seed)
    examples = []
    for _ in range(rows):
        label = int(torch.randint(2, (), generator=generator))
        length = int(torch.randint(6, 24, (), generator=generator))
        odds = torch.tensor([2.0 - label] * 3 + [1.0 + label] * 3)
        words = [WORDS[number] for number in torch.multinomial(odds, length, True, generator=generator)]
        examples.append({**TOKENIZER(" ".join(words)), "label": label})
    return examples


class Reviews(L.LightningDataModule):
    def train_dataloader(self):
        return DataLoader(reviews(256, 1), batch_size=32, shuffle=True, collate_fn=COLLATE)

    def val_dataloader(self):
        return DataLoader(reviews(100, 2), batch_size=25, collate_fn=COLLATE)

    def test_dataloader(self):
        return DataLoader(reviews(101, 3), batch_size=12, collate_fn=COLLATE)


class Transformer(L.LightningModule):
    def __init__(self, learning_rate=0.01):
        super().__init__()
        self.save_hyperparameters()
        sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
        config = BertConfig(vocab_size=len(VOCABULARY), max_position_embeddings=32, initializer_range=0.1, **sizes)
        self.model = AutoModelForSequenceClassification.from_config(config)

    def forward(self, **inputs):
        return self.model(**inputs)

    def training_step(self, batch, batch_idx):
        return self(**batch)[0]

    def evaluate(self, batch, stage):
        loss, logits = self(**batch)[:2]
        labels = batch["labels"]
        accuracy = (torch.argmax(logits, axis=1) == labels).float().mean()
        self.log_dict({f"{stage}_loss": loss, f"{stage}_acc": accuracy}, batch_size=len(labels))

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        self.evaluate(batch, "val")

    def test_step(self, batch, batch_idx, dataloader_idx=0):
        self.evaluate(batch, "test")

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), lr=self.hparams.learning_rate)
        schedule = get_linear_schedule_with_warmup(optimizer, 2, self.trainer.estimated_stepping_batches)
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]


@pytest.mark.slow
def test_figures_are_the_steps():
    assert len({batch["input_ids"].shape[1] for batch in Reviews().test_dataloader()}) > 1
    _, logged = fit_and_test(module=Transformer(), data=Reviews())
    checks.assert_figures_are_the_steps(logged, "test_acc", "test_loss")


@pytest.mark.slow
def test_ensemble_with_dropout_is_gated_and_reloads():
    monitor, logged = fit_and_test(DeepEnsemble(2), MCDropout(4), module=Transformer(), data=Reviews())
    batch = COLLATE(reviews(101, 3))
    labels = batch.pop("labels")
    checks.assert_sampled_ensemble_works(monitor, logged, Transformer(), dict(batch), labels)
    unpadded = TOKENIZER(TOKENIZER.decode(batch["input_ids"][0], skip_special_tokens=True), return_tensors="pt")
    torch.testing.assert_close(monitor.predictor(**unpadded).probs, monitor.predictor(**batch).probs[:1])


@pytest.mark.slow
@pytest.mark.parametrize("method", [MCDropout(3), Laplace(4, prior_precision=1.0)])
def test_onnx_answers_alike_at_any_size_and_length(method):
    monitor, _ = fit_and_test(method, module=Transformer(), data=Reviews(), max_epochs=1)
    export_onnx(monitor.predictor, "model.onnx")
    batch = COLLATE(reviews(5, 7))
    del batch["labels"]
    fed = {name: values.numpy() for name, values in batch.items()}
    (probs,) = onnxruntime.InferenceSession("model.onnx").run(["probs"], fed)
    torch.testing.assert_close(torch.from_numpy(probs), monitor.predictor(**batch).probs)
