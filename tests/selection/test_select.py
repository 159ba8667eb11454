import itertools

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import entropy
from torch import nn
from torch.utils.data import DataLoader, SubsetRandomSampler, TensorDataset

from humble_lightning import HumbleError, MCDropout, Network, NetworkDraws, Predictor, select
from humble_lightning.conformance import CASES
from humble_lightning.selection import batchbald, selecting
from humble_lightning.tasks.classification import Classification
from tests.helpers import monitor, trainer

WAYS = ["coverage", "margin", "bald", "batchbald", "random"]


def disagreeing(draws=6, seed=0):
    weights = 2 * torch.randn(draws, 3, 4, generator=torch.Generator().manual_seed(seed))
    network = Network.of(nn.Sequential(nn.Linear(4, 3, bias=False)))
    return Predictor(NetworkDraws(network, draws, {"0.weight": weights}), Classification())


def greedy_by_joint_entropy(probs, count):
    def information(rows):
        labels = itertools.product(range(3), repeat=len(rows))
        joint = np.array([probs[:, rows, list(each)].prod(1) for each in labels])
        return entropy(joint.mean(1)) - entropy(joint, axis=0).mean()

    chosen = []
    for _ in range(count):
        chosen.append(max(set(range(probs.shape[1])) - set(chosen), key=lambda row: information([*chosen, row])))
    return chosen, information


@pytest.mark.parametrize("seed", range(3))
def test_batchbald_picks_what_greedy_search_does(seed):
    predictor = disagreeing(20, seed)
    pool = torch.randn(50, 4)
    expected, _ = greedy_by_joint_entropy(predictor.draws(pool).double().softmax(2).numpy(), 4)
    assert select(predictor, pool.split(7), 4, "batchbald").tolist() == expected
    assert select(predictor, [pool], 1, "bald").tolist() == expected[:1]


def test_batchbald_loses_little_where_it_samples(monkeypatch):
    predictor = disagreeing(50)
    pool = torch.randn(30, 4) / 2
    expected, information = greedy_by_joint_entropy(predictor.draws(pool).double().softmax(2).numpy(), 6)
    monkeypatch.setattr(batchbald, "COMBINATIONS", 64)
    assert information(select(predictor, [pool], 6, "batchbald").tolist()) > 0.98 * information(expected)


def test_margin_is_between_the_two_likeliest_classes():
    logits = torch.randn(9000, 5)
    top = logits.double().softmax(1).topk(2).values
    assert (
        select(nn.Identity(), logits.split(500), 9, "margin").tolist() == (top[:, 0] - top[:, 1]).argsort()[:9].tolist()
    )


def test_coverage_spreads_over_the_doubtful_clusters_that_have_no_label():
    network = nn.Sequential(nn.Linear(5, 2, bias=False))
    network[0].weight.data = torch.tensor([[0, 0, 0, 0.1, 9], [0, 0, 0, 0, 0.0]])
    cluster = torch.arange(500) // 100
    pool = torch.eye(5)[cluster] + 0.01 * torch.randn(500, 5)
    assert sorted(cluster[select(network, [pool], 3, labelled=[0])].tolist()) == [1, 2, 3]


@pytest.mark.parametrize("by", WAYS)
def test_rounds_name_the_original_rows_and_none_twice(by):
    pool = TensorDataset(torch.randn(15, 4))
    chosen = []
    for _ in range(3):
        remaining = SubsetRandomSampler([row for row in range(15) if row not in chosen])
        picks = select(disagreeing(), DataLoader(pool, 4, sampler=remaining), 5, by).tolist()
        if by not in ("coverage", "random"):
            assert picks == select(disagreeing(), DataLoader(pool, 4, shuffle=True), 5, by, labelled=chosen).tolist()
        chosen += picks
    assert sorted(chosen) == list(range(15))


@given(st.lists(st.integers(0, 5), min_size=7, max_size=30), st.sampled_from(WAYS), st.integers(1, 6))
def test_copies_come_only_when_nothing_else_is_left(kinds, by, count):
    points = torch.randn(6, 4, generator=torch.Generator().manual_seed(0))
    chosen = select(disagreeing(), points[kinds].split(4), count, by, labelled=[0]).tolist()
    assert len(set(chosen) - {0}) == count
    assert len({kinds[row] for row in chosen} - {kinds[0]}) == min(count, len(set(kinds)) - 1)


@pytest.mark.slow
@pytest.mark.parametrize("by", ["coverage", "margin", "random"])
def test_a_long_stream_is_never_held(by, monkeypatch):
    sizes = []
    ranked = selecting._ranked
    monkeypatch.setattr(selecting, "_ranked", lambda *args: sizes.append(len((rows := ranked(*args))["index"])) or rows)
    chosen = select(disagreeing(), (torch.randn(1000, 4) for _ in range(60)), 50, by)
    assert max(sizes) <= 10_000
    assert 15_000 < chosen.float().mean() < 45_000


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES[::3], ids=str)
def test_every_task_and_kind_of_batch_is_served(case):
    watch = monitor(calibration=case.loader(16, 2))
    trainer(MCDropout(4), watch).test(case.module(), case.loader(16, 3), verbose=False)
    for by in ("coverage", "margin", "bald", "random"):
        chosen = select(watch.predictor, case.loader(40, 4), 38, by, labelled=[3, 20])
        assert sorted([3, 20, *chosen.tolist()]) == list(range(40))


@pytest.mark.parametrize(("count", "by", "cause"), [(5, "margin", "has 3 usable"), (1, "bald", "several draws")])
def test_what_cannot_be_served_is_refused(count, by, cause):
    with pytest.raises(HumbleError, match=cause):
        select(nn.Identity(), [torch.tensor([[1.0, 0], [2, 0], [3, 0], [torch.nan, 0]])], count, by)
