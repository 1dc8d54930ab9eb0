"""What each part of `paced` is worth, and what re-solving would add."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from scipy.stats import gmean

import cbwk_jax as cb
from cbwk_jax.policies._paced import Paced, price_scale, unit_rate
from cbwk_jax.policies._selection import Argmax
from cbwk_jax.policies._shared.composed import Composed, ComposedState, lagrangian
from cbwk_jax.types import Observation, span
from experiments.quality.leaderboard_cells import HORIZON, Instance, applied_instances
from experiments.quality.leaderboard_report import FLOOR
from experiments.recording import (
    parser_with_data,
    record,
)

KEPT_CONTEXTS = 512


@cb.component
class ResolvingState(ComposedState):
    kept: Any
    remaining: Any


@cb.component
class Resolving(Composed):
    """`paced`, which also re-solves its prices on the latest contexts, with the latest oracle."""

    def init(self, problem: Any, draws: Any) -> Any:
        kept = jnp.zeros((KEPT_CONTEXTS, problem.spec.n_arms, problem.spec.n_features))
        state = Composed.init(self, problem, draws)
        return ResolvingState(state.learned, state.pace, kept, problem.budgets)

    def advance(self, problem: Any, state: Any, seen: Any, *outcome: Any) -> Any:
        kept = state.kept.at[seen.round % KEPT_CONTEXTS].set(seen.features)
        state = replace(state, kept=kept, remaining=seen.remaining)
        return Composed.advance(self, problem, state, seen, *outcome)

    def refit_rounds(self, problem: Any) -> tuple[int, ...]:
        return (64, 128, 256, *range(500, problem.horizon, 500))

    def refit(self, problem: Any, state: Any, rounds: Any) -> Any:
        learned, pace, kept, remaining = state.learned, state.pace, state.kept, state.remaining
        now = Observation(kept[0], rounds, remaining)

        def outlook(features: Any) -> Any:
            estimate = self.learner.predict(problem, learned, replace(now, features=features))
            return self.pacing.outlook(problem, pace, now, estimate)

        rewards, costs = jax.vmap(outlook)(kept)
        weights = (jnp.arange(KEPT_CONTEXTS) < rounds) / jnp.minimum(rounds, KEPT_CONTEXTS)
        target, unit = self.pacing.target(problem, now), span(problem.spec.ranges)

        def descend(i: Any, prices: Any) -> Any:
            arms = jax.vmap(lagrangian, (0, 0, None))(
                rewards, costs, prices * unit[0] / unit[1:]
            ).argmax(1)
            spending = weights @ costs[jnp.arange(KEPT_CONTEXTS), :, arms]
            excess = jnp.clip((spending - target) / problem.rate, -1, 1)
            return jnp.maximum(
                prices + 0.2 * 0.9**i * price_scale(prices, unit_rate(problem)) * excess, 0
            )

        prices = jax.lax.fori_loop(0, 40, descend, pace.prices * pace.pressure)
        return replace(state, pace=replace(pace, prices=prices / pace.pressure))


def variants(prior: Any) -> dict[str, Any]:
    oracle = cb.oracles.ridge(beta=0.3, reg=0.1, prior=prior or 0, units="raw")
    paced = cb.policies.paced(oracle)

    def without(policy: Any = paced, **parts: Any) -> Any:
        return replace(
            policy, pacing=cb.component(type("Part", (Paced,), parts))(**vars(policy.pacing))
        )

    def fixed_step(self: Any, prices: Any, rate: Any, excess: Any, squares: Any) -> Any:
        return jnp.maximum(prices + excess / (rate * HORIZON**0.5), 0)

    full_widths = cb.policies.paced(oracle, reward_width=1, cost_width=1)
    return {
        "paced": paced,
        "charge the estimate, not the observed cost": without(
            charge=lambda self, decision, _: decision.cost_estimate
        ),
        "aim at B/T throughout": without(target=lambda self, problem, _: problem.rate),
        "leave out step 5": without(pressure=lambda self, _, target: jnp.ones_like(target)),
        "move prices by AUPD's step, 1/V": without(move=fixed_step),
        "start prices at 0": without(first_prices=lambda self, rate: 0 * rate),
        "keep the widths from shrinking": without(share_left=lambda *_: 1.0),
        "use the oracle's full widths": without(full_widths, share_left=lambda *_: 1.0),
        "use no widths": cb.policies.paced(oracle, reward_width=0, cost_width=0),
        "ignore what it can pay for": replace(paced, selection=Argmax()),
        "never plan to end early": without(may_end_early=lambda *_: False),
        "also re-solve the prices on the last 512 contexts": Resolving(
            paced.learner, paced.pacing, paced.selection
        ),
    }


def linear_instances(seed: int, null_arm: bool = True) -> list[Instance]:
    """1 to 4 resources, each with a different quarter of 5 to 20 arms and of 4 to 16 features."""
    random = np.random.RandomState(seed)
    arms = random.permutation(random.randint([5, 9, 13, 17], [9, 13, 17, 21]))
    features = random.permutation(random.randint([4, 7, 10, 13], [7, 10, 13, 17]))
    return [
        Instance(
            f"linear A={a} d={d} K={k}",
            cb.envs.linear(n_arms=a, n_features=d, n_resources=k, null_arm=null_arm, seed=seed + k),
        )
        for k, a, d in zip((1, 2, 3, 4), arms, features, strict=True)
    ]


def main() -> None:
    parser = parser_with_data(__doc__)
    parser.add_argument("--seed", type=int, default=1000)
    parser.add_argument("--trials", type=int, default=64)
    options, ratios = parser.parse_args(), []
    routing = [x for x in applied_instances(options.seed, options.data) if x.name == "routing"]
    linear = linear_instances(options.seed) + linear_instances(options.seed, null_arm=False)
    for instance in linear + routing:
        policies = variants((1, 0) if instance.name == "routing" else None)
        results = cb.sweep(
            instance.env, policies, HORIZON, instance.budgets, options.trials, options.seed
        )
        regret = (100 * results.regret.mean("trial") / results.fluid_value.mean("trial")).clip(
            FLOOR
        )
        ratios.append((regret / regret.sel(policy="paced")).values)
    groups = {"Linear": ratios[:4], "Linear, no null arm": ratios[4:8], "Routing": ratios[8:]}
    table = pd.DataFrame({name: gmean(x, axis=(0, 2)) for name, x in groups.items()}, [*policies])
    record("ablations/paced", "Change", table.drop("paced").sort_values("Linear", ascending=False))


if __name__ == "__main__":
    main()
