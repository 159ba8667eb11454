"""The checks that every method passes: on every task and kind of batch, and under every way of training."""

from humble_lightning.conformance.cases import CASES, Case
from humble_lightning.conformance.checks import check_method
from humble_lightning.conformance.setups import SETUPS, check_setup

__all__ = ["CASES", "SETUPS", "Case", "check_method", "check_setup"]
