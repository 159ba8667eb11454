"""How well each score finds unfamiliar inputs, for a small head on a frozen, pretrained encoder.

`--split val` has the rows on which the default score was chosen, and `test` those that are reported.
"""

import argparse
from pathlib import Path

import embeddings
import lightning.pytorch as L
import torch
import torch.nn.functional as F
from common import QUIET, hush
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from humble_lightning import SNGP, UncertaintyMonitor, calibrate, evaluate

SCORES = ("energy", "knn", "mahalanobis", "combined")


class Head(L.LightningModule):
    def __init__(self, width, classes):
        super().__init__()
        self.net = nn.Sequential(nn.BatchNorm1d(width, affine=False), nn.Linear(width, classes))

    def forward(self, embedding):
        return self.net(embedding)

    def training_step(self, batch, batch_idx):
        return F.cross_entropy(self(batch[0]), batch[1])

    def test_step(self, batch, batch_idx):
        self.training_step(batch, batch_idx)

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), weight_decay=0.1)
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.003, self.trainer.estimated_stepping_batches)
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]


def fitted(sets, *methods):
    L.seed_everything(0, verbose=False)
    features, labels = sets["train"]
    module = Head(features.shape[1], int(labels.max()) + 1)
    monitor = UncertaintyMonitor(calibration=[sets["val"]], report=False)
    trainer = L.Trainer(max_epochs=10, callbacks=[*methods, monitor], **QUIET)
    trainer.fit(module, DataLoader(TensorDataset(features, labels), 128, shuffle=True))
    trainer.predict(module, DataLoader(features[:2]))
    return monitor.predictor


def show(sets, split, unfamiliar):
    training = DataLoader(TensorDataset(*sets["train"]), 1000)
    predictors = {"confidence": fitted(sets)}
    predictors |= {
        score: calibrate(predictors["confidence"], [sets["val"]], training=training, novelty=score) for score in SCORES
    }
    predictors["SNGP"] = fitted(sets, SNGP())
    print(f"| Score | Accuracy | {' | '.join(f'{name}: AUROC, answered' for name in unfamiliar)} |")
    for name, predictor in predictors.items():
        cells = []
        for features in unfamiliar.values():
            results = evaluate(predictor, [sets[split]], ood=[features], trust_split=split == "val")
            value, low, high = (100 * each for each in results.estimate("ood", "auroc"))
            cells.append(f"{value:.1f} ({low:.1f}–{high:.1f}), {1 - results['ood/deferral']:.1%}")
        print(f"| {name} | {results['clean/accuracy']:.1%} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--clinc", help="CLINC150's data_full.json.")
    parser.add_argument("--images", nargs=4, metavar="NPZ", help="CIFAR-10, CIFAR-100, MNIST and Fashion-MNIST.")
    parser.add_argument("--split", choices=("val", "test"), default="test")
    parser.add_argument("--cache", type=Path, default=Path("runs/embeddings"))
    options = parser.parse_args()
    hush()
    if options.clinc:
        sets = embeddings.cached(options.cache / "clinc.pt", lambda: embeddings.clinc(options.clinc))
        parts = ["oos_test"] if options.split == "test" else ["oos_train", "oos_val"]
        show(sets, options.split, {"Out of scope": torch.cat([sets[part][0] for part in parts])})
    if options.images:
        sets = embeddings.cached(
            options.cache / "photos.pt", lambda: embeddings.photos(embeddings.image_sets(*options.images))
        )
        names = ("CIFAR-100", "MNIST", "Fashion-MNIST")
        show(sets, options.split, {name: sets[f"{name} {options.split}"][0] for name in names})
