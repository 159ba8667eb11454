"""``humble study``. Each result lies in a folder named for all that decides it, so none is stale or overwritten."""

import argparse
import logging
import shutil
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from filelock import FileLock
from rich.console import Console

from humble_lightning.attacks import TransferPGD
from humble_lightning.cli.checkpoints import for_testing, portable
from humble_lightning.cli.configs import as_config
from humble_lightning.cli.runs import Run
from humble_lightning.cli.study_file import Entry, read_study, with_checkpoints
from humble_lightning.cli.study_keys import folder_key
from humble_lightning.core.digests import digest
from humble_lightning.errors import HumbleError
from humble_lightning.evaluation.results import SUMMARY, Results
from humble_lightning.files import atomic, local, writable
from humble_lightning.report.page import write_report
from humble_lightning.report.terminal import print_answer

FINAL_CHECKPOINT = "final.ckpt"
#: The monitor's settings that can change a fit.
FIT_SETTINGS = ("adapter", "output")
# Lightning repeats its banner for every fit and test, and our own warnings are listed at the end.
LOG_LEVELS = {
    "lightning.pytorch": logging.WARNING,
    "lightning.fabric": logging.WARNING,
    "pytorch_lightning": logging.WARNING,
    "lightning_fabric": logging.WARNING,
    "humble_lightning": logging.ERROR,
}


@dataclass
class Job:
    """The work of one run, and where its results go."""

    entry: Entry
    #: None for a run that tests another's checkpoint, and once the fit is done, so that its memory is freed.
    fit: Run | None
    checkpoint: Path
    test_arguments: list[str]
    test_folder: Path

    def result_files(self) -> list[Path]:
        """Returns the summary of each test loader, or nothing until the test has finished."""
        return sorted((self.test_folder / "uncertainty").rglob(SUMMARY))


def main(command: str, arguments: Sequence[str]) -> None:
    """Runs what is not done yet, and reports on all of the study's runs."""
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
    output = local(options.output or study.output).resolve()

    console = Console(markup=False, highlight=False)
    with _quiet_logs():
        jobs = plan(study.entries, output)
        if options.only:
            jobs = _select(jobs, options.only)
        writable(output / "report.html")
        _run_jobs(jobs, output, console)
    _report(jobs, study.title, output, console)


def plan(entries: Sequence[Entry], output: Path) -> list[Job]:
    """Parses every run before any starts, so that a bad setting in the last costs no training.

    Args:
        entries: The study's runs.
        output: The study's folder, as an absolute path.

    Returns:
        A job for each run, in order.
    """
    fits: dict[str, Run] = {}
    checkpoints: dict[str, Path] = {}
    for entry in entries:
        if entry.fit_of is not None:
            continue
        with _naming(entry):
            fit = Run("fit", with_checkpoints(entry.arguments["fit"], checkpoints))
            fit.check()
            settings = fit.plain_settings()
            settings["monitor"] = {key: settings["monitor"][key] for key in FIT_SETTINGS}
            key = folder_key(settings, output)
        fits[entry.name] = fit
        checkpoints[entry.name] = output / entry.folder / f"fit-{key}" / FINAL_CHECKPOINT

    jobs = []
    for entry in entries:
        fitted = entry.fit_of or entry.name
        checkpoint = checkpoints[fitted]
        with _naming(entry):
            arguments = with_checkpoints(entry.arguments["test"], checkpoints)
            arguments += as_config({"monitor": {"name": entry.name}})
            # The checkpoint may not exist yet, so this stands in for the config that it will hold.
            inherited = for_testing(portable(fits[fitted].plain_settings()))
            test = Run("test", [*as_config(inherited), *arguments])
            test.check()
            key = folder_key([checkpoint.parent.name, test.plain_settings()], output)
        jobs.append(Job(entry, fits.get(entry.name), checkpoint, arguments, output / entry.folder / f"test-{key}"))
    return jobs


def _select(jobs: list[Job], names: Sequence[str]) -> list[Job]:
    known = {job.entry.name for job in jobs}
    for name in names:
        if name not in known:
            raise HumbleError(f"The study has no run named {name!r}.")
    return [job for job in jobs if job.entry.name in names]


