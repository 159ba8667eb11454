import logging

import pytest
import torch
from hypothesis import settings

settings.register_profile("quick", max_examples=30, derandomize=True, deadline=None, database=None)
settings.load_profile("quick")
torch.set_num_threads(1)
logging.getLogger("lightning.pytorch.accelerators.cuda").setLevel(logging.ERROR)


@pytest.fixture(autouse=True)
def _own_folder_and_seed(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)


def pytest_addoption(parser):
    parser.addoption("--accelerator", help="Runs tests/devices on it: cuda, or sim for a simulated device.")


def pytest_ignore_collect(collection_path, config):
    """The simulated device changes torch for the whole process, so those tests run apart."""
    return True if collection_path.name == "devices" and not config.getoption("accelerator") else None
