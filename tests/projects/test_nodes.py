"""Nodes of one graph, which each step picks with a mask of its own."""

import lightning.pytorch as L
import pytest
import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader

import humble_lightning as H
from tests.helpers import monitor, same_weights, trainer
from tests.projects import checks
from tests.projects.geometric import pyg


def communities(nodes=300, seed=0, edges=900):
    generator = torch.Generator().manual_seed(seed)
    y = torch.arange(nodes) % 3
    x = torch.randn(nodes, 4, generator=generator) + F.one_hot(y, 4)
    sources = torch.randint(nodes, (edges,), generator=generator)
    edge_index = torch.stack([sources, (sources + 3 * torch.randint(nodes, (edges,), generator=generator)) % nodes])
    part = torch.randperm(nodes, generator=generator) % 10
    masks = {"train_mask": part < 2, "val_mask": (part >= 2) & (part < 5), "test_mask": part >= 6}
    return pyg.data.Data(x, edge_index, y=y.masked_fill(part == 5, -1), **masks)


class GCN(L.LightningModule):
    def __init__(self, cached=False):
        super().__init__()
        self.conv = pyg.nn.GCNConv(4, 16, cached=cached)
        self.head = torch.nn.Linear(16, 3)

    def forward(self, x, edge_index):
        return self.head(F.dropout(self.conv(x, edge_index).relu(), 0.3, self.training))

    def picked(self, data, stage):
        mask = data[f"{stage}_mask"]
        return self(data.x, data.edge_index)[mask], data.y[mask]

    def training_step(self, data, batch_idx):
        return F.cross_entropy(*self.picked(data, "train"))

    def evaluate(self, data, stage):
        out, y = self.picked(data, stage)
        figures = {f"{stage}_loss": F.cross_entropy(out, y), f"{stage}_acc": (out.argmax(1) == y).float().mean()}
        self.log_dict(figures, batch_size=len(y))

    def validation_step(self, data, batch_idx):
        self.evaluate(data, "val")

    def test_step(self, data, batch_idx):
        self.evaluate(data, "test")

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.05)


def fitted(*methods, module=None, graph=None, **settings):
    loader = pyg.loader.DataLoader([graph or communities()])
    watch = monitor(**settings)
    run = trainer(*methods, watch, max_epochs=15, check_val_every_n_epoch=15)
    run.fit(module := module or GCN(), loader, loader)
    validated = dict(run.callback_metrics)
    return watch, validated | run.test(module, loader, verbose=False)[0]


def test_each_stage_counts_its_own_nodes():
    watch, logged = fitted(attacks=[H.AdaptivePGD(0.5, 3, bounds=None)])
    checks.assert_figures_are_the_steps(logged, "test_acc", "test_loss")
    assert logged["val_clean/nll"] == pytest.approx(float(logged["val_loss"]))
    assert (watch.predictor.info["calibration"]["rows"], len(watch.results[0].fingerprints)) == (90, 120)
    assert watch.record.total == 60
    assert logged["test_adaptive/accuracy"] < logged["test_clean/accuracy"] - 0.3


@pytest.mark.slow
@pytest.mark.parametrize(
    "method",
    [
        H.MCDropout(4),
        H.Laplace(4, prior_precision=1.0),
        H.Variational(samples=4),
        H.AdversarialTraining(0.1, bounds=None),
    ],
    ids=lambda method: type(method).__name__,
)
def test_no_method_sees_the_labels_of_test_nodes(method):
    def outcome(graph):
        torch.manual_seed(0)
        watch, logged = fitted(method, module=(module := GCN()), graph=graph, temperature=True)
        return module, watch.predictor(graph.x, graph.edge_index).probs, logged["test_clean/accuracy"]

    spoilt = communities()
    spoilt.y[spoilt.test_mask] = 0
    first, second = outcome(communities()), outcome(spoilt)
    assert same_weights(first[0], second[0])
    assert torch.equal(first[1], second[1])
    assert first[2] > 0.75 > second[2]


def test_the_kl_term_is_divided_by_the_training_nodes():
    module = GCN()
    _, logged = fitted(H.Variational(samples=2), module=module)
    assert logged["variational/kl_per_row"] == pytest.approx(H.kl_divergence(module).item() / 60, rel=0.05)


def test_plain_functions_take_each_steps_mask():
    loader = pyg.loader.DataLoader([communities()])
    predictor = H.calibrate(GCN(), loader)
    assert predictor.info["calibration"]["rows"] == 90
    assert H.evaluate(predictor, loader).conditions["clean"]["rows"] == 120


class ScoresAllMasks(GCN):
    def evaluate(self, data, stage):
        label = self(data.x, data.edge_index).argmax(1)
        for mask in (data.train_mask, data.val_mask, data.test_mask):
            self.log(f"accuracy on {mask.sum()}", (label[mask] == data.y[mask]).float().mean(), batch_size=1)


def test_a_step_with_several_masks_is_asked_for_each_stages():
    with pytest.raises(H.HumbleError, match="several masks"):
        fitted(module=ScoresAllMasks())
    masks = {stage: f"{stage}_mask" for stage in ("train", "val", "test")}
    watch, logged = fitted(module=ScoresAllMasks(), adapter=H.Adapter(mask=masks))
    assert logged["test_clean/accuracy"] == pytest.approx(logged["accuracy on 120"])
    assert watch.predictor.info["calibration"]["rows"] == 90


@pytest.mark.slow
@pytest.mark.parametrize(("nodes", "edges"), [(12, 30), (12, 12), (12, 0), (300, 900)])
def test_a_layer_that_cached_its_graph_answers_for_each_node_of_another(nodes, edges):
    watch, _ = fitted(module=(module := GCN(cached=True)))
    other = communities(nodes, 1, edges)
    (fresh := GCN()).load_state_dict(module.state_dict())
    expected = fresh.eval()(other.x, other.edge_index).softmax(1)
    torch.testing.assert_close(watch.predictor(other.x, other.edge_index).probs, expected)


class OnSeeds(GCN):
    def picked(self, data, stage):
        return self(data.x, data.edge_index)[: data.batch_size], data.y[: data.batch_size]


def neighbourhoods(graph, mask):
    """As ``NeighborLoader`` gives them, which needs a compiled extension: the seeds come first."""

    def around(seeds):
        seeds = torch.stack(seeds)
        neighbours = graph.edge_index[0, torch.isin(graph.edge_index[1], seeds)].unique()
        nodes = torch.cat([seeds, neighbours[~torch.isin(neighbours, seeds)]])
        edge_index, _ = pyg.utils.subgraph(nodes, graph.edge_index, relabel_nodes=True, num_nodes=graph.num_nodes)
        return pyg.data.Data(graph.x[nodes], edge_index, y=graph.y[nodes], n_id=nodes, batch_size=len(seeds))

    return DataLoader(list(mask.nonzero()[:, 0]), 25, collate_fn=around)


def test_of_sampled_neighbourhoods_each_seed_counts_once_under_its_own_id():
    graph = communities()
    training, validation, test = (neighbourhoods(graph, graph[f"{stage}_mask"]) for stage in ("train", "val", "test"))
    run = trainer(watch := monitor(), max_epochs=8)
    run.fit(module := OnSeeds(), training, validation)
    checks.assert_figures_are_the_steps(run.test(module, test, verbose=False)[0], "test_acc", "test_loss")
    assert watch.predictor.info["calibration"]["rows"] == 90
    assert [int(row["name"]) for row in run.predict(module, test)] == graph.test_mask.nonzero()[:, 0].tolist()
