"""Every policy on every cell, at its defaults and tuned for that cell on other trials.

Each instance's regrets are kept as a CSV under `results/leaderboard`, in a folder for the commit
and the options, so an interrupted run goes on where it stopped.
"""

from __future__ import annotations

import argparse
import warnings
from pathlib import Path

import pandas as pd
from tqdm import tqdm

import cbwk_jax as cb
from cbwk_jax.cli import output
from cbwk_jax.core.intervals import as_frame, interval
from experiments.quality.leaderboard_cells import (
    HORIZON,
    Instance,
    applied_instances,
    generated_instances,
)
from experiments.quality.leaderboard_report import report
from experiments.quality.leaderboard_rivals import entrants
from experiments.recording import (
    commit,
    parser_with_data,
)


def score(instance: Instance, options: argparse.Namespace) -> pd.DataFrame:
    """Regret as a percentage of Tν, and each entry's excess over `auto` on the same draws."""
    budgets = {f"{amount:.6g}": amount for amount in instance.budgets}
    field = entrants(instance, options.tuning_trials)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "tune chose the edge")  # the table has `on_edge`
        job = [HORIZON], budgets, options.trials, options.seed
        results = cb.study({instance.name: instance.env}, field, *job, progress=False)
    regret = 100 * results.regret / results.fluid_value.mean("trial")
    excess = regret - regret.sel(policy="reference: auto", drop=True)
    named = {key: results[key] for key in ("family", "choice", "on_edge")}
    table = as_frame(interval("regret", regret) | interval("excess", excess) | named)
    kind, policy = (table.family.str.split(": ").str[i] for i in range(2))
    table = table.rename(columns={"env": "instance", "policy": "entry"}).drop(columns="family")
    about = {"noise": instance.noise, "contexts": instance.contexts, "seed": options.seed}
    return table.assign(kind=kind, policy=policy, trials=options.trials, **about)


def main() -> None:
    parser = parser_with_data(__doc__)
    parser.add_argument("--seed", type=int, default=5000, help="of instances and trials")
    parser.add_argument("--trials", type=int, default=128)
    parser.add_argument("--tuning-trials", type=int, default=64)
    options = parser.parse_args()
    instances = generated_instances(options.seed) + applied_instances(options.seed, options.data)
    run = f"{commit()} {options.seed} {options.trials} {options.tuning_trials}"
    paths = [Path("results", "leaderboard", run, f"{x.name}.csv") for x in instances]
    paths[0].parent.mkdir(parents=True, exist_ok=True)
    for instance, path in zip(tqdm(instances), paths, strict=True):
        if not path.exists():
            output.write_table(score(instance, options), path)
    report(pd.concat(map(pd.read_csv, paths), ignore_index=True))


if __name__ == "__main__":
    main()
