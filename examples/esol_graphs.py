"""Solubility with 90% intervals from a graph network: an ensemble with MC dropout, beside one plain network.

    pip install chemprop
    python esol_graphs.py delaney-processed.csv

The data is ESOL (Delaney, 2004), as MoleculeNet has it:
https://deepchemdata.s3-us-west-1.amazonaws.com/datasets/delaney-processed.csv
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
from rdkit import Chem
from rdkit.Chem import Descriptors
from sklearn.preprocessing import StandardScaler
from torch import nn

from humble_lightning import DeepEnsemble, MCDropout, UncertaintyMonitor

TARGET = "measured log solubility in mols per litre"


class Solubility(L.LightningModule):
    """Passes messages along the bonds, and reads their sum beside RDKit's descriptors of the whole molecule."""

    def __init__(self):
        super().__init__()
        self.messages = chemprop.nn.BondMessagePassing(d_h=128)
        self.pool = chemprop.nn.NormAggregation(norm=20)
        first = [nn.Linear(128 + len(Descriptors.descList), 256), nn.ReLU(), nn.Dropout(0.1)]
        second = [nn.Linear(256, 256), nn.ReLU(), nn.Dropout(0.1)]
        self.head = nn.Sequential(*first, *second, nn.Linear(256, 1))

    def forward(self, graphs, descriptors):
        learnt = self.pool(self.messages(graphs), graphs.batch)
        return self.head(torch.cat([learnt, descriptors], 1))

    def training_step(self, batch, batch_idx):
        return F.mse_loss(self(batch.bmg, batch.X_d), batch.Y)

    def validation_step(self, batch, batch_idx):
        self.log("mse", F.mse_loss(self(batch.bmg, batch.X_d), batch.Y), batch_size=len(batch.Y))

    test_step = validation_step

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), fused=True)
        steps = self.trainer.estimated_stepping_batches
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.002, steps, pct_start=0.15)
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]


def loaders(path, fold):
    """Of ten random tenths, number ``fold`` tests, the last validates and calibrates, and the others train."""
    rows = list(csv.DictReader(path.read_text().splitlines()))
    molecules = [Chem.MolFromSmiles(row["smiles"].strip()) for row in rows]
    targets = np.array([[float(row[TARGET])] for row in rows])
    tenth = np.random.default_rng(0).permutation(len(rows)) % 10
    training = (tenth != fold) & (tenth != 9)

    raw = [list(Descriptors.CalcMolDescriptors(molecule, np.nan).values()) for molecule in molecules]
    tamed = np.arcsinh(np.nan_to_num(raw, posinf=0, neginf=0))  # some span many orders of magnitude
    descriptors = StandardScaler().fit(tamed[training]).transform(tamed).clip(-4, 4)
    for chosen in (training, tenth == 9, tenth == fold):
        points = [MoleculeDatapoint(molecules[i], targets[i], x_d=descriptors[i]) for i in np.flatnonzero(chosen)]
        dataset = MoleculeDataset(points)
        dataset.cache = True
        yield build_dataloader(dataset, 32, shuffle=chosen is training)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("path", type=Path)
    parser.add_argument("--epochs", type=int, default=40)
    parser.add_argument("--members", type=int, default=5)
    parser.add_argument("--fold", type=int, default=0, choices=range(9), help="the tenth to test on")
    options = parser.parse_args()
    L.seed_everything(options.fold)
    training, validation, test = loaders(options.path, options.fold)

    module = Solubility()
    method = UncertaintyMonitor(name="Ensemble with dropout")
    trainer = L.Trainer(max_epochs=options.epochs, callbacks=[DeepEnsemble(options.members), MCDropout(20), method])
    trainer.fit(module, training, validation)
    trainer.test(module, test, verbose=False)
    # The module itself is the ensemble's first member, so the control needs no fit of its own.
    control = UncertaintyMonitor(name="Plain", calibration=validation)
    L.Trainer(callbacks=[control]).test(module, test, verbose=False)

    for monitor in (control, method):
        for metric in ("rmse", "nll", "interval_coverage", "interval_width", "deferral", "risk"):
            figure = monitor.results[0].estimate("clean", metric)
            print(f"{monitor.name:22} {metric:18} {figure.value:.3f} ({figure.low:.3f} to {figure.high:.3f})")


if __name__ == "__main__":
    main()
