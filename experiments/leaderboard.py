"""Every policy on every cell, at its defaults and tuned for that cell on other seeds.

Each instance is kept as a CSV in `--out`, and the report covers all that are there.
"""

from __future__ import annotations

import argparse
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from leaderboard_cells import HORIZON, Instance, applied_instances, generated_instances
from leaderboard_report import report
from leaderboard_rivals import GRIDS, default_points, make, tuning_points
from tqdm import tqdm

import cbwk_jax as cb
from cbwk_jax._summaries import half_width
from cbwk_jax.cli import output

Entry = tuple[str, str, list[str], np.ndarray]


def label(point: dict[str, Any]) -> str:
    return " ".join(f"{key}={value}" for key, value in point.items())


def entries(instance: Instance, options: argparse.Namespace) -> Iterator[Entry]:
    """Policy, kind of entry, its settings at each budget, and its rewards `[budget, trial]`."""
    env, budgets, blank = instance.env, instance.budgets, [""] * len(instance.budgets)

    def rewards(policy: Any, budgets: Any = budgets) -> np.ndarray:
        trials = cb.run_trials(env, policy, HORIZON, budgets, options.trials, options.seed)
        return np.asarray(trials.reward)

    costs = cb.oracles.arm_mean(width=0.1) if instance.costs_by_arm else None
    for name, policy in {
        "auto": cb.policies.auto(),
        "paced": cb.policies.paced(cb.oracles.ridge(reg=0.1), cost_oracle=costs),
        "paced on bayes": cb.policies.paced(cb.oracles.bayes()),
        "best arm": cb.policies.best_mix(env, one_arm=True),
        "best mix": cb.policies.best_mix(env),
    }.items():
        yield name, "reference", blank, rewards(policy)
    for name in GRIDS:
        for point in default_points(name):
            labels = [label(point)] * len(budgets)
            yield name, "default", labels, rewards(make(name, instance, **point))
        points = tuning_points(name)
        policies = [make(name, instance, **point) for point in points]
        grid = {name: cb.grid(lambda i, policies=policies: policies[i], i=range(len(points)))}
        job = HORIZON, budgets, options.tuning_trials, options.seed + 1
        tuning = cb.sweep(env, grid, *job, regret=False, progress=False)
        best = np.nanargmax(tuning.reward.mean("trial").values, axis=0)
        played = [rewards(policies[i], [b])[0] for i, b in zip(best, budgets, strict=True)]
        yield name, "tuned", [label(points[i]) for i in best], np.stack(played)


def score(instance: Instance, options: argparse.Namespace) -> pd.DataFrame:
    """Regret as a percentage of Tν, and each entry's excess over `auto` on the same draws."""
    names, kinds, labels, rewards = zip(*entries(instance, options), strict=True)
    fluid = np.asarray(
        cb.fluid_value(instance.env, HORIZON, instance.budgets, options.trials, options.seed)
    )
    regret = 100 * (fluid - np.stack(rewards)) / fluid.mean(axis=1, keepdims=True)
    table = pd.DataFrame(
        {
            "instance": instance.name,
            "noise": instance.noise,
            "contexts": instance.contexts,
            "budget": np.tile(instance.budgets, len(names)),
            "policy": np.repeat(names, len(instance.budgets)),
            "kind": np.repeat(kinds, len(instance.budgets)),
            "settings": np.ravel(labels),
        }
    )
    for name, values in {"regret": regret, "excess": regret - regret[0]}.items():
        table[name] = values.mean(axis=2).ravel()
        table[f"{name}_95"] = half_width(values.std(axis=2, ddof=1), options.trials).ravel()
    return table.assign(seed=options.seed, trials=options.trials)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--out", type=Path, default=Path("results/leaderboard"), help="what is there is kept")
    add("--seed", type=int, default=3000, help="of instances and trials")
    add("--trials", type=int, default=128)
    add("--tuning-trials", type=int, default=24)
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
