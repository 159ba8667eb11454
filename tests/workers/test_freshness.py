import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn
from torchvision.models import resnet18

from humble_lightning import DeepEnsemble
from humble_lightning.workers.freshness import fresh_layers
from humble_lightning.workers.reinit import Reset
from tests.helpers import Data, Project, mlp, trained, trainer


def fresh(module):
    return fresh_layers(dict(module.named_modules()))


def with_weights(module):
    return [name for name, layer in module.named_modules() if list(layer.parameters(recurse=False))]


def normal(module):
    for weight in module.parameters():
        nn.init.normal_(weight, std=0.5) if weight.ndim > 1 else nn.init.zeros_(weight)
    return module


@pytest.mark.parametrize(
    "make",
    [
        lambda: mlp(norm=True),
        lambda: normal(nn.Sequential(nn.Linear(8, 64), nn.Linear(64, 3, bias=False))),
        lambda: nn.ModuleList([nn.Embedding(50, 16, padding_idx=0), nn.LSTM(16, 16, 2), nn.Linear(16, 3)]),
        lambda: nn.TransformerEncoderLayer(32, 2, 64),
        resnet18,
    ],
)
def test_new_networks_are_fresh_whatever_their_scheme(make):
    module = make()
    assert fresh(module) == with_weights(module)


@pytest.mark.parametrize("seed", range(5))
def test_trained_layers_are_told_from_new_ones_beside_them(seed):
    torch.manual_seed(seed)
    body = trained(mlp(norm=True), seed)
    assert fresh(nn.Sequential(body, nn.Linear(3, 8), nn.Linear(8, 3))) == ["1", "2"]


def test_word_vectors_are_kept_under_a_new_network():
    vectors = torch.randn(200, 3) @ torch.randn(3, 32) + torch.randn(200, 32)
    assert fresh(nn.Sequential(nn.Embedding.from_pretrained(vectors, freeze=False), nn.Linear(32, 3))) == ["1"]


@pytest.mark.slow
@pytest.mark.parametrize("reinit", ["auto", "all"])
def test_members_of_a_new_network_are_other_draws_of_its_own_scheme(reinit):
    net = normal(mlp())
    trainer(ensemble := DeepEnsemble(2, reinit=reinit), max_epochs=1).fit(Project(net, lr=0.0), datamodule=Data())
    member = ensemble.states[1]["state_dict"]
    for name in ("0.weight", "3.weight"):
        theirs = member[f"net.{name}"].flatten()
        own = net.state_dict()[name].flatten()
        assert torch.equal(theirs.sort().values, own.sort().values)
        assert (theirs == own).float().mean() < 0.1
    assert not member["net.0.bias"].any()


@pytest.mark.slow
def test_a_members_loader_workers_find_a_data_set_of_the_main_script():
    Path("train.py").write_text("""
from torch.utils.data import DataLoader, Dataset
from humble_lightning import DeepEnsemble
from tests.helpers import Project, blobs, trainer

class Rows(Dataset):
    def __len__(self):
        return 32

    def __getitem__(self, index):
        return [part[0] for part in blobs(1, index)]

if __name__ == "__main__":
    trainer(ensemble := DeepEnsemble(2), max_epochs=1).fit(Project(), DataLoader(Rows(), 8, num_workers=1))
    print(ensemble.states[1]["global_step"])
""")
    root = Path(__file__).parents[2]
    program = f"import runpy, sys; sys.path.insert(0, {str(root)!r}); runpy.run_path('train.py', run_name='__main__')"
    assert subprocess.check_output([sys.executable, "-c", program], text=True).split()[-1] == "4"


def test_a_renewed_last_layer_keeps_the_bias_that_the_user_set():
    net = nn.Sequential(nn.Linear(8, 3))
    net[0].bias.data = torch.tensor([-4.0, -3.0, 0.0])
    weight = net[0].weight.clone()
    Reset(["0"]).apply(net)
    assert net[0].bias.tolist() == [-4, -3, 0]
    assert not torch.equal(net[0].weight, weight)
