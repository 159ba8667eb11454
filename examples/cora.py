"""A graph convolutional network on Cora, whose steps pick their nodes of one graph with masks.

The data is the Planetoid split (github.com/kimiyoung/planetoid), as an .npz with ``features``, ``labels``, ``edges`` of
shape (2, edges) in both directions, and the node indices ``train``, ``val`` and ``test``.
"""

import argparse

import lightning.pytorch as L
import numpy as np
import torch
import torch.nn.functional as F
from figures import show
from torch import nn
from torch.utils.data import DataLoader

from humble_lightning import DeepEnsemble, UncertaintyMonitor


def propagate(x, edges):
    """Each node's weighted mean over itself and its neighbours (Kipf and Welling, 2017)."""
    sources, destinations = edges
    scale = (destinations.bincount(minlength=len(x)) + 1).rsqrt()[:, None]
    x = x * scale
    return x.index_add(0, destinations, x[sources]) * scale


class GCN(L.LightningModule):
    def __init__(self, features, classes):
        super().__init__()
        self.hidden = nn.Linear(features, 64)
        self.head = nn.Linear(64, classes)
        self.dropout = nn.Dropout(0.8)

    def forward(self, x, edges):
        x = propagate(self.hidden(x), edges).relu()
        return self.head(propagate(self.dropout(x), edges))

    def loss(self, graph, nodes):
        return F.cross_entropy(self(graph["x"], graph["edges"])[nodes], graph["y"][nodes])

    def training_step(self, graph, batch_idx):
        return self.loss(graph, graph["train"])

    def validation_step(self, graph, batch_idx):
        self.log("val_loss", self.loss(graph, graph["val"]), batch_size=1)

    def test_step(self, graph, batch_idx):
        self.log("test_loss", self.loss(graph, graph["test"]), batch_size=1)

    def configure_optimizers(self):
        groups = [{"params": self.hidden.parameters(), "weight_decay": 5e-4}, {"params": self.head.parameters()}]
        return torch.optim.Adam(groups, 0.01)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    parser.add_argument("--epochs", type=int, default=200)
    options = parser.parse_args()
    arrays = {name: torch.from_numpy(values).long() for name, values in np.load(options.data).items()}
    graph = {name: arrays[name] for name in ("edges", "train", "val", "test")}
    graph |= {"x": F.normalize(arrays["features"].float(), p=1), "y": arrays["labels"]}
    loader = DataLoader([graph], batch_size=None)

    runs = {
        "control": ([], False),
        "control + temperature": ([], True),
        "ensemble + temperature": ([DeepEnsemble()], True),
    }
    for name, (methods, temperature) in runs.items():
        L.seed_everything(0)
        module = GCN(graph["x"].shape[1], int(graph["y"].max()) + 1)
        monitor = UncertaintyMonitor(temperature=temperature, name=name)
        trainer = L.Trainer(max_epochs=options.epochs, check_val_every_n_epoch=50, callbacks=[*methods, monitor])
        trainer.fit(module, loader, loader)
        trainer.test(module, loader, verbose=False)
        show(monitor, "accuracy", "nll", "ece", "deferral", "risk")
