import pytest
import torch
from lightning.pytorch.strategies import FSDPStrategy
from torch import nn

from humble_lightning import DeepEnsemble, HumbleError
from humble_lightning.workers.placement import hosted, member_seeds
from humble_lightning.workers.reinit import Reset
from tests.helpers import Project, trainer

GPUS = [torch.device("cuda", index) for index in range(4)]


@pytest.mark.parametrize(("members", "ranks"), [(5, 1), (5, 2), (3, 4), (9, 4)])
def test_each_member_has_one_host_and_stays_on_its_hosts_device(members, ranks):
    hosts = [hosted(members, rank, ranks, GPUS[rank]) for rank in range(ranks)]
    assert sorted(member for host in hosts for member in host) == list(range(1, members))
    assert all(set(host.values()) <= {GPUS[rank]} for rank, host in enumerate(hosts))
    assert max(map(len, hosts)) - min(map(len, hosts)) <= 1


def test_granted_devices_are_shared_out_and_others_refused():
    assert hosted(5, 0, 1, GPUS[1], GPUS[1::2]) == {1: GPUS[3], 2: GPUS[1], 3: GPUS[3], 4: GPUS[1]}
    with pytest.raises(HumbleError, match="cuda:99"):
        DeepEnsemble(devices=[99])


def test_neighbouring_runs_share_no_seed():
    assert len({seed for run in range(20) for seed in member_seeds(run, 5)}) == 100


def test_sharded_strategies_are_refused():
    run = trainer()
    run._accelerator_connector.strategy = FSDPStrategy()  # a Trainer takes it only on a GPU
    with pytest.raises(HumbleError, match="FSDPStrategy"):
        DeepEnsemble().setup(run, Project(), "fit")


def test_a_full_reset_reaches_attention_bare_and_normed_weights():
    net = nn.ModuleList([nn.MultiheadAttention(4, 2), nn.utils.parametrizations.weight_norm(nn.Linear(4, 4))])
    net.position = nn.Parameter(torch.randn(9))
    before = {name: weight.clone() for name, weight in net.named_parameters() if weight.any()}
    Reset([""]).apply(net)
    assert not [name for name, weight in before.items() if torch.equal(weight, net.get_parameter(name))]
