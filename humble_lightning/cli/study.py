"""``humble study``. Each result lies in a folder named for all that decides it, so none is stale or overwritten."""

import argparse
import functools
import hashlib
import inspect
import logging
import shutil
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lightning.pytorch.loggers import TensorBoardLogger
from rich.console import Console

from humble_lightning import __version__
from humble_lightning.attacks import TransferPGD
from humble_lightning.cli import configs
from humble_lightning.cli.runs import Run
from humble_lightning.cli.study_file import Entry, read_study, with_checkpoints
from humble_lightning.core.digests import digest
from humble_lightning.errors import HumbleError
from humble_lightning.evaluation.results import SUMMARY, Results
from humble_lightning.files import atomic, writable
from humble_lightning.report.page import write_report
from humble_lightning.report.tables import print_results

FINAL = "final.ckpt"


@dataclass
class Job:
    entry: Entry
    fit: Run | None
    checkpoint: Path
    test_arguments: list[str]
    test_folder: Path


def main(command: str, arguments: Sequence[str]) -> None:
    parser = argparse.ArgumentParser(
        "humble study",
        description="Run a list of fits and tests. Run it again to go on where it stopped. Any further options, such "
        "as --trainer.max_epochs 3, go to every fit and test.",
        allow_abbrev=False,
    )
    parser.add_argument("study", help="A YAML file, or the name of a shipped study such as demo.")
    parser.add_argument("--output", type=Path, help="The folder for everything that it writes.")
    parser.add_argument("--seed", type=int, help="What each run's seed derives from.")
    parser.add_argument("--only", action="append", metavar="NAME", help="Just this run. May be repeated.")
    options, overrides = parser.parse_known_args(arguments)
    study = read_study(options.study, overrides, options.seed)
    output = (options.output or study.output).expanduser().resolve()
    console = Console(markup=False, highlight=False)
    with _quiet():
        jobs = plan(study.entries, output)
        if unknown := set(options.only or ()) - {job.entry.name for job in jobs}:
            raise HumbleError(f"The study has no run named {unknown.pop()!r}.")
        jobs = [job for job in jobs if job.entry.name in (options.only or [job.entry.name])]
        writable(output / "report.html")
        # All fits come first, since any test may need any run's checkpoint.
        for job in jobs:
            if job.fit is not None:
                _step(console, f"Fit {job.entry.name}", job.checkpoint.exists(), _fit, job)
        for job in jobs:
            _step(console, f"Test {job.entry.name}", bool(_result_files(job)), _test, job, output)
    runs = [Results.load(file) for job in jobs for file in _result_files(job)]
    report = output / f"report-{digest([study.title, [job.test_folder.name for job in jobs]])[:8]}.html"
    write_report(runs, report, study.title)
    print_results(runs, console)
    for results in runs:
        for warning in results.warnings:
            console.print(f"{results.name}: {warning}")
    console.print(f"Report: {report}\nDashboard: {_tensorboard()} --logdir {output}", soft_wrap=True)


def plan(entries: Sequence[Entry], output: Path) -> list[Job]:
    """Parses every run before any starts, so that a bad setting in the last costs no training."""
    fits: dict[str, Run] = {}
    checkpoints: dict[str, Path] = {}
    jobs = []
    for entry in entries:
        with _naming(entry):
            if entry.fit_of is None:
                fits[entry.name] = Run("fit", with_checkpoints(entry.arguments["fit"], checkpoints))
                fits[entry.name].check()
                settings = fits[entry.name].plain_settings()
                settings["monitor"] = {key: settings["monitor"][key] for key in ("adapter", "output")}
                checkpoints[entry.name] = output / entry.folder / f"fit-{_key(settings, output)}" / FINAL
    for entry in entries:
        with _naming(entry):
            fitted = entry.fit_of or entry.name
            arguments = [
                *with_checkpoints(entry.arguments["test"], checkpoints),
                *configs.as_config({"monitor": {"name": entry.name}}),
            ]
            inherited = configs.for_testing(configs.portable(fits[fitted].plain_settings()))
            test = Run("test", [*configs.as_config(inherited), *arguments])
            test.check()
            folder = (
                output / entry.folder / f"test-{_key([checkpoints[fitted].parent.name, test.plain_settings()], output)}"
            )
            jobs.append(Job(entry, fits.get(entry.name), checkpoints[fitted], arguments, folder))
    return jobs


