"""The checks that every method passes, on every task and kind of batch. Run them on your own::

@pytest.mark.parametrize("case", CASES, ids=str)
def test_my_method(case):
    check_method(MyMethod, case)
"""

from humble_lightning.conformance.cases import CASES, Case
from humble_lightning.conformance.checks import check_method

__all__ = ["CASES", "Case", "check_method"]
