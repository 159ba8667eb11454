"""The conformance suite, on a device."""

import pytest

from humble_lightning.conformance import CASES, check_method, check_setup
from tests.conformance.test_methods import METHODS
from tests.conformance.test_setups import DEFAULTS

#: Those that copy, move or convert weights.
SETUPS = ["bf16_true", "64_true", "best_checkpoint", "parametrized"]
#: The simulated device has no autocast, and cannot take over a CPU tensor's data as these do.
ON_CUDA_ALONE = ["16_mixed", "bf16_mixed", "weight_averaging", "pruning", "lazy_layers"]


@pytest.mark.parametrize("case", CASES, ids=str)
@pytest.mark.parametrize("method", METHODS)
def test_the_contract_holds(method, case, accelerator):
    check_method(METHODS[method], case, accelerator)


@pytest.mark.parametrize("setup", SETUPS)
@pytest.mark.parametrize("method", DEFAULTS)
def test_a_way_of_training_works(method, setup, accelerator):
    assert check_setup(DEFAULTS[method], setup, accelerator) is None


@pytest.mark.only_on("cuda")
@pytest.mark.parametrize("setup", ON_CUDA_ALONE)
@pytest.mark.parametrize("method", DEFAULTS)
def test_a_way_of_training_works_on_cuda(method, setup):
    assert check_setup(DEFAULTS[method], setup, "cuda") is None
