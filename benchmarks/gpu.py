"""Checks and times the package on one GPU, and writes the tables of docs/many-gpus.md. It downloads nothing."""

import argparse
import functools
import importlib
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import lightning.pytorch as L
import numpy as np
import torch
from common import QUIET, hush, predictor_of
from peers import JOBS, Bench
from timing import race

from humble_lightning import SWAG, BaselineCNN, DeepEnsemble, Laplace, MCDropout, Variational, load_predictor

PARTS = ("tests", "decisions", "members", "jobs")
RESIDUAL = {"backbone": "residual", "widths": [64, 128, 256], "hidden": 0}


def made_up_images(path):
    """CIFAR-10's shape, which is all that times depend on: a faint pattern for each class, under noise."""
    random = np.random.default_rng(0)
    patterns = random.normal(size=(10, 4, 4, 3)).repeat(8, 1).repeat(8, 2)
    arrays = {}
    for part, rows in (("train", 9600), ("test", 4000)):
        labels = random.integers(10, size=rows)
        blotches = random.normal(size=(rows, 4, 4, 3)).repeat(8, 1).repeat(8, 2)
        pixels = 128 + 12 * patterns[labels] + 25 * blotches + 20 * random.normal(size=(rows, 32, 32, 3))
        arrays |= {f"{part}_images": pixels.clip(0, 255).astype(np.uint8), f"{part}_labels": labels}
    np.savez(path, **arrays)
    return path


def tests(bench):
    processes = min(8, os.cpu_count() // 2 or 1)
    command = [sys.executable, "-m", "pytest", "-q", f"-n{processes}", "tests/devices", "--accelerator", bench.device]
    outcome = subprocess.run(command, cwd=Path(__file__).parent.parent, stdout=subprocess.PIPE, text=True)
    if outcome.returncode:
        sys.exit(outcome.stdout)
    yield f"Tests of `tests/devices`: {outcome.stdout.splitlines()[-1]}"


def fit(bench, *callbacks, network=None, batch_size=64, epochs=3):
    module = BaselineCNN(**network or {})
    trainer = L.Trainer(max_epochs=epochs, callbacks=list(callbacks), accelerator=bench.device, **QUIET)
    trainer.fit(module, datamodule=bench.data(batch_size=batch_size))
    return module.to(bench.device)


@torch.no_grad()
def decisions(bench):
    yield "| Method | Images | Labels or deferrals that differ on the CPU | Largest difference in a probability |"
    yield "|---|---|---|---|"
    training = bench.cifar.batches("train", 0, 2000)
    for method in (MCDropout(), Laplace(), Variational(), SWAG(), DeepEnsemble()):
        with torch.enable_grad():
            module = fit(bench, method)
        on_device = predictor_of(module, bench.calibration, method, training=training)
        on_device.save(bench.folder / "predictor.pt")
        on_cpu = load_predictor(bench.folder / "predictor.pt")
        differing = 0
        largest = 0.0
        for images, _ in bench.test:
            here = on_cpu(images)
            there = on_device(images)
            differing += int(((here.label != there.label.cpu()) | (here.deferred != there.deferred.cpu())).sum())
            largest = max(largest, float((here.probs - there.probs.cpu()).abs().max()))
        yield f"| `{type(method).__name__}` | {bench.rows:,} | {differing} | {largest:.0e} |"


def members(bench):
    yield "| Network | Batch | Epochs | One member | Five at once | Five over one |"
    yield "|---|---|---|---|---|---|"
    fit(bench, DeepEnsemble(2), epochs=1)  # starts the workers' parent
    for name, network, batch_size, epochs in (("Published", {}, 64, 20), ("Residual", RESIDUAL, 256, 20)):
        epochs = 1 if bench.is_rehearsal else epochs
        one = functools.partial(fit, bench, network=network, batch_size=batch_size, epochs=epochs)
        one(epochs=1)
        single, five = race({"one": one, "five": lambda one=one: one(DeepEnsemble(5))}, 1).values()
        times = f"{single.seconds:.1f} s | {five.seconds:.1f} s | {five.ratio(single):.2f}"
        yield f"| {name} | {batch_size} | {epochs} | {times} |"


def jobs(bench):
    yield "| Job | Ours | Peer | Its time over ours |"
    yield "|---|---|---|---|"
    for job in JOBS:
        getattr(bench, job)()
    for job, outcomes in bench.measured.items():
        (_, ours), *peers = outcomes.items()
        for name, peer in peers:
            yield f"| {job} | {ours.seconds:.3f} s | {name} | {peer.ratio(ours):.2f} |"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", help="CIFAR-10, or 9,600 and 2,100 of its images, as an .npz. Made up by default.")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--accelerator", default="cuda", help="sim rehearses, on a simulated device with little data.")
    parser.add_argument("--output", type=Path, default=Path("runs/gpu-check.md"))
    options = parser.parse_args()
    hush()
    if options.accelerator == "sim":
        sys.path.append(str(Path(__file__).parent.parent))
        importlib.import_module("tests.devices.simulated")
    options.output.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as folder, options.output.open("w", buffering=1) as page:
        data = options.data or made_up_images(Path(folder, "made-up.npz"))
        bench = Bench(data, 3 if options.accelerator == "cuda" else 1, folder, options.accelerator)
        card = torch.cuda.get_device_name() if options.accelerator == "cuda" else options.accelerator
        print(f"{card}, {os.cpu_count()} cores, torch {torch.__version__}", file=page)
        for part in options.parts:
            print(file=page)
            for line in globals()[part](bench):
                print(line, file=page)
    print(options.output.read_text())
