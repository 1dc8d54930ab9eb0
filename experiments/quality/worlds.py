"""`auto` when a model fails and when feedback is late."""

from __future__ import annotations

from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd

import cbwk_jax as cb
from experiments.quality.auto_checks import arms
from experiments.quality.leaderboard_cells import routing
from experiments.quality.routing_protocol import prompts
from experiments.recording import (
    PROMPTS,
    ROUTING,
    listed,
    parser_with_data,
    record,
    with_interval,
)

DOLLARS, PHASE, FAILED_QUALITY, N_ORDERS = 3e-4, 608, 0.75, 20
PUBLISHED = 0.863, 0.800, 0.818, 0.827  # ParetoBandit's quality in each phase, and in all three


def failing_model(path: Path, seed: int) -> None:
    """Learn through `val`; then test prompts, others while Mistral fails, and the first again."""
    val, test, features, quality, costs = prompts(path)
    failed = np.where(np.arange(3) == 1, FAILED_QUALITY, quality)
    random, horizon, found = np.random.RandomState(seed), len(val) + 3 * PHASE, {}
    for order in range(N_ORDERS):
        first, second = random.permutation(test).reshape(3, PHASE)[:2]
        rows = np.concatenate([random.permutation(val), first, second, first])
        well, ill = (
            cb.envs.table(features[rows], x[rows], costs[rows, :, None], order="given")
            for x in (quality, failed)
        )
        env = cb.envs.phases([well, ill, well], [0, len(val) + PHASE, len(val) + 2 * PHASE])
        policies = {
            "`auto()`": cb.policies.auto(),
            "`auto(memory=300)`": cb.policies.auto(memory=300),
            "the best mix, knowing the means": cb.policies.best_mix(env),
            "always the cheapest model": cb.policies.fixed(0),
        }
        for name, policy in policies.items():
            run = cb.run_trials(env, policy, horizon, [DOLLARS * horizon], 1, order, trace=True)
            phases = np.asarray(run.trace.reward_mean)[0, 0, len(val) :].reshape(3, -1).mean(axis=1)
            found.setdefault(name, []).append([*phases, phases.mean()])
    table = {name: [*map(with_interval, np.transpose(rows))] for name, rows in found.items()}
    table["the published router"] = PUBLISHED
    columns = pd.DataFrame(table, ["Before", "During", "After", "All three"])
    record("worlds/failure", "Mean quality", columns.T, "{:.3f}")


def late_feedback(path: Path, n: int, seed: int) -> None:
    horizon, coins = 5000, partial(arms, [0.3, 0.6, 0.9], [0.1, 0.3, 0.9], noise="bernoulli")
    generated = [horizon**0.5, 0.1 * horizon, 0.3 * horizon]
    problems = {
        "3 Bernoulli arms": (coins(null_arm=True), generated),
        "3 Bernoulli arms, no null arm": (coins(), generated),
        "linear": (cb.envs.linear(null_arm=True, seed=seed), generated),
        "linear, no null arm": (cb.envs.linear(seed=seed), generated),
        "routing": (routing(path), [0.5, 2, 10]),
    }
    delays, table = {"At once": (0, 0), "Rewards late": (100, 0), "Both late": (100, 100)}, {}
    for name, (env, budgets) in problems.items():
        job = horizon, budgets, n, seed
        runs = {
            label: cb.run_trials(cb.envs.delayed(env, reward=r, cost=c), cb.policies.auto(), *job)
            for label, (r, c) in delays.items()
        }
        runs["Best mix, knowing the means"] = cb.run_trials(env, cb.policies.best_mix(env), *job)
        value = np.mean(cb.fluid_value(env, *job), axis=1)
        table[name] = {
            k: listed(100 * (1 - x.reward.mean(axis=1) / value)) for k, x in runs.items()
        }
    record("worlds/delay", "Regret, % of Tν", table)


def main() -> None:
    parser = parser_with_data(__doc__)
    parser.add_argument("--trials", type=int, default=200)
    parser.add_argument("--seed", type=int, default=7)
    options = parser.parse_args()
    failing_model(options.data / PROMPTS, options.seed)
    late_feedback(options.data / ROUTING, options.trials, options.seed)


if __name__ == "__main__":
    main()
