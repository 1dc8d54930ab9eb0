"""What each part of `auto` and of `bayes` earns: the regret without it, over the regret with it."""

from __future__ import annotations

from contextlib import nullcontext
from dataclasses import replace
from typing import Any
from unittest.mock import patch

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from scipy.stats import gmean

import cbwk_jax as cb
from cbwk_jax.oracles import _linear_models, _noise
from cbwk_jax.policies._auto import optimism, rule
from experiments.quality.leaderboard_cells import HORIZON, applied_instances, generated_instances
from experiments.quality.leaderboard_report import FLOOR
from experiments.recording import (
    parser_with_data,
    record,
)

GENERATED = {
    "Gaussian, none": "No contexts",
    "Gaussian, non-linear": "Non-linear",
    "Bernoulli, linear": "Linear, Bernoulli",
}


def removals() -> dict[str, Any]:
    def never(noise: Any) -> Any:
        return jnp.zeros_like(noise.has_ends)

    return {
        "nothing": nullcontext(),
        "the products of features": patch.object(_linear_models, "MOST_FOR_PRODUCTS", 0),
        "the simple model": patch.object(_linear_models, "odds_of_no_slopes", lambda _: 0.0),
        "the prior for outcomes of 0 or 1": patch.object(_noise.Noise, "is_coin", property(never)),
        "each arm's scale": patch.object(_linear_models.OwnSlopes, "has_scales", False),
        "optimism": patch.object(optimism, "LOOKS", 1e20),
        "the correlation": patch.object(rule, "correlation", lambda x: jnp.eye(len(x))),
        "the floor under optimistic costs": patch.multiple(optimism, THRIFT=0.0, LEAST_COST=0.0),
        "taking untried arms as free": patch.object(rule, "untried_as_free", lambda x: x.mean[1:]),
        "the reserve": patch.object(rule, "reserve_penalty", lambda *_: 0.0),
        "the factor b/target": patch.object(rule, "pressure", lambda even, _: jnp.ones_like(even)),
        "the target for an early end": patch.object(
            rule, "spending_target", lambda *given: given[-1]
        ),
    }


def main() -> None:
    parser = parser_with_data(__doc__)
    parser.add_argument("--seed", type=int, default=4000)
    parser.add_argument("--trials", type=int, default=128)
    options = parser.parse_args()
    made = [x for x in generated_instances(options.seed) if not x.env.spec.null_arm]
    instances = [
        replace(x, name=name) for x in made if (name := GENERATED.get(f"{x.noise}, {x.contexts}"))
    ]
    instances += applied_instances(options.seed, options.data)
    table: dict[str, dict[str, float]] = {}
    for instance in (x for x in instances if x.name != "deferral"):
        budgets = list(instance.budgets[: 1 if instance.name == "MSLR" else 3])
        job = HORIZON, budgets, options.trials, options.seed
        value, regrets = np.mean(cb.fluid_value(instance.env, *job), axis=1), {}
        for name, removal in removals().items():
            with removal:
                jax.clear_caches()
                reward = cb.run_trials(instance.env, cb.policies.auto(), *job).reward.mean(axis=1)
            regrets[name] = np.maximum(100 * (1 - reward / value), FLOOR)
        table[instance.name] = {k: gmean(x / regrets["nothing"]) for k, x in regrets.items()}
    record("ablations/auto", "Without", pd.DataFrame(table).drop("nothing"))


if __name__ == "__main__":
    main()
