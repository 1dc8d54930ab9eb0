"""`auto` on textbook problems and routing, beside the fixed baselines; and `bayes`'s coverage."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

import cbwk_jax as cb
from experiments.quality.leaderboard_cells import routing
from experiments.recording import (
    ROUTING,
    parser_with_data,
    record,
    with_interval,
)

DOLLARS = (0.2, 0.5, 1, 2, 5, 20)


def arms(rewards: Any, costs: Any, **options: Any) -> Any:
    return cb.envs.table(None, [rewards], np.reshape(costs, (1, -1, 1)), **options)


def contenders(env: Any) -> dict[str, Any]:
    return {
        "`auto`": cb.policies.auto(),
        "`paced`": cb.policies.paced(cb.oracles.ridge()),
        "best arm, knowing the means": cb.policies.best_mix(env, one_arm=True),
        "best mix, knowing the means": cb.policies.best_mix(env),
    }


def textbook(n: int, seed: int) -> None:
    coins = arms([0.3, 0.6, 0.9], [0.1, 0.3, 0.9], noise="bernoulli", null_arm=True)
    problems = [
        ("3 Bernoulli arms, T = 2000", coins, 2000, 600),
        ("3 Bernoulli arms, T = 32,000", coins, 32_000, 9600),
        ("3 noiseless arms", arms([0.8, 0.85, 0.9], [1, 1, 1]), 500, 500),
    ]
    random = np.random.RandomState(seed)
    for i in (1, 2, 3):
        costs = np.geomspace(1e-3, 1, 12)
        rewards = np.linspace(0.4, 0.85, 12) + random.normal(0, 0.04, 12)
        dozen = arms(rewards, costs, noise=["bernoulli", 0])
        problems += [
            (f"12 arms, draw {i}, b = {b}", dozen, 5000, 5000 * b) for b in (0.003, 0.03, 0.3)
        ]
    table = {}
    for name, env, horizon, budget in problems:
        results = cb.sweep(env, contenders(env), horizon, [budget], n, seed, progress=False)
        table[name] = (100 * results.reward / results.fluid_value).mean(["budget", "trial"])
    shares = pd.DataFrame({name: row.to_series() for name, row in table.items()}).T
    record("auto/textbook", "Reward, % of Tν", shares, "{:.1f}")


def on_routing(path: Path, n: int, seed: int) -> None:
    env, table = routing(path), {}
    entries = {name: (env, policy) for name, policy in contenders(env).items()}
    entries["`auto`, with no features"] = routing(path, features=[]), cb.policies.auto()
    for name, (env, policy) in entries.items():
        rewards = cb.run_trials(env, policy, 5000, DOLLARS, n, seed).reward
        table[name] = {
            f"${x:.2f}": with_interval(row, 0) for x, row in zip(DOLLARS, rewards, strict=True)
        }
    record("auto/routing", "Total quality, at a budget of", table)


def in_other_units(path: Path, n: int, seed: int) -> None:
    frame, columns, table = pd.read_csv(path), {"context": "prompt", "arm": "model"}, {}
    for title, changed in {
        "as it is": frame,
        "with the arms reversed": frame.sort_values(["prompt", "model"], ascending=[True, False]),
        "with rewards × 10⁶": frame.assign(quality=frame.quality * 1e6),
        "with costs × 10⁶": frame.assign(cost_usd=frame.cost_usd * 1e6),
    }.items():
        env = cb.envs.from_frame(
            changed, reward="quality", costs="cost_usd", features="task", **columns
        )
        budget = changed.cost_usd.max() / frame.cost_usd.max()
        rewards = cb.run_trials(env, cb.policies.auto(), 5000, [budget], n, seed).reward[0]
        table[title] = {"Total quality at $1": with_interval(rewards / changed.quality.max(), 1)}
    record("auto/units", "The routing table", table)


@cb.component
class Watching(cb.types.Policy):
    """Plays as `auto` does, and reports one of the bounds on the arm's reward and costs."""

    inner: Any
    bound: str = cb.static()

    def init(self, *start: Any) -> Any:
        return self.inner.init(*start)

    def decide(self, problem: Any, state: Any, observation: Any, draws: Any) -> Any:
        arm = self.inner.decide(problem, state, observation, draws).arm
        estimate = self.inner.learner.predict(problem, state.learned, observation)
        bounds = getattr(estimate, self.bound)[:, arm]
        return cb.types.Decision(arm, bounds[0], bounds[1:], 1.0)

    def update(self, problem: Any, state: Any, seen: Any, decision: Any, outcome: Any) -> Any:
        own = self.inner.decide(problem, state, seen, None)
        return self.inner.update(problem, state, seen, own, outcome)


def coverage(n: int, seed: int) -> None:
    table: dict[str, dict[str, float]] = {}
    for noise in (0.01, 0.3, "bernoulli"):
        env = cb.envs.linear(noise=noise, seed=seed)
        low, high = (
            cb.run_trials(
                env, Watching(cb.policies.auto(), b), 2000, [600], n, seed, trace=True
            ).trace
            for b in ("lower", "upper")
        )
        paid = np.asarray((low.action >= 0) & (low.action == high.action))
        for name in ("reward", "cost"):
            a, b = (getattr(trace, f"{name}_estimate") for trace in (low, high))
            mean = getattr(low, f"{name}_mean")
            covered = np.asarray((a <= mean) & (mean <= b))[paid].mean()
            table.setdefault(str(noise), {})[f"Mean {name}s covered"] = covered
    record("auto/coverage", "Noise", table, "{:.1%}")


def main() -> None:
    parser = parser_with_data(__doc__)
    parser.add_argument("--seed", type=int, default=4000)
    parser.add_argument("--trials", type=int, default=256)
    options = parser.parse_args()
    textbook(options.trials, options.seed)
    coverage(options.trials, options.seed)
    on_routing(options.data / ROUTING, options.trials, options.seed)
    in_other_units(options.data / ROUTING, options.trials, options.seed)


if __name__ == "__main__":
    main()
