"""The manual's table of what works with which task. ``python -m tests.conformance.support`` runs it and rewrites it."""

import contextlib
import re
import tempfile
from pathlib import Path

from humble_lightning import PGD, AdaptivePGD, Conformal, Costs, HumbleError, MCDropout
from humble_lightning.conformance import Case, check_method
from tests.conformance.test_methods import METHODS
from tests.helpers import monitor, trainer

PAGE = Path(__file__).parents[2] / "docs/tasks.md"
TASKS = {
    "Classification": Case("classes", "tuples"),
    "Multi-label": Case("labels", "tuples"),
    "Segmentation": Case("classes", "masks"),
    "Tokens": Case("classes", "tokens"),
    "Regression": Case("mean", "tuples"),
    "Classes of graphs": Case("classes", "graphs"),
}
SHIPPED = {type(make()).__name__: make for name, make in METHODS.items() if name != "weight_noise"}
SETTINGS = {
    "max_risk": {"max_risk": 0.3},
    "conformal": {"conformal": 0.9},
    "Conformal(per_class=True)": {"conformal": Conformal(0.8, per_class=True)},
    "max_missed": {"max_missed": 0.2},
    "costs": {"costs": Costs([[0, 1, 1], [5, 0, 1], [1, 1, 0]])},
    "temperature": {"temperature": True},
    'temperature="bias"': {"temperature": "bias"},
    "novelty": {"novelty": True},
    "early_exit": {"early_exit": True},
    'score="boundary_distance"': {"score": "boundary_distance"},
    "PGD, AdaptivePGD": {"attacks": [PGD(0.1, 2), AdaptivePGD(0.1, 2)]},
}
ROWS = [*SHIPPED, *SETTINGS]


def outcome(row, case):
    """Anything but a pass, or a refusal before the first step, is an error."""
    if row in SHIPPED:
        check_method(SHIPPED[row], case)
        return "yes"
    module = case.module()
    run = trainer(MCDropout(3), monitor(calibration=case.loader(64, 2), **SETTINGS[row]), max_epochs=1)
    try:
        run.fit(module, case.loader(32, 0), case.loader(16, 1))
    except HumbleError:
        assert run.global_step == 0
        return "no"
    run.test(module, case.loader(16, 3), verbose=False)
    return "yes"


def line(row):
    return f"| `{row}` | {' | '.join(outcome(row, case) for case in TASKS.values())} |"


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):  # each test saves its results
        lines = [f"| | {' | '.join(TASKS)} |", "|---" * (len(TASKS) + 1) + "|", *map(line, ROWS)]
    table = "\n".join(lines)
    PAGE.write_text(re.sub(r"(?s)(<!-- support -->\n).*?(<!-- end -->)", rf"\1{table}\n\2", PAGE.read_text()))
