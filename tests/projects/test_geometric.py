"""A PyTorch Geometric graph classifier, in both of the ways that such a one is called."""

import lightning.pytorch as L
import pytest
import torch
import torch.nn.functional as F
from torchmetrics import Accuracy

from humble_lightning import DeepEnsemble, Laplace, MCDropout
from tests.helpers import fit_and_test
from tests.projects import checks
from tests.projects.geometric import pyg


def rings(count, seed):
    """Of mixed sizes, with node features that lean towards the label."""
    generator = torch.Generator().manual_seed(seed)
    graphs = []
    for _ in range(count):
        label = torch.randint(3, (1,), generator=generator)
        nodes = torch.arange(int(torch.randint(3, 9, (), generator=generator)))
        features = torch.randn(len(nodes), 3, generator=generator) + 0.9 * F.one_hot(label, 3)
        edges = pyg.utils.to_undirected(torch.stack([nodes, nodes.roll(1)]))
        graphs.append(pyg.data.Data(x=features, edge_index=edges, y=label))
    return graphs


class Rings(L.LightningDataModule):
    def train_dataloader(self):
        return pyg.loader.DataLoader(rings(128, 1), batch_size=32, shuffle=True)

    def val_dataloader(self):
        return pyg.loader.DataLoader(rings(100, 2), batch_size=32)

    def test_dataloader(self):
        return pyg.loader.DataLoader(rings(101, 3), batch_size=32)


class GraphClassifier(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.conv1 = pyg.nn.GCNConv(3, 16)
        self.conv2 = pyg.nn.GraphConv(16, 16)
        self.lin = torch.nn.Linear(16, 3)
        self.accuracy = Accuracy(task="multiclass", num_classes=3)

    def training_step(self, data, batch_idx):
        return F.cross_entropy(self(*self.arguments(data)), data.y)

    def evaluate(self, data, stage):
        out = self(*self.arguments(data))
        self.accuracy(out.softmax(dim=-1), data.y)
        self.log(f"{stage}_acc", self.accuracy, batch_size=data.num_graphs)
        self.log(f"{stage}_loss", F.cross_entropy(out, data.y), batch_size=data.num_graphs)

    def validation_step(self, data, batch_idx):
        self.evaluate(data, "val")

    def test_step(self, data, batch_idx):
        self.evaluate(data, "test")

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=0.02)


class TakesTensors(GraphClassifier):
    @staticmethod
    def arguments(data):
        return data.x, data.edge_index, data.batch

    def forward(self, x, edge_index, batch):
        x = self.conv1(x, edge_index).relu()
        x = self.conv2(x, edge_index).relu()
        x = pyg.nn.global_mean_pool(x, batch)
        return self.lin(F.dropout(x, p=0.3, training=self.training))


class TakesData(GraphClassifier):
    @staticmethod
    def arguments(data):
        return (data,)

    def forward(self, data):
        x = self.conv1(data.x, data.edge_index).relu()
        x = F.dropout(x, p=0.3, training=self.training)
        x = self.conv2(x, data.edge_index).relu()
        return F.log_softmax(self.lin(pyg.nn.global_mean_pool(x, data.batch)), dim=-1)


@pytest.mark.slow
@pytest.mark.parametrize("project", [TakesTensors, TakesData])
def test_figures_are_the_steps(project):
    _, logged = fit_and_test(module=project(), data=Rings())
    checks.assert_figures_are_the_steps(logged, "test_acc", "test_loss")


@pytest.mark.parametrize(("project", "sampler"), [(TakesTensors, Laplace), (TakesData, MCDropout)])
@pytest.mark.slow
def test_sampled_ensemble_is_gated_and_reloads(project, sampler):
    monitor, logged = fit_and_test(DeepEnsemble(2, reinit="all"), sampler(8), module=project(), data=Rings())
    data = pyg.data.Batch.from_data_list(rings(101, 3))
    checks.assert_sampled_ensemble_works(monitor, logged, project(), project.arguments(data), data.y)


def test_laplace_takes_the_librarys_own_head():
    module = TakesTensors()
    module.lin = pyg.nn.MLP([16, 16, 3])
    monitor, logged = fit_and_test(Laplace(8, prior_precision=10), module=module, data=Rings())
    assert logged["test_clean/accuracy"] == pytest.approx(logged["test_acc"], abs=0.05)
    data = pyg.data.Batch.from_data_list(rings(101, 3))
    assert monitor.predictor(*module.arguments(data)).epistemic.mean() > 1e-3


class InfersItsWidth(TakesData):
    def __init__(self):
        super().__init__()
        self.conv1 = pyg.nn.SAGEConv(-1, 16)


def test_lazy_layers_reload():
    monitor, logged = fit_and_test(module=InfersItsWidth(), data=Rings())
    data = pyg.data.Batch.from_data_list(rings(101, 3))
    answer = checks.reloaded(monitor, InfersItsWidth())(data)
    checks.assert_answer_is_the_tested_one(answer, data.y, logged)
