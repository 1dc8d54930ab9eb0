"""`auto` on textbook problems and routing, beside the fixed baselines; and `bayes`'s coverage."""

from __future__ import annotations

import argparse
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from experiments.quality.leaderboard_cells import routing

import cbwk_jax as cb
from cbwk_jax.core.intervals import half_width

DOLLARS = (0.2, 0.5, 1, 2, 5, 20)


def shown(values: Any) -> str:
    values = np.asarray(values, float)
    return f"{values.mean():.5g} ± {half_width(values.std(ddof=1), len(values)):.2g}"


def arms(rewards: Any, costs: Any, **options: Any) -> Any:
    return cb.envs.table(None, [rewards], np.reshape(costs, (1, -1, 1)), **options)


def contenders(env: Any) -> dict[str, Any]:
    return {
        "auto": cb.policies.auto(),
        "paced": cb.policies.paced(cb.oracles.ridge()),
        "best arm (knows the means)": cb.policies.best_mix(env, one_arm=True),
        "best mix (knows the means)": cb.policies.best_mix(env),
    }


def textbook(n: int, seed: int) -> None:
    coins = arms([0.3, 0.6, 0.9], [0.1, 0.3, 0.9], noise="bernoulli", null_arm=True)
    problems = [
        ("3 Bernoulli arms, T = 2000", coins, 2000, 600),
        ("3 Bernoulli arms, T = 32,000", coins, 32_000, 9600),
        ("3 noiseless arms", arms([0.8, 0.85, 0.9], [1, 1, 1]), 500, 500),
    ]
    random = np.random.RandomState(seed)
    for _ in range(3):
        costs = np.geomspace(1e-3, 1, 12)
        rewards = np.linspace(0.4, 0.85, 12) + random.normal(0, 0.04, 12)
        dozen = arms(rewards, costs, noise=["bernoulli", 0])
        problems += [(f"12 arms, b = {b}", dozen, 5000, 5000 * b) for b in (0.003, 0.03, 0.3)]
    for name, env, horizon, budget in problems:
        value = cb.fluid_value(env, horizon, [budget]).item()
        print(f"{name}: % of {value:.0f}", end="")
        for label, policy in contenders(env).items():
            rewards = cb.run_trials(env, policy, horizon, [budget], n, seed).reward[0]
            print(f"; {label} {shown(100 * rewards / value)}", end="")
        print(flush=True)


def on_routing(path: Path, n: int, seed: int) -> None:
    for title, env in {"features": routing(path), "none": routing(path, features=[])}.items():
        results = cb.sweep(env, contenders(env), 5000, DOLLARS, n, seed, progress=False)
        print(f"\nRouting with {title}\n{cb.summary(results).to_string()}")
        print(
            cb.compare(results, "best mix (knows the means)").query("policy == 'auto'").to_string()
        )
    frame, columns = pd.read_csv(path), {"context": "prompt", "arm": "model"}
    for title, changed in {
        "as it is": frame,
        "arms reversed": frame.sort_values(["prompt", "model"], ascending=[True, False]),
        "rewards x 1e6": frame.assign(quality=frame.quality * 1e6),
        "costs x 1e6": frame.assign(cost_usd=frame.cost_usd * 1e6),
    }.items():
        env = cb.envs.from_frame(
            changed, reward="quality", costs="cost_usd", features="task", **columns
        )
        budget = changed.cost_usd.max() / frame.cost_usd.max()
        rewards = cb.run_trials(env, cb.policies.auto(), 5000, [budget], n, seed).reward[0]
        print(f"At $1, {title}: {shown(rewards / changed.quality.max())}")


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
            print(f"Noise {noise}: the intervals cover {covered:.1%} of the played arms' {name}s")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=4000)
    parser.add_argument("--trials", type=int, default=256)
    parser.add_argument("--routing", type=Path, help="llm-routing.csv")
    options = parser.parse_args()
    textbook(options.trials, options.seed)
    coverage(options.trials, options.seed)
    if options.routing:
        on_routing(options.routing, options.trials, options.seed)


if __name__ == "__main__":
    main()
