"""The range outside which a table's cell is taken for a mistake, such as -999 or a lost thousands separator."""

import numpy as np

#: Finite, so that JSON can hold it.
UNLIMITED = float(np.finfo(np.float32).max)
#: A limit lies this many times as far beyond the most extreme value as that lies beyond the middle.
MARGIN = 3
#: A column's upper tail is unknown if fewer rows than this differ from its median.
FEWEST_VARYING_ROWS = 30


def column_limits(values: np.ndarray) -> tuple[float, float]:
    """Returns the lowest and highest plausible value of a column, given its training rows of shape ``(rows,)``.

    Each side has its own margin, so a heavy tail widens only its own. The middle is the median of the distinct
    values, which leaves a margin on both sides of a column that is mostly zero.
    """
    values = values.astype(np.float64)
    distinct = np.unique(values)
    lowest = distinct[0]
    highest = distinct[-1]
    if np.count_nonzero(values != np.median(values)) < FEWEST_VARYING_ROWS:
        low = -UNLIMITED if lowest < 0 else -MARGIN * max(highest, 1)
        return max(float(low), -UNLIMITED), UNLIMITED
    middle = np.median(distinct)
    low = lowest - MARGIN * (middle - lowest)
    high = highest + MARGIN * (highest - middle)
    return max(float(low), -UNLIMITED), min(float(high), UNLIMITED)
