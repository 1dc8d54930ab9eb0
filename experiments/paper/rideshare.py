"""The rideshare study of Chzhen et al. 2023: PGD at five steps, beside the optimum."""

from __future__ import annotations

import argparse

import numpy as np
import pandas as pd

import cbwk_jax as cb
from experiments.recording import (
    record,
)

HORIZON, MARGIN, WARMUP = 10_000, 0.005, 50
STEPS = (0.01, 0.02, 0.04, 0.05, 0.1)
TOLERANCE = 1e-7  # each fairness budget, per round
# Read off their figure: the optimum, the optimum with the margin, and then each step.
PUBLISHED = 0.4688, 0.4648, 0.4650, 0.4613, 0.4571, 0.4554, 0.4501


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
    parser.add_argument("--trials", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    rows = study(TOLERANCE, options.trials, options.seed).set_index("row")
    table = pd.DataFrame({"Read off their figure, ± 0.0003": PUBLISHED, "Here": rows.reward})
    record("paper/rideshare", "Reward per round", table, "{:.4f}")


if __name__ == "__main__":
    main()
