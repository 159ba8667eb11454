"""Twelve toxicity assays, with missing labels: an ensemble of graph networks, beside one plain network.

    pip install chemprop
    python tox21.py tox21.csv

The data is from the Tox21 Data Challenge (2014), as MoleculeNet has it. Unpack
https://deepchemdata.s3-us-west-1.amazonaws.com/datasets/tox21.csv.gz
"""

import argparse
import csv
from pathlib import Path

import chemprop
import lightning.pytorch as L
import numpy as np
import torch
import torch.nn.functional as F
from chemprop.data import MoleculeDatapoint, MoleculeDataset, build_dataloader
from rdkit import Chem, rdBase
from rdkit.Chem import Descriptors, rdFingerprintGenerator
from sklearn.preprocessing import StandardScaler
from torch import nn

from humble_lightning import DeepEnsemble, UncertaintyMonitor

BITS = 1024


class Toxicity(L.LightningModule):
    """Passes messages along the bonds, and reads their sum beside RDKit's descriptors and Morgan counts."""

    def __init__(self, assays):
        super().__init__()
        self.messages = chemprop.nn.BondMessagePassing(d_h=128)
        self.pool = chemprop.nn.NormAggregation(norm=20)
        self.dropout = nn.Dropout(0.4)
        first = [nn.Linear(128 + len(Descriptors.descList) + BITS, 512), nn.ReLU(), nn.Dropout(0.4)]
        second = [nn.Linear(512, 512), nn.ReLU(), nn.Dropout(0.4)]
        self.head = nn.Sequential(*first, *second, nn.Linear(512, assays))

    def forward(self, graphs, features):
        learnt = self.pool(self.messages(graphs), graphs.batch)
        return self.head(torch.cat([learnt, self.dropout(features)], 1))

    def training_step(self, batch, batch_idx):
        known = ~batch.Y.isnan()
        return F.binary_cross_entropy_with_logits(self(batch.bmg, batch.X_d)[known], batch.Y[known])

    def validation_step(self, batch, batch_idx):
        self.log("loss", self.training_step(batch, batch_idx), batch_size=len(batch.Y))

    test_step = validation_step

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), fused=True)
        steps = self.trainer.estimated_stepping_batches
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.002, steps, pct_start=0.15)
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]


def read(path):
    """Returns the assays' names, the molecules that RDKit can read, and their labels, with NaN for missing ones."""
    rows = list(csv.DictReader(path.read_text().splitlines()))
    assays = [name for name in rows[0] if name not in ("mol_id", "smiles")]
    pairs = [(molecule, row) for row in rows if (molecule := Chem.MolFromSmiles(row["smiles"]))]
    labels = np.array([[float(row[name] or "nan") for name in assays] for _, row in pairs])
    return assays, [molecule for molecule, _ in pairs], labels


def loaders(molecules, labels, fold):
    """Of ten random tenths, number ``fold`` tests, the last validates and calibrates, and the others train."""
    tenth = np.random.default_rng(0).permutation(len(molecules)) % 10
    training = (tenth != fold) & (tenth != 9)
    raw = [list(Descriptors.CalcMolDescriptors(molecule, np.nan).values()) for molecule in molecules]
    tamed = np.arcsinh(np.nan_to_num(raw, posinf=0, neginf=0))  # some span many orders of magnitude
    descriptors = StandardScaler().fit(tamed[training]).transform(tamed).clip(-4, 4)
    morgan = rdFingerprintGenerator.GetMorganGenerator(radius=2, fpSize=BITS)
    counts = [morgan.GetCountFingerprintAsNumPy(molecule) for molecule in molecules]
    features = np.hstack([descriptors, np.log1p(counts)]).astype(np.float32)
    for chosen in (training, tenth == 9, tenth == fold):
        points = [MoleculeDatapoint(molecules[i], labels[i], x_d=features[i]) for i in np.flatnonzero(chosen)]
        dataset = MoleculeDataset(points)
        dataset.cache = True
        yield build_dataloader(dataset, 64, shuffle=chosen is training)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("path", type=Path)
    parser.add_argument("--epochs", type=int, default=12)
    parser.add_argument("--members", type=int, default=3)
    parser.add_argument("--fold", type=int, default=0, choices=range(9), help="the tenth to test on")
    options = parser.parse_args()
    L.seed_everything(options.fold)
    rdBase.DisableLog("rdApp.warning")
    assays, molecules, labels = read(options.path)
    training, validation, test = loaders(molecules, labels, options.fold)

    module = Toxicity(len(assays))
    method = UncertaintyMonitor(name="Ensemble", names=assays)
    trainer = L.Trainer(max_epochs=options.epochs, callbacks=[DeepEnsemble(options.members), method])
    trainer.fit(module, training, validation)
    trainer.test(module, test, verbose=False)
    # The module itself is the ensemble's first member, so the control needs no fit of its own.
    control = UncertaintyMonitor(name="Plain", names=assays, calibration=validation)
    L.Trainer(callbacks=[control]).test(module, test, verbose=False)

    for monitor in (control, method):
        for metric in ("auroc", "macro_f1", "nll", "ece", "deferral", "risk"):
            figure = monitor.results[0].estimate("clean", metric)
            print(f"{monitor.name:10} {metric:10} {figure.value:.4f} ({figure.low:.4f} to {figure.high:.4f})")


if __name__ == "__main__":
    main()
