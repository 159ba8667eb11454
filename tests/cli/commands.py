"""Runs ``humble`` in the test's own process and folder."""

import json
from pathlib import Path

from humble_lightning.cli import main

QUICK = "--trainer.enable_progress_bar false --trainer.accelerator cpu --monitor.report false"


def humble(line):
    main(f"{line} {QUICK}".split())


def newest(pattern):
    return max(Path().rglob(pattern), key=lambda path: path.stat().st_mtime_ns)


def summary():
    return json.loads(newest("results.json").read_text())
