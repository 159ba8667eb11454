"""``humble select``: a table of the inputs to label next."""

from collections.abc import Sequence
from typing import Any

import torch
from jsonargparse import ArgumentParser
from torch import nn

from humble_lightning.cli import COMMANDS
from humble_lightning.cli.configs import with_public_names
from humble_lightning.data.unlabelled import unlabelled
from humble_lightning.deployment.predictor_file import load_predictor
from humble_lightning.deployment.table import Table
from humble_lightning.files import claimed, writable
from humble_lightning.selection import select
from humble_lightning.trainer.annotations import lenient_annotations


@lenient_annotations()
def main(command: str, arguments: Sequence[str]) -> None:
    """Writes each chosen row's index in the pool and any name, the most useful first."""
    parser = ArgumentParser(prog="humble select", description=COMMANDS[command].purpose)
    parser.add_argument("--predictor", required=True, help="The predictor.pt that testing saved.")
    parser.add_argument("--inputs", required=True, help="The pool: a folder of images, an .npz or a CSV file.")
    parser.add_argument("--count", type=int, required=True, help="How many rows to choose.")
    parser.add_argument("--by", default="coverage", help="coverage, margin, bald, batchbald or random.")
    parser.add_argument("--labelled", type=list[int], default=[], help="Indices in the pool that have a label.")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--output", default="to_label.csv", help="Numbered if it exists.")
    parser.add_argument("--decimal", choices=(".", ","), help="Of a CSV file whose numbers leave it open.")
    parser.add_argument("--encoding", default="utf-8", help="Of a CSV file.")
    parser.add_subclass_arguments(nn.Module, "model", required=False, help="Your own module, if it was made from one.")
    options = parser.instantiate(parser.parse_args([with_public_names(argument) for argument in arguments]))

    writable(options.output)
    predictor = load_predictor(options.predictor, options.get("model"))
    predictor.to(torch.accelerator.current_accelerator(check_available=True) or "cpu")
    pool = unlabelled(
        options.inputs, predictor.info.get("input_format"), decimal=options.decimal, encoding=options.encoding
    )
    chosen = select(predictor, pool, options.count, options.by, labelled=options.labelled, seed=options.seed)
    columns: dict[str, Any] = {"pool_index": chosen}
    dataset: Any = pool.dataset
    parts = (dataset.batch(rows) for rows in chosen.split(pool.batch_size or 1))
    if names := [name for part in parts for name in part.get("name", ())]:
        columns["name"] = names
    table = Table({"index": torch.arange(len(chosen))} | columns)
    with claimed(options.output) as path:
        table.write_csv(path)
    print(f"{len(chosen)} rows to label: {path}")
