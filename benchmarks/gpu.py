"""Checks and times the GPU paths within 10 minutes, on a subset of CIFAR-10."""

import argparse
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import lightning.pytorch as L
import torch
from common import QUIET, Cifar, hush

from humble_lightning import NPZ, PGD, SWAG, BaselineCNN, DeepEnsemble, Laplace, MCDropout, UncertaintyMonitor

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--data", help="CIFAR-10, or part of it, as an .npz. Downloaded through torchvision by default.")
parser.add_argument("--rows", type=int, default=10_000)
parser.add_argument("--epochs", type=int, default=10)
parser.add_argument("--accelerator", default="cuda", help="cpu tries the script itself.")
options = parser.parse_args()
hush()
checks = 0
if options.accelerator == "cuda":
    print(torch.cuda.get_device_name(), "torch", torch.__version__, flush=True)
    tests = Path(__file__).parent.parent / "tests/workers/test_cuda.py"
    checks = subprocess.run([sys.executable, "-m", "pytest", "-q", tests], timeout=300).returncode


def timed(action, *arguments, **keywords):
    start = time.perf_counter()
    result = action(*arguments, **keywords)
    return time.perf_counter() - start, result


with tempfile.TemporaryDirectory() as folder:
    Cifar(options.data).save_subset(Path(folder, "subset.npz"), options.rows, options.rows // 5)
    data = NPZ(Path(folder, "subset.npz"), flip=True, shift=4, validation=0)
    placed = {"accelerator": options.accelerator, "devices": 1, "default_root_dir": folder} | QUIET

    def fit(*callbacks, epochs=options.epochs):
        module = BaselineCNN()
        return timed(L.Trainer(max_epochs=epochs, callbacks=list(callbacks), **placed).fit, module, datamodule=data)[
            0
        ], module

    fit(DeepEnsemble(2), epochs=1)  # starts the device and the workers' parent
    (one, single), (five, first) = fit(swag := SWAG()), fit(ensemble := DeepEnsemble(5))
    print(f"One member {one:.1f} s; five at once {five:.1f} s: {five / one:.2f} times one, against 5 in turn")
    for method, module in [(swag, single), (MCDropout(), single), (Laplace(), single), (ensemble, first)]:
        monitor = UncertaintyMonitor(attacks=[PGD(2 / 255, 10, rows=options.rows // 40)], report=False)
        seconds, (logged,) = timed(
            L.Trainer(callbacks=[method, monitor], **placed).test, module, datamodule=data, verbose=False
        )
        print(f"{type(method).__name__}: test in {seconds:.1f} s, accuracy {logged['test_clean/accuracy']:.3f}")
sys.exit(checks)
