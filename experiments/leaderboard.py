"""Every policy on every cell, at its defaults and tuned for that cell on other trials.

Each instance is kept as a CSV in `--out`, and the report covers all that are there.
"""

from __future__ import annotations

import argparse
import warnings
from pathlib import Path

import pandas as pd
from leaderboard_cells import HORIZON, Instance, applied_instances, generated_instances
from leaderboard_report import report
from leaderboard_rivals import entrants
from tqdm import tqdm

import cbwk_jax as cb
from cbwk_jax.cli import output
from cbwk_jax.core.intervals import as_frame, interval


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
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--out", type=Path, default=Path("results/leaderboard"), help="what is there is kept")
    add("--seed", type=int, default=5000, help="of instances and trials")
    add("--trials", type=int, default=128)
    add("--tuning-trials", type=int, default=64)
    add("--mslr", type=Path, help="an MSLR file; without it, that instance is left out")
    add("--routing", type=Path, help="llm-routing.csv; likewise")
    options = parser.parse_args()
    instances = generated_instances(options.seed)
    instances += applied_instances(options.seed, options.mslr, options.routing)
    options.out.mkdir(parents=True, exist_ok=True)
    for instance in tqdm(instances):
        if not (path := options.out / f"{options.seed} {instance.name}.csv").exists():
            output.write_table(score(instance, options), path)
    report(pd.concat(map(pd.read_csv, sorted(options.out.glob("*.csv")))), options.out)


if __name__ == "__main__":
    main()
