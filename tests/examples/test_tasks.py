"""The examples for masks, nodes, text and screening, on tiny made-up data."""

import csv
import json
import re
import runpy
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from transformers import BertConfig, BertModel

from humble_lightning import load_predictor
from tests.helpers import read_csv
from tests.projects.test_hugging_face import TOKENIZER, VOCABULARY, WORDS

EXAMPLES = Path(__file__).parents[2] / "examples"
pytestmark = pytest.mark.slow


@pytest.fixture
def run(monkeypatch, capsys):
    """Runs an example, and returns the figures that it prints."""

    def figures(name, *arguments):
        monkeypatch.syspath_prepend(EXAMPLES)
        monkeypatch.setattr(sys, "argv", [name, *arguments])
        runpy.run_path(str(EXAMPLES / name), run_name="__main__")
        lines = re.findall(r"^(.+: \w+) (\S+) \(", capsys.readouterr().out, re.MULTILINE)
        return {key: float(value) for key, value in lines}

    return figures


def test_nuclei(run):
    random = np.random.default_rng(0)
    masks = (random.random((60, 4, 4)) < 0.3).repeat(4, 1).repeat(4, 2).astype(np.uint8)
    images = (150 * masks[..., None] + random.integers(0, 100, (60, 16, 16, 3))).astype(np.uint8)
    np.savez("cells.npz", images=images, masks=masks)
    figures = run("nuclei.py", "cells.npz", "--epochs", "20")
    assert min(figures["control: dice"], figures["MC dropout: dice"]) > 0.9
    assert [Path(row["mask"]).exists() for row in read_csv("nuclei.csv")] == [True] * 12


def test_cora(run):
    random = np.random.default_rng(0)
    labels = np.arange(300) % 3
    features = random.random((300, 30)) < 0.1 + 0.15 * (np.arange(30) % 3 == labels[:, None])
    edges = np.stack([np.arange(300), (np.arange(300) + 3) % 300])
    splits = dict(zip(("train", "val", "test"), np.split(random.permutation(300), 3), strict=True))
    np.savez("graph.npz", features=features, labels=labels, edges=np.hstack([edges, edges[::-1]]), **splits)
    figures = run("cora.py", "graph.npz", "--epochs", "25")
    assert figures["ensemble + temperature: accuracy"] > 0.8
    assert figures["ensemble + temperature: ece"] < figures["control: ece"] / 2


@pytest.mark.parametrize("data", ["emotions.csv", "entities.json"])
def test_text_adapters(data, run):
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
    BertModel(BertConfig(vocab_size=len(VOCABULARY), initializer_range=0.3, **sizes)).save_pretrained("encoder")
    TOKENIZER.save_pretrained("encoder")
    sentences = [[WORDS[word] for word in row] for row in torch.randint(6, (900, 6)).tolist()]
    splits = {"train": sentences[:700], "val": sentences[700:800], "test": sentences[800:]}
    tagged = {
        split: [{"tokens": words, "tags": ["B" if word == "bad" else "O" for word in words]} for words in rows]
        for split, rows in splits.items()
    }
    Path("entities.json").write_text(json.dumps(tagged))
    with Path("emotions.csv").open("w", newline="") as file:
        rows = [(" ".join(words), "|".join(set(words)), split) for split in splits for words in splits[split]]
        csv.writer(file).writerows([("text", "labels", "split"), *rows])
    figures = run("text_adapters.py", data, "--encoder", "encoder", "--members", "2", "--epochs", "3")
    assert figures["ensemble: accuracy" if data.endswith("json") else "ensemble: auroc"] > (
        0.9 if "json" in data else 0.6
    )
    assert figures["ensemble: nll"] != figures["control: nll"]
    assert Path("adapters.pt").stat().st_size < 100_000


def test_screening(run):
    figures = run("screening.py")
    assert max(figures["first scanner: missed"], figures["recalibrated: missed"]) < 0.1
    assert load_predictor("screener.pt", runpy.run_path(str(EXAMPLES / "screening.py"))["Screener"]()).aims.max_missed
