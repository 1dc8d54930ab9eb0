"""The time of `evaluate` on a CSV of a million rows, and on a tenth of it."""

from __future__ import annotations

import tempfile
from functools import partial
from pathlib import Path

import pandas as pd

import cbwk_jax as cb
from experiments.quality.logs import AUTO, COLUMNS, FEATURES
from experiments.recording import (
    ROUTING,
    parser_with_data,
    record,
)
from experiments.speed.common import side_by_side


def growth(path: Path, seed: int) -> None:
    table, found = pd.read_csv(path), {}
    jobs = {
        "replay": AUTO,
        "bootstrap": AUTO,
        "doubly_robust": cb.policies.fixed(0),
        "ipw": lambda row: int(row.prompt_chars > 300),
    }
    with tempfile.TemporaryDirectory() as folder:
        paths = {n: Path(folder, f"{n}.csv") for n in (10**5, 10**6)}
        for n, own in paths.items():
            rows = table.sample(n, replace=True, random_state=seed)
            rows.assign(probability=0.25, id=range(n)).to_csv(own, index=False)
        for method, policy in jobs.items():
            job = partial(cb.evaluate, policies={"": policy}, horizon=500, budgets=[0.2])
            job = partial(job, method=method, features=FEATURES, **COLUMNS)
            times = side_by_side({n: partial(job, own) for n, own in paths.items()}, 1)
            tenth, whole = (x["seconds"] for x in times.values())
            row = {"100,000 rows": tenth, "A million rows": whole, "Times as long": whole / tenth}
            found[f"`{method}`"] = row
    record("speed/logs", "Seconds", found, "{:.1f}")


if __name__ == "__main__":
    growth(parser_with_data(__doc__).parse_args().data / ROUTING, seed=7000)
