import collections
import dataclasses
import types

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.utils.data import DataLoader, TensorDataset, default_collate

from humble_lightning import (
    PGD,
    Adapter,
    AdaptivePGD,
    Batch,
    BoundaryDistance,
    HumbleError,
    Laplace,
    MCDropout,
    calibrate,
    evaluate,
    export_onnx,
)
from humble_lightning.conformance import Case
from tests.helpers import Project, blobs, monitor, trained, trainer

GRAPHS = Case("classes", "graphs")
Named = collections.namedtuple("Named", "image site label")


@dataclasses.dataclass(slots=True)
class Record:
    image: torch.Tensor
    site: torch.Tensor
    label: torch.Tensor


def namespace(image, site, label):
    return types.SimpleNamespace(image=image, site=site, label=label)


@pytest.mark.slow
@pytest.mark.parametrize("kind", [Named, Record, namespace])
@pytest.mark.parametrize("adapter", [None, Adapter(inputs="image", target="label")])
def test_fields_are_found_and_named_in_any_container(kind, adapter):
    class ByName(Project):
        def loss(self, batch):
            return F.cross_entropy(self(batch.image), batch.label)

    def rows(seed):
        x, y = blobs(64, seed)
        return DataLoader(TensorDataset(x, y.roll(1), y), 32, collate_fn=lambda rows: kind(*default_collate(rows)))

    module = ByName(trained())
    logged = trainer(monitor(calibration=rows(2), adapter=adapter)).test(module, rows(3), verbose=False)[0]
    assert logged["test_clean/nll"] == pytest.approx(logged["test_loss"], rel=1e-5)
    assert evaluate(module.net, rows(3))["clean/nll"] == pytest.approx(logged["test_loss"], rel=1e-5)


@pytest.mark.slow
@given(st.permutations(range(8)), st.integers(1, 7))
def test_a_graphs_fingerprint_is_its_own_in_any_batch(order, cut):
    examples = GRAPHS.examples(8, seed=0)

    def fingerprints(rows):
        graphs = GRAPHS.collate([examples[row] for row in rows])
        return Batch.of(graphs, graphs.y).fingerprints().tolist()

    whole = fingerprints(range(8))
    assert len(set(whole)) == 8
    assert fingerprints(order[:cut]) + fingerprints(order[cut:]) == [whole[row] for row in order]


def test_graphs_with_the_same_nodes_and_other_edges_differ():
    def fingerprint(edges):
        inputs = {"x": torch.ones(4, 1), "edge_index": torch.tensor(edges), "batch": torch.zeros(4, dtype=torch.long)}
        return Batch.of(inputs, torch.zeros(1)).fingerprints()

    assert fingerprint([[0, 1, 2], [1, 2, 3]]) != fingerprint([[0, 0, 0], [1, 2, 3]])
    assert fingerprint([[0, 1, 2], [1, 2, 3]]) == fingerprint([[3, 2, 1], [2, 1, 0]])


def test_rows_taken_from_an_uncuttable_batch_are_selected_from_its_outputs():
    graphs = GRAPHS.collate(GRAPHS.examples(6, seed=0))
    batch = Batch.of(graphs, graphs.y).take(slice(1, None)).take(torch.tensor([True, False, False, True, True]))
    assert batch.inputs is graphs
    assert len(batch) == 3
    assert batch.select(torch.arange(6)).tolist() == [1, 4, 5]
    with pytest.raises(HumbleError, match="Only some rows"):
        tuple(batch)


@pytest.fixture(scope="module")
def graph_module():
    torch.manual_seed(0)
    module = GRAPHS.module()
    trainer(max_epochs=10).fit(module, GRAPHS.loader(128, 0, shuffle=True))
    return module


