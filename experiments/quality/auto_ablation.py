"""What each part of `auto` and of `bayes` earns: the regret without it, over the regret with it."""

from __future__ import annotations

import argparse
from contextlib import nullcontext
from pathlib import Path
from typing import Any
from unittest.mock import patch

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from experiments.quality.leaderboard_cells import HORIZON, applied_instances, generated_instances
from experiments.quality.leaderboard_report import FLOOR
from scipy.stats import gmean

import cbwk_jax as cb
from cbwk_jax.oracles import _linear_models, _noise
from cbwk_jax.policies._auto import optimism, rule

GENERATED = ("Gaussian, none", "Bernoulli, linear", "Gaussian, non-linear")


def removals() -> dict[str, Any]:
    def never(noise: Any) -> Any:
        return jnp.zeros_like(noise.has_ends)

    return {
        "nothing": nullcontext(),
        "the products of features": patch.object(_linear_models, "MOST_FOR_PRODUCTS", 0),
        "the levels alone": patch.object(_linear_models, "odds_of_no_slopes", lambda _: 0.0),
        "a coin's noise": patch.object(_noise.Noise, "is_coin", property(never)),
        "each arm's scale": patch.object(_linear_models.OwnSlopes, "has_scales", False),
        "optimism": patch.object(optimism, "LOOKS", 1e20),
        "the correlation": patch.object(rule, "correlation", lambda x: jnp.eye(len(x))),
        "the least cost": patch.multiple(optimism, THRIFT=0.0, LEAST_COST=0.0),
        "untried arms as free": patch.object(rule, "untried_as_free", lambda x: x.mean[1:]),
        "the reserve": patch.object(rule, "reserve_penalty", lambda *_: 0.0),
        "the factor b/target": patch.object(rule, "pressure", lambda even, _: jnp.ones_like(even)),
        "the early target": patch.object(rule, "spending_target", lambda *given: given[-1]),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=4000)
    parser.add_argument("--trials", type=int, default=128)
    parser.add_argument("--mslr", type=Path, help="played at the smallest budget only")
    parser.add_argument("--routing", type=Path, help="llm-routing.csv")
    options = parser.parse_args()
    made = [x for x in generated_instances(options.seed) if not x.env.spec.null_arm]
    instances = [x for x in made if x.name.startswith(GENERATED)]
    instances += applied_instances(options.seed, options.mslr, options.routing)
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
    print(pd.DataFrame(table).round(2).to_string())


if __name__ == "__main__":
    main()
