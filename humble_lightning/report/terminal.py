"""The first screen of the report, in a terminal."""

from collections.abc import Sequence

from rich.console import Console
from rich.text import Text

from humble_lightning.evaluation.results import Results
from humble_lightning.report.answer import Line, answer, findings
from humble_lightning.report.tables import sections
from humble_lightning.report.verdicts import study_answer

#: Beside those that say where the report and the dashboard are.
MOST_LINES = 8


def print_answer(runs: Sequence[Results], console: Console) -> None:
    """Prints what one run shows, or which of several is best, and what the checks found."""
    lines = study_answer(sections(runs)) if len(runs) > 1 else []
    if lines:
        lines += [Line(results.name, finding) for results in runs for finding in findings(results)]
    else:
        lines = [*answer(runs[0]), *(Line("Finding", finding) for finding in findings(runs[0]))]
    if len(lines) > MOST_LINES:
        lines[MOST_LINES - 1 :] = [Line("More", f"The report has {len(lines) - MOST_LINES + 1} more.")]
    for topic, text in lines:
        console.print(Text.assemble((f"{topic}: ", "bold"), text), soft_wrap=True)
