import importlib

import pytest


@pytest.fixture(autouse=True)
def accelerator(request):
    name = request.config.getoption("accelerator")
    if (only := request.node.get_closest_marker("only_on")) and only.args != (name,):
        pytest.skip(f"needs {only.args[0]}")
    if name == "sim":
        request.getfixturevalue("simulated")
    return name


@pytest.fixture(scope="session")
def simulated():
    return importlib.import_module("tests.devices.simulated")
