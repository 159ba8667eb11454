"""Five LoRA adapters on one small text encoder, for the emotions of a comment or the entities in a sentence.

Give it either of these. It downloads the encoder, and needs transformers and peft.

- GoEmotions (github.com/google-research/google-research/tree/master/goemotions), as a CSV file with the columns
  ``text``, ``labels`` (names joined with ``|``) and ``split`` (``train``, ``val`` or ``test``).
- WNUT17 (noisy-text.github.io/2017/emerging-rare-entities.html), as a JSON file that holds for each split a list of
  ``{"tokens": [...], "tags": [...]}``.
"""

import argparse
import csv
import itertools
import json
from pathlib import Path

import lightning.pytorch as L
import torch
import torch.nn.functional as F
import transformers
from figures import show
from peft import LoraConfig, get_peft_model
from torch.utils.data import DataLoader

from humble_lightning import DeepEnsemble, UncertaintyMonitor

SPLITS = ("train", "val", "test")


def emotions(path, tokenizer):
    with path.open(encoding="utf-8", newline="") as file:
        rows = list(csv.DictReader(file))
    names = sorted({name for row in rows for name in row["labels"].split("|")})
    splits = {split: [] for split in SPLITS}
    for row in rows:
        labels = [float(name in row["labels"].split("|")) for name in names]
        splits[row["split"]].append({**tokenizer(row["text"], truncation=True, max_length=64), "labels": labels})
    return splits, names


def entities(path, tokenizer):
    """A word's tag goes to its first piece. The other pieces have no label."""
    sentences = json.loads(path.read_bytes())
    names = sorted({tag for sentence in sentences["train"] for tag in sentence["tags"]})

    def encoded(sentence):
        pieces = tokenizer(sentence["tokens"], is_split_into_words=True, truncation=True)
        pairs = itertools.pairwise([None, *pieces.word_ids()])
        labels = [-100 if word in (None, before) else names.index(sentence["tags"][word]) for before, word in pairs]
        return {**pieces, "labels": labels}

    return {split: list(map(encoded, sentences[split])) for split in SPLITS}, names


class Adapted(L.LightningModule):
    """The adapters are on the upper half of the encoder, so all members share the passes through the lower half."""

    def __init__(self, encoder, shares, tags):
        super().__init__()
        kind = transformers.AutoModelForTokenClassification if tags else transformers.AutoModelForSequenceClassification
        model = kind.from_pretrained(encoder, num_labels=len(shares))
        # The head starts at each label's share. Otherwise the adapters learn that first, and forget the text.
        model.classifier.bias.data = shares.log() if tags else shares.logit()
        depth = model.config.num_hidden_layers
        where = {"target_modules": ["query", "value"], "layers_to_transform": list(range(depth // 2, depth))}
        self.model = get_peft_model(model, LoraConfig("TOKEN_CLS" if tags else "SEQ_CLS", lora_alpha=16, **where))
        self.tags = tags

    def forward(self, input_ids, attention_mask):
        return self.model(input_ids=input_ids, attention_mask=attention_mask).logits

    def training_step(self, batch, batch_idx):
        logits = self(batch["input_ids"], batch["attention_mask"])
        if self.tags:
            return F.cross_entropy(logits.flatten(0, 1), batch["labels"].flatten())
        return F.binary_cross_entropy_with_logits(logits, batch["labels"])

    def validation_step(self, batch, batch_idx):
        self.log("loss", self.training_step(batch, batch_idx), batch_size=len(batch["labels"]))

    test_step = validation_step

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW([weight for weight in self.parameters() if weight.requires_grad])
        steps = self.trainer.estimated_stepping_batches
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 5e-3, steps, pct_start=0.1, anneal_strategy="linear")
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]


def label_shares(rows, count, tags):
    if not tags:
        return torch.tensor([row["labels"] for row in rows]).mean(0)
    labels = torch.tensor([label for row in rows for label in row["labels"] if label >= 0])
    return labels.bincount(minlength=count) / len(labels)


def loader(rows, collate, shuffle):
    """Rows of like length share a batch, which halves the padding."""
    by_length = sorted(rows, key=lambda row: len(row["input_ids"]))
    batches = [dict(collate(list(batch))) for batch in itertools.batched(by_length, 32, strict=False)]
    return DataLoader(batches, batch_size=None, shuffle=shuffle)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--encoder", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--epochs", type=int, default=2)
    parser.add_argument("--members", type=int, default=5)
    parser.add_argument("--precision", default="32-true", help="Of training.")
    options = parser.parse_args()
    L.seed_everything(0)
    tags = options.data.suffix == ".json"
    tokenizer = transformers.AutoTokenizer.from_pretrained(options.encoder)
    splits, names = (entities if tags else emotions)(options.data, tokenizer)
    collator = transformers.DataCollatorForTokenClassification if tags else transformers.DataCollatorWithPadding
    training, validation, test = (loader(splits[split], collator(tokenizer), split == "train") for split in SPLITS)

    module = Adapted(options.encoder, label_shares(splits["train"], len(names), tags), tags)
    ensemble = DeepEnsemble(options.members)
    L.Trainer(max_epochs=options.epochs, precision=options.precision, callbacks=[ensemble]).fit(module, training)

    # The control is the first member alone.
    for name, methods in {"control": [], "ensemble": [ensemble]}.items():
        monitor = UncertaintyMonitor(calibration=validation, max_missed=0.1, names=names, name=name)
        L.Trainer(callbacks=[*methods, monitor]).test(module, test, verbose=False)
        show(monitor, "macro_f1", "accuracy" if tags else "auroc", "nll", "ece", "error_auroc")
        show(monitor, "deferral", "risk", "missed", "set_size")
    monitor.predictor.save("adapters.pt", frozen=False)
    print(f"adapters.pt has {Path('adapters.pt').stat().st_size / 1e6:.2f} MB")