@pytest.mark.slow
@pytest.mark.parametrize("attack", [PGD(0.1, 5), PGD(0.3, 5, norm="l2"), AdaptivePGD(0.1, 3)])
def test_each_graph_is_attacked_as_it_would_be_alone(graph_module, attack):
    predictor = calibrate(graph_module, GRAPHS.loader(64, 2))
    examples = GRAPHS.examples(8, seed=3)
    together = GRAPHS.collate(examples)
    alone = [attack(predictor, one, one.y).x for one in (GRAPHS.collate([example]) for example in examples)]
    attacked = attack(predictor, together, together.y)
    assert torch.allclose(attacked.x, torch.cat(alone), atol=1e-5)
    assert (predictor(attacked).label != together.y).sum() > (predictor(together).label != together.y).sum()


@pytest.mark.slow
@pytest.mark.parametrize("method", [MCDropout, Laplace])
def test_graphs_get_a_guarantee_a_capped_attack_and_a_table(graph_module, method):
    options = {"calibration": GRAPHS.loader(400, 2), "training": GRAPHS.loader(64, 0), "ood": GRAPHS.loader(9, 5)}
    watch = monitor(conformal=0.8, score=BoundaryDistance(steps=3), attacks=[PGD(0.1, 2, rows=21)], **options)
    run = trainer(method(4), watch)
    logged = run.test(graph_module, GRAPHS.loader(400, 3), verbose=False)[0]
    assert logged["test_clean/set_coverage"] == pytest.approx(0.8, abs=0.07)
    assert [watch.results[0].conditions[name]["rows"] for name in ("clean", "pgd", "ood")] == [400, 21, 9]
    graphs = GRAPHS.collate(GRAPHS.examples(20, seed=6))
    unlabelled = dataclasses.replace(graphs, y=None)
    rows = run.predict(graph_module, DataLoader([unlabelled], batch_size=None, collate_fn=lambda batch: batch))
    assert [int(row["label"]) for row in rows] == watch.predictor(graphs).label.tolist()
    with pytest.raises(HumbleError, match="Graphs lack that"):
        export_onnx(watch.predictor, "graphs.onnx")


def test_graphs_that_were_trained_on_are_noticed():
    run = trainer(monitor(calibration=GRAPHS.loader(64, 0)), max_epochs=1)
    run.fit(module := GRAPHS.module(), GRAPHS.loader(64, 0, shuffle=True))
    with pytest.raises(HumbleError, match="100% of the calibration rows are also training rows"):
        run.test(module, GRAPHS.loader(16, 3))


class SequenceFirst(nn.Module):
    def __init__(self):
        super().__init__()
        self.gru = nn.GRU(2, 6)
        self.head = nn.Linear(6, 3)

    def forward(self, x):
        return self.head(F.dropout(self.gru(x)[0], 0.3, self.training)[-1])


def test_a_sequence_first_network_gives_one_answer_for_each_sequence():
    def rows(seed):
        x, y = blobs(30, seed, shape=(4, 2))
        return [(part.transpose(0, 1), labels) for part, labels in zip(x.split(10), y.split(10), strict=True)]

    watch = monitor(calibration=rows(2), attacks=[PGD(0.1, 3)])
    logged = trainer(MCDropout(4), watch).test(Project(SequenceFirst()), DataLoader(rows(3), batch_size=None))[0]
    assert logged["test_pgd/nll"] > logged["test_clean/nll"]
    x = rows(3)[0][0]
    assert torch.allclose(watch.predictor(x[:, 3:4]).probs, watch.predictor(x).probs[3:4], atol=1e-6)


@pytest.mark.parametrize("outputs", [1, 3])
@pytest.mark.parametrize("output", ["logits", "mean"])
@pytest.mark.parametrize("batch_size", [1, 4])
def test_one_row_keeps_its_axis(outputs, output, batch_size):
    class Squeezed(nn.Linear):
        def forward(self, x):
            return super().forward(x).squeeze()

    x, y = blobs(21, 2, classes=max(2, outputs))
    target = y if output == "logits" else x[:, :outputs]
    predictor = calibrate(Squeezed(8, outputs), DataLoader(TensorDataset(x, target), batch_size), output=output)
    for one, many in zip(predictor(x[:1]), predictor(x), strict=True):
        assert one is None or torch.allclose(one.double(), many[:1].double(), atol=1e-5, equal_nan=True)