def _run_jobs(jobs: list[Job], output: Path, console: Console) -> None:
    # All fits come first, since any test may need any run's checkpoint.
    for job in jobs:
        if job.fit is None:
            continue
        with _alone_in(job.checkpoint.parent):
            if job.checkpoint.exists():
                console.print(f"Fit {job.entry.name}: done before", style="dim")
                continue
            with _timed(f"Fit {job.entry.name}", console), _naming(job.entry):
                _fit(job.fit, job.checkpoint)
        job.fit = None
    for job in jobs:
        with _alone_in(job.test_folder):
            if job.result_files():
                console.print(f"Test {job.entry.name}: done before", style="dim")
                continue
            with _timed(f"Test {job.entry.name}", console), _naming(job.entry):
                _test(job, output)


def _alone_in(folder: Path) -> FileLock:
    """A second study with the same output waits, and then finds the work done."""
    writable(folder)
    return FileLock(f"{folder}.lock")


def _fit(run: Run, checkpoint: Path) -> None:
    folder = checkpoint.parent
    if interrupted := sorted(folder.rglob("*.ckpt"), key=lambda path: path.stat().st_mtime_ns):
        run.settings.ckpt_path = str(interrupted[-1])
    _log_to(run, folder)
    run.execute()

    saver: Any = run.trainer.checkpoint_callback
    keeps_best = getattr(saver, "monitor", None) and saver.best_model_path
    if keeps_best:
        with atomic(checkpoint) as scratch:
            shutil.copyfile(saver.best_model_path, scratch)
    else:
        run.trainer.save_checkpoint(checkpoint, weights_only=False)
        shutil.rmtree(folder / "checkpoints", ignore_errors=True)  # the same weights again


def _test(job: Job, output: Path) -> None:
    if not job.checkpoint.exists():
        raise HumbleError(f"{job.entry.name} tests the fit of {job.entry.fit_of}, which has not run.")
    run = Run("test", ["--ckpt_path", str(job.checkpoint), *job.test_arguments], own_checkpoint=True)
    _log_to(run, job.test_folder)
    run.build()
    for attack in run.monitor.attacks:
        if isinstance(attack, TransferPGD):
            attack.cache = attack.cache or output / "attacks"

    # The results count as done only once all their files and figures are.
    unfinished = job.test_folder / "unfinished"
    shutil.rmtree(unfinished, ignore_errors=True)
    run.monitor.output_dir = unfinished
    run.launch()
    unfinished.rename(job.test_folder / "uncertainty")


def _log_to(run: Run, folder: Path) -> None:
    trainer = run.settings.trainer
    lists_one_device = isinstance(trainer.devices, list) and len(trainer.devices) == 1
    if trainer.devices not in (1, "1") and not lists_one_device:
        raise HumbleError("A study runs in one process. To use several GPUs, give DeepEnsemble its devices.")
    trainer.default_root_dir = str(folder)
    trainer.enable_model_summary = False
    run.log_folder = folder


def _report(jobs: list[Job], title: str, output: Path, console: Console) -> None:
    runs = [Results.load(file) for job in jobs for file in job.result_files()]
    key = digest([title, [job.test_folder.name for job in jobs]])[:8]
    report = output / f"report-{key}.html"
    write_report(runs, report, title)
    print_answer(runs, console)
    console.print(f"Report: {report}", soft_wrap=True)
    console.print(f"Dashboard: {_tensorboard_command()} --logdir {output}", soft_wrap=True)


def _tensorboard_command() -> str:
    """The full path where the environment is not activated, as under ``make demo``."""
    beside_python = Path(sys.executable).with_name("tensorboard")
    if beside_python.exists() and not shutil.which("tensorboard"):
        return str(beside_python)
    return "tensorboard"


@contextmanager
def _timed(title: str, console: Console) -> Iterator[None]:
    console.print(title, style="bold")
    start = time.perf_counter()
    yield
    console.print(f"{title}: {time.perf_counter() - start:.0f} s", style="dim")


@contextmanager
def _naming(entry: Entry) -> Iterator[None]:
    try:
        yield
    except HumbleError as error:
        raise HumbleError(f"In the run {entry.name!r}: {error}") from None


@contextmanager
def _quiet_logs() -> Iterator[None]:
    with ExitStack() as undo:
        for name, level in LOG_LEVELS.items():
            logger = logging.getLogger(name)
            undo.callback(logger.setLevel, logger.level)
            logger.setLevel(level)
        yield
