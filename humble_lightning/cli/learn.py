"""``humble learn``: active learning on rows whose labels are known, beside random choice."""

import functools
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from jsonargparse import ArgumentParser
from torch.utils.data import DataLoader, IterableDataset, Subset

from humble_lightning.cli import COMMANDS
from humble_lightning.cli.runs import Run
from humble_lightning.core.digests import digest
from humble_lightning.data.splits import Splits
from humble_lightning.errors import HumbleError, check_choice, check_count
from humble_lightning.evaluation.results import Results, write_json
from humble_lightning.files import atomic, check_version, local
from humble_lightning.report.figures import as_png, learning
from humble_lightning.report.page import write_report
from humble_lightning.selection import select
from humble_lightning.selection.strategy import Strategy
from humble_lightning.trainer.sources import Sources

VERSION = 1
STATE = "learning.json"
#: Each round fits from the start and tests its last weights.
FIT_OPTIONS = ("--trainer.enable_checkpointing=false", "--trainer.enable_model_summary=false", "--monitor.report=false")


def main(command: str, arguments: Sequence[str]) -> None:
    """Runs the rounds that its output does not hold yet, and draws the curves."""
    options, fit_arguments = _parse(arguments)
    folder = local(options.output)
    template = Run("fit", [*FIT_OPTIONS, *fit_arguments])
    template.build()
    pool = _pool(template.datamodule)
    if (needed := options.start + options.count * options.rounds) > len(pool.dataset):
        raise HumbleError(f"These rounds need {needed} training rows, and there are {len(pool.dataset)}.")
    data = template.datamodule
    rows = [data.content.keys, data.rows["train"]] if isinstance(data, Splits) else len(pool.dataset)
    state = _read_state(folder / STATE, digest([template.plain_settings(), options.start, options.count, rows]))
    generator = torch.Generator().manual_seed(template.settings.seed_everything or 0)
    first = torch.randperm(len(pool.dataset), generator=generator)[: options.start].tolist()

    for by in dict.fromkeys((options.by, "random")):
        rounds = state["curves"].setdefault(by, [])
        while len(rounds) <= options.rounds:
            labelled = [*first, *(index for each in rounds for index in each["chosen"])]
            run = _fit_and_test(fit_arguments, labelled, folder / by / str(len(labelled)))
            predictor = run.monitor.predictor
            batches = Sources(run.trainer).transferred(pool)
            chosen = select(predictor, batches, options.count, by, labelled=labelled, seed=len(rounds) + first[0])
            metric = state["metric"] = predictor.task.ungated[0]
            estimate = run.monitor.results[0].estimate("clean", metric)
            rounds.append({"labels": len(labelled), "chosen": chosen.tolist()} | estimate._asdict())
            write_json(folder / STATE, state)
            print(f"{by}, {len(labelled)} labels: {metric} {estimate.value:.4f}", flush=True)
    last = Results.load(folder / options.by / str(state["curves"][options.by][-1]["labels"]) / "results.json")
    last.summary["learning"] = {name: state[name] for name in ("curves", "metric")}
    curves = learning(last)
    assert curves is not None
    with atomic(folder / "learning.png") as scratch:
        scratch.write_bytes(as_png(curves))
    write_report(last, folder / "report.html", f"The last round of choosing by {options.by}")
    print(f"The curves: {folder / 'learning.png'}, and in {folder / 'report.html'}")


def _parse(arguments: Sequence[str]) -> tuple[Any, list[str]]:
    """Its own options, and the rest."""
    epilog = "All other options are those of `humble fit`."
    parser = ArgumentParser(prog="humble learn", description=COMMANDS["learn"].purpose, epilog=epilog)
    parser.add_argument("--start", type=int, default=20, help="How many random rows have a label at first.")
    parser.add_argument("--count", type=int, default=10, help="How many each round adds.")
    parser.add_argument("--rounds", type=int, default=8)
    parser.add_argument("--by", default="coverage", help="coverage, margin, bald or batchbald.")
    parser.add_argument("--output", default="runs/learn", help="A folder. Run the command again to resume.")
    own = []
    rest: list[str] = []
    remaining = iter(arguments)
    for argument in remaining:
        name, equals, _ = argument.partition("=")
        if name in ("--start", "--count", "--rounds", "--by", "--output"):
            own += [argument] if equals else [argument, next(remaining, "")]
        else:
            (own if name in ("-h", "--help") else rest).append(argument)
    options = parser.parse_args(own)
    check_count("start", options.start, 2)
    check_count("count", options.count)
    check_count("rounds", options.rounds)
    check_choice("by", options.by, Strategy.by_name)
    return options, rest


def _read_state(path: Path, settings: str) -> dict[str, Any]:
    if not path.exists():
        return {"version": VERSION, "settings": settings, "curves": {}}
    try:
        state = dict(json.loads(path.read_bytes()))
    except ValueError, TypeError:
        raise HumbleError(f"{path} is damaged. Choose another --output.") from None
    check_version(str(path), state.get("version"), VERSION)
    if state["settings"] != settings:
        raise HumbleError(f"{path} is of other settings or data. Choose another --output.")
    return state


def _pool(datamodule: Any) -> Any:
    """All training rows in their order, and without augmentation where that can be left out."""
    if datamodule is None:
        raise HumbleError("There is no data. Pass --data or a config such as --config digits.")
    datamodule.prepare_data()
    datamodule.setup("fit")
    if isinstance(datamodule, Splits):
        return datamodule.pool_dataloader()
    loader = datamodule.train_dataloader()
    if not isinstance(loader, DataLoader) or isinstance(loader.dataset, IterableDataset) or not loader.batch_size:
        raise HumbleError("The pool must be one DataLoader with a batch size, on a data set that can be indexed.")
    return DataLoader(loader.dataset, loader.batch_size, collate_fn=loader.collate_fn, num_workers=loader.num_workers)


def _fit_and_test(arguments: Sequence[str], labelled: list[int], folder: Path) -> Run:
    run = Run("fit", [*FIT_OPTIONS, *arguments])
    run.log_folder = folder
    run.build()
    whole = run.datamodule.train_dataloader
    run.datamodule.train_dataloader = functools.partial(_only, whole, labelled)
    run.launch()
    run.trainer.test(run.model, datamodule=run.datamodule, verbose=False)
    run.monitor.results[0].save(folder)  # in one known place, however often the round was begun
    return run


def _only(train_dataloader: Any, rows: list[int]) -> DataLoader:
    """A last batch that is not full is left out, as it would weigh too much among so few."""
    loader = train_dataloader()
    size = min(len(rows), loader.batch_size)
    return DataLoader(Subset(loader.dataset, rows), size, shuffle=True, collate_fn=loader.collate_fn, drop_last=True)
