import pytest

from tests.conformance.support import PAGE, ROWS, line


@pytest.mark.slow
@pytest.mark.parametrize("row", ROWS)
def test_the_table_of_tasks_says_what_happens(row):
    assert line(row) in PAGE.read_text().splitlines()
