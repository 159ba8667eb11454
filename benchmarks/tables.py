"""Times loading a wide CSV file, against DuckDB reading it into arrays with no checks."""

import argparse
import tempfile
import timeit
from pathlib import Path

import duckdb
import numpy as np

from humble_lightning import CSV


def load(path):
    data = CSV(path, "y")
    data.setup("fit")
    return data.input_format


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=10_000)
    parser.add_argument("--columns", type=int, default=784)
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    values = np.random.default_rng(0).uniform(0, 255, (options.rows, options.columns + 1))
    header = ",".join([*(f"x{column}" for column in range(options.columns)), "y"])

    with tempfile.TemporaryDirectory() as folder:
        path = str(Path(folder, "table.csv"))
        for cells, pattern in (("whole numbers", "%d"), ("decimals", "%.4f")):
            np.savetxt(path, values, pattern, ",", header=header, comments="")
            ours = min(timeit.repeat(lambda: load(path), number=1, repeat=options.repeats))
            peer = min(timeit.repeat(lambda: duckdb.read_csv(path).fetchnumpy(), number=1, repeat=options.repeats))
            print(f"{cells}: ours {ours:.2f} s, DuckDB {peer:.2f} s, ratio {ours / peer:.2f}")


if __name__ == "__main__":
    main()
