"""The manual's pages, and the code blocks in them."""

import re
import textwrap
from pathlib import Path

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return [textwrap.dedent(text) for text in re.findall(rf"(?s)```{language}\n(.*?) *```", page.read_text())]
