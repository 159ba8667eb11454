"""The conformance suite, on a device."""

import pytest

from humble_lightning.conformance import CASES, check_method, check_setup
from tests.conformance.test_methods import METHODS
from tests.conformance.test_setups import DEFAULTS

#: Those that copy, move, convert or make weights.
SETUPS = ["bf16_true", "64_true", "weight_averaging", "pruning", "best_checkpoint", "lazy_layers", "parametrized"]


@pytest.mark.parametrize("case", CASES, ids=str)
@pytest.mark.parametrize("method", METHODS)
def test_the_contract_holds(method, case, accelerator):
    check_method(METHODS[method], case, accelerator)


@pytest.mark.parametrize("setup", SETUPS)
@pytest.mark.parametrize("method", DEFAULTS)
def test_a_way_of_training_works(method, setup, accelerator):
    assert check_setup(DEFAULTS[method], setup, accelerator) is None


@pytest.mark.only_on("cuda")
@pytest.mark.parametrize("setup", ["16_mixed", "bf16_mixed"])
@pytest.mark.parametrize("method", DEFAULTS)
def test_mixed_precision_works(method, setup):
    assert check_setup(DEFAULTS[method], setup, "cuda") is None
