"""The rideshare study of Chzhen et al. 2023: PGD at five steps, beside the optimum."""

from __future__ import annotations

import argparse
from pathlib import Path

import numpy as np
import pandas as pd

import cbwk_jax as cb
from cbwk_jax.cli import output

HORIZON, MARGIN, WARMUP = 10_000, 0.005, 50
STEPS = (0.01, 0.02, 0.04, 0.05, 0.1)


def study(tolerance: float, n_trials: int, seed: int) -> pd.DataFrame:
    """Rewards and spending are per round."""
    env = cb.envs.rideshare()
    rates, margin = np.array([0.05, 0.2] + [tolerance] * 8), np.array([MARGIN] * 2 + [0] * 8)
    oracle = cb.oracles.logistic(
        beta=0.025, reg=0.1, widening=1, first_refit=WARMUP, growth=1.1, units="raw", prior=0
    )

    def pgd(step: float) -> cb.types.Policy:
        costs = cb.oracles.exact()
        return cb.policies.pgd(
            oracle, step=step, margin=margin, warmup=WARMUP, cost_oracle=costs, units="raw"
        )

    policies = {"pgd": cb.grid(pgd, step=STEPS)}
    results = cb.sweep(
        env, policies, HORIZON, [rates * HORIZON], n_trials, seed, stop="never", regret=False
    )
    table, runs = cb.summary(results), results.isel(budget=0)
    played = table[["reward", "reward_low", "reward_high"]].assign(
        reward_median=runs.reward.median("trial"),
        rides=table["spent rides"],
        vouchers=table["spent vouchers"],
        worst_gap=runs.spent.isel(resource=slice(2, None)).max("resource").mean("trial"),
    )
    optima = np.asarray(cb.fluid_value(env, HORIZON, np.stack([rates, rates - margin]) * HORIZON))
    rows = pd.concat([pd.DataFrame({"reward": optima[:, 0]}), played]) / HORIZON
    rows.insert(0, "row", ["optimum", "optimum with the margin", *(f"step {s}" for s in STEPS)])
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--tolerance", type=float, default=1e-7, help="each fairness budget per round"
    )
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--trials", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--overwrite", action="store_true")
    options = parser.parse_args()
    try:
        if not options.tolerance > 0:
            raise ValueError(f"--tolerance must be above 0, got {options.tolerance}")
        output.claim(options.out, ["summary.csv"], options.overwrite)
        rows = study(options.tolerance, options.trials, options.seed)
    except ValueError as error:
        parser.exit(2, f"error: {error}\n")
    print(rows.to_string(index=False, float_format="{:.5f}".format, na_rep=""))
    options.out.mkdir(parents=True, exist_ok=True)
    output.write_table(rows, options.out / "summary.csv")


if __name__ == "__main__":
    main()
