"""Runs configs/data/concrete.yaml on each of the 20 standard splits of UCI concrete strength (Yeh, 1998)."""

import argparse
import statistics
import tempfile

from common import hush

from humble_lightning.cli.runs import Run

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("table", help="The CSV file, with the target column `strength`.")
parser.add_argument("test_rows", help="A JSON file with each split's test rows.")
parser.add_argument("--folds", type=int, default=20)
parser.add_argument("--validate", action="store_true", help="Score rows held out from training, for choosing settings.")
options, overrides = parser.parse_known_args()
hush()
found = {"rmse": [], "nll": [], "interval_coverage": [], "interval_width": []}
for fold in range(options.folds):
    with tempfile.TemporaryDirectory() as folder:
        shared = (
            f"--trainer.default_root_dir {folder} --trainer.enable_progress_bar false --monitor.report false".split()
        )
        data = ["--data.path", options.table, "--data.test_rows", options.test_rows, "--data.fold", str(fold)]
        data += ["--data.validation", "0.1", "--trainer.limit_val_batches", "0"] * options.validate
        fit = Run(
            "fit",
            [
                "--config",
                "concrete",
                *data,
                "--seed_everything",
                str(fold),
                "--trainer.enable_model_summary=false",
                *shared,
                *overrides,
            ],
        )
        fit.execute()
        test = Run(
            "validate" if options.validate else "test",
            ["--ckpt_path", fit.trainer.checkpoint_callback.best_model_path, *shared],
        )
        test.execute()
    for name, values in found.items():
        values.append(test.monitor.results[0].estimate("clean", name).value)
    print(fold, {name: round(values[-1], 3) for name, values in found.items()}, flush=True)
for name, values in found.items():
    print(
        f"{name}: {statistics.fmean(values):.3f} ± {statistics.stdev(values) / len(values) ** 0.5:.3f} (standard error)"
    )
