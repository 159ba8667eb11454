import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[2] / "examples"
pytestmark = pytest.mark.slow


def run(name):
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    done = subprocess.run([sys.executable, EXAMPLES / name], capture_output=True, text=True, env=environment)
    assert done.returncode == 0, done.stderr
    return done.stdout


def clean():
    summary = json.loads(next(Path().rglob("results.json")).read_text())
    return {name: metric["value"] for name, metric in summary["conditions"]["clean"]["metrics"].items()}


def test_plugging_in_and_deploying():
    run("plug_in.py")
    assert clean()["risk"] < 0.02
    assert clean()["deferral"] == pytest.approx(0.25, abs=0.1)
    output = run("deploy.py")
    assert output.startswith("labels [1,")
    assert output.endswith("True]\n")


def test_no_retraining():
    assert run("no_retraining.py").endswith("guaranteed True\n")
    assert clean()["set_coverage"] > 0.88
