import itertools
import re
import runpy
import sys
from pathlib import Path

import numpy as np
import pytest

EXAMPLES = Path(__file__).parents[2] / "examples"
pytestmark = pytest.mark.slow


def chains(count):
    """Distinct molecules, each as its SMILES and its atoms."""
    every = [atoms for length in (4, 5, 6) for atoms in itertools.product(("C", "N", "C(F)"), repeat=length)]
    chosen = [every[number] for number in np.random.default_rng(0).permutation(len(every))[:count]]
    return [(f"O{''.join(atoms)}Cl", atoms) for atoms in chosen]


@pytest.fixture
def run(monkeypatch, capsys):
    """Runs an example on these lines of a CSV file, and returns the figures that it prints."""

    def run(name, lines, epochs):
        Path("data.csv").write_text("\n".join(lines))
        monkeypatch.setattr(sys, "argv", [name, "data.csv", "--epochs", str(epochs), "--members", "2"])
        runpy.run_path(str(EXAMPLES / name))["main"]()
        found = re.findall(r"^(Plain|Ensemble)\D* (\w+) +(-?[\d.]+) \(", capsys.readouterr().out, re.MULTILINE)
        return {(model, metric): float(value) for model, metric, value in found}

    return run


def test_solubility_is_learnt_and_its_intervals_cover(run):
    random = np.random.default_rng(1)
    rows = [(smiles, atoms.count("N") - atoms.count("C(F)") + 0.1 * random.normal()) for smiles, atoms in chains(300)]
    lines = ["smiles,measured log solubility in mols per litre", *(f"{smiles} ,{value}" for smiles, value in rows)]
    figures = run("esol_graphs.py", lines, 6)
    for model in ("Plain", "Ensemble"):
        assert figures[model, "rmse"] < 0.25 * np.std([value for _, value in rows])
        assert figures[model, "interval_coverage"] > 0.7
    assert figures["Plain", "rmse"] != figures["Ensemble", "rmse"]


def test_assays_are_learnt_despite_missing_labels_and_a_bad_molecule(run):
    random = np.random.default_rng(1)
    lines = ["amine,fluoride,mol_id,smiles", "1,0,bad,C(C)(C)(C)(C)C"]
    for number, (smiles, atoms) in enumerate(chains(300)):
        labels = [str(int(atoms.count(atom) > 1)) if random.random() > 0.2 else "" for atom in ("N", "C(F)")]
        lines.append(",".join([*labels, str(number), smiles]))
    figures = run("tox21.py", lines, 5)
    assert figures["Plain", "auroc"] > 0.9
    assert figures["Ensemble", "auroc"] > 0.9
    assert figures["Plain", "nll"] != figures["Ensemble", "nll"]