def _fit(job: Job) -> None:
    assert job.fit is not None
    run, folder = job.fit, job.checkpoint.parent
    if saved := sorted(folder.rglob("*.ckpt"), key=lambda path: path.stat().st_mtime_ns):
        run.settings.ckpt_path = str(saved[-1])
    _log_to(run, folder)
    run.execute()
    saver: Any = run.trainer.checkpoint_callback
    if getattr(saver, "monitor", None) and saver.best_model_path:
        with atomic(job.checkpoint) as scratch:
            shutil.copyfile(saver.best_model_path, scratch)
    else:
        run.trainer.save_checkpoint(job.checkpoint, weights_only=False)
        shutil.rmtree(folder / "checkpoints", ignore_errors=True)  # the same weights again
    job.fit = None


def _test(job: Job, output: Path) -> None:
    if not job.checkpoint.exists():
        raise HumbleError(f"{job.entry.name} tests the fit of {job.entry.fit_of}, which has not run.")
    run = Run("test", ["--ckpt_path", str(job.checkpoint), *job.test_arguments])
    _log_to(run, job.test_folder)
    run.build()
    for attack in run.monitor.attacks:
        if isinstance(attack, TransferPGD):
            attack.cache = attack.cache or output / "attacks"
    # The results count as done only once all their files and figures are.
    run.monitor.output_dir = job.test_folder / "unfinished"
    shutil.rmtree(run.monitor.output_dir, ignore_errors=True)
    run.launch()
    run.monitor.output_dir.rename(job.test_folder / "uncertainty")


def _result_files(job: Job) -> list[Path]:
    return sorted((job.test_folder / "uncertainty").rglob(SUMMARY))


def _log_to(run: Run, folder: Path) -> None:
    trainer = run.settings.trainer
    if trainer.devices not in (1, "1") and not (isinstance(trainer.devices, list) and len(trainer.devices) == 1):
        raise HumbleError("A study runs in one process. To use several GPUs, give DeepEnsemble its devices.")
    trainer.default_root_dir, trainer.enable_model_summary = str(folder), False
    run.logger = TensorBoardLogger(folder, name="", version="", default_hp_metric=False)


def _step(console: Console, title: str, done: bool, action: Any, job: Job, *arguments: Any) -> None:
    if done:
        return console.print(f"{title}: done before", style="dim")
    console.print(title, style="bold")
    start = time.perf_counter()
    with _naming(job.entry):
        action(job, *arguments)
    console.print(f"{title}: {time.perf_counter() - start:.0f} s", style="dim")


def _key(settings: Any, output: Path) -> str:
    """Of the settings, the files that they name, and the code of the user's own classes."""
    own = [
        configs.resolve(name)
        for name in configs.class_paths(settings)
        if not name.startswith(("humble_", "lightning.", "torch."))
    ]
    code = [Path(file).read_bytes().hex() for kind in own if (file := inspect.getsourcefile(kind))]
    return digest([__version__, settings, list(_file_states(settings, output)), code])[:8]


def _file_states(settings: Any, output: Path, key: str = "") -> Iterator[Any]:
    if isinstance(settings, dict | list):
        for name, value in settings.items() if isinstance(settings, dict) else ((key, value) for value in settings):
            yield from _file_states(value, output, name)
    elif (
        isinstance(settings, str)
        and key != "download_to"
        and (key in configs.PATH_KEYS or key.endswith(("path", "file", "dir", "checkpoints")))
    ):
        path = Path(settings).expanduser().resolve()
        # A file counts by its content, so that copying it again costs no training. A folder may be too large to read.
        for file in sorted(path.rglob("*")) if path.is_dir() else [path]:
            if file.is_file() and not file.is_relative_to(output) and not file.name.startswith("."):
                state = file.stat().st_size, file.stat().st_mtime_ns
                yield _content(file, state) if file == path else (str(file), *state)


@functools.cache
def _content(file: Path, state: tuple[int, int]) -> str:
    """``state`` only keeps the cache from going stale."""
    content = hashlib.sha256()
    with file.open("rb") as stream:
        while block := stream.read(2**20):
            content.update(block)
    return content.hexdigest()


def _tensorboard() -> str:
    beside = Path(sys.executable).with_name("tensorboard")
    return "tensorboard" if shutil.which("tensorboard") or not beside.exists() else str(beside)


@contextmanager
def _naming(entry: Entry) -> Iterator[None]:
    try:
        yield
    except HumbleError as error:
        raise HumbleError(f"In the run {entry.name!r}: {error}") from None


@contextmanager
def _quiet() -> Iterator[None]:
    """Lightning repeats its banner for every fit and test, and the checks are listed at the end."""
    loggers = {
        "lightning.pytorch": logging.WARNING,
        "lightning.fabric": logging.WARNING,
        "humble_lightning": logging.ERROR,
    }
    before = {name: logging.getLogger(name).level for name in loggers}
    try:
        for name, level in loggers.items():
            logging.getLogger(name).setLevel(level)
        yield
    finally:
        for name, level in before.items():
            logging.getLogger(name).setLevel(level)
