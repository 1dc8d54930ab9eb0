"""`read_ranking` beside scikit-learn, on a large file that repeats a sample under fresh ids."""

from __future__ import annotations

import gzip
import itertools
import multiprocessing
import tempfile
import warnings
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from experiments.recording import (
    MSLR,
    parser_with_data,
    record,
)
from experiments.speed.common import peak_memory_mb, timed


def repeat(sample: Path, target: Path, n_bytes: float) -> None:
    with gzip.open(sample, "rt") as file:
        rows = [line.split(" ", 2) for line in file]
    with target.open("w") as file:
        for copy in itertools.count(1):
            file.writelines(
                f"{label} qid:{copy}{query[4:]:0>7} {rest}" for label, query, rest in rows
            )
            if file.tell() >= n_bytes:
                return


def read(reader: str, path: Path) -> tuple[float, float]:
    from sklearn.datasets import load_svmlight_file

    from cbwk_jax.data import read_ranking

    with warnings.catch_warnings(action="ignore"):
        if "scikit-learn" in reader:  # without query ids, which is its fastest form
            seconds, _ = timed(lambda: load_svmlight_file(str(path)))
        else:
            seconds, _ = timed(lambda: read_ranking(path, cache=path.parent, progress=False))
    return seconds, peak_memory_mb()


if __name__ == "__main__":
    parser = parser_with_data(__doc__)
    parser.add_argument("--gigabytes", type=float, default=1.0)
    options = parser.parse_args()
    spawn = multiprocessing.get_context("spawn")
    with (
        tempfile.TemporaryDirectory() as folder,
        ProcessPoolExecutor(1, spawn, max_tasks_per_child=1) as pool,
    ):
        path = Path(folder) / "large.txt"
        repeat(options.data / MSLR, path, options.gigabytes * 1e9)
        table = {}
        for reader in (
            "scikit-learn's `load_svmlight_file`",
            "**`read_ranking`**",
            "from its cache",
        ):
            seconds, memory = pool.submit(read, reader, path).result()
            table[reader] = {"Seconds": seconds, "Peak memory, GB": memory / 1024}
    record("speed/reader", "Reader", table)
