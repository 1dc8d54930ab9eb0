"""The cheapest way to keep the quality of model routing above a floor."""

from __future__ import annotations

import math
from typing import Any

import pandas as pd

import cbwk_jax as cb
from cbwk_jax import oracles, policies
from experiments.recording import (
    ROUTING,
    parser_with_data,
    record,
    with_interval,
)

FLOORS = 0.85, 0.88, 0.90
COLUMNS: Any = {"context": "prompt", "arm": "model", "reward": "quality", "costs": "cost_usd"}


def queue_rule(v_scale: float) -> Any:
    return policies.aupd(oracles.bayes(), v_scale=v_scale)


def dual_descent(step: float, margin: float) -> Any:
    return policies.pgd(oracles.bayes(), step=step, margin=margin)


def log_barrier(gamma: float, step: float) -> Any:
    return policies.lagrange_cbwlc(oracles.bayes(), gamma=gamma, step=step)


def main() -> None:
    parser = parser_with_data(__doc__)
    parser.add_argument("--trials", type=int, default=200)
    parser.add_argument("--seed", type=int, default=7000)
    options = parser.parse_args()
    frame = pd.read_csv(options.data / ROUTING)
    world = {"features": ["task"], "order": "shuffled", "shared_context": True}
    env, horizon = cb.envs.from_frame(frame, **COLUMNS, **world), frame.prompt.nunique()
    rivals = {
        "`auto`": policies.auto(),
        "`aupd`": policies.aupd(oracles.bayes()),
        "`aupd`, tuned": cb.tune(
            cb.grid(queue_rule, v_scale=[1, 10, 30, 100, 300, 1000]), n_trials=64
        ),
        "`pgd`": policies.pgd(oracles.bayes()),
        "`pgd`, tuned": cb.tune(
            cb.grid(
                dual_descent, step=[3e-5, 1e-4, 3e-4, 1e-3, 3e-3], margin=[0.001, 0.003, 0.01, 0.03]
            ),
            n_trials=64,
        ),
        "`pgd`, searched": cb.tune(
            cb.space(dual_descent, step=cb.log_range(3e-5, 3e-3), margin=cb.log_range(0.001, 0.03))
        ),
        "`lagrange_cbwlc`": policies.lagrange_cbwlc(oracles.bayes()),
        "`lagrange_cbwlc`, tuned": cb.tune(
            cb.grid(log_barrier, gamma=[1e4, 1e5, 1e6, 1e7, 1e8, 1e9], step=[0.3, 1, 3, 10]),
            n_trials=64,
        ),
        "`resolving`": policies.resolving(oracles.bayes()),
        "best fixed mix, knowing the means": policies.best_mix(env),
        "best single model": policies.best_mix(env, one_arm=True),
    }
    by_task = frame.assign(
        **frame.groupby(["task", "model"])[["quality", "cost_usd"]].transform("mean")
    )
    by_task = cb.envs.from_frame(by_task, **COLUMNS, **world)
    table = {}
    for floor in FLOORS:
        stated: Any = {"constraints": [cb.at_least("reward", floor)], "minimize": "cost_usd"}
        job = horizon, [math.inf], options.trials, options.seed
        results = cb.sweep(env, rivals, *job, progress=False, **stated)
        column = table[f"Floor {floor:.2f}"] = {}
        for name in rivals:
            own = results.sel(policy=name)
            met = (own.violation == 0).mean().item()
            column[name] = with_interval(own.spent * 1000 / horizon) + f" ({met:.0%})" * (met < 1)
        plan = cb.fluid_value(by_task, horizon, [math.inf], **stated).item() * 1000 / horizon
        column["best plan by task, knowing the means"] = plan
    record("constraints/floors", "Dollars for 1,000 requests", pd.DataFrame(table), "{:.3f}")


if __name__ == "__main__":
    main()
