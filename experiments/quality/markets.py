"""Markets: six published cells, and `auto` among other learners."""

from __future__ import annotations

import argparse
from typing import Any

import jax.numpy as jnp
import numpy as np

import cbwk_jax as cb
from cbwk_jax import policies
from experiments.recording import record, with_interval

HORIZON, BUDGET = 5000, 20_000
# From Rawat (arXiv:2306.09437): the rule, s, the bidders, m, the revenue and the liquid welfare.
PUBLISHED = {
    9: ("second_price", 0, 4, 0.25, 3258.6, 3257.9),
    21: ("second_price", 1, 2, 1, 2252.8, 4349.4),
    25: ("second_price", 1, 4, 0.25, 3363.5, 3522.7),
    33: ("first_price", 0, 2, 0.25, 1651.0, 1651.0),
    45: ("first_price", 0, 4, 1, 12644.1, 4844.7),
    57: ("first_price", 1, 4, 0.25, 3291.2, 3291.3),
}
PERIODS, ROUNDS, BURN_IN = 100, 1000, 10
TICKS = 1000  # bids in a unit of value, since that market's bids are continuous


@cb.component
class DualPacing(cb.types.Policy):
    """Rawat's bidder. It bids v/(s + μ), and then μ ← μ exp((payment − B/T)/√1000)."""

    shift: Any

    def init(self, problem: Any, draws: Any) -> Any:
        return jnp.ones(1)

    def decide(self, problem: Any, dual: Any, seen: Any, draws: Any) -> Any:
        arm = problem.spec.auction.greatest_within(seen.features[0, 0] / (self.shift + dual[0]))
        return cb.types.Decision(arm, 0.0, jnp.zeros(1), 1.0)

    def update(self, problem: Any, dual: Any, seen: Any, decision: Any, feedback: Any) -> Any:
        excess = (feedback.cost - problem.rate) / TICKS
        return jnp.clip(dual * jnp.exp(excess / ROUNDS**0.5), 1e-4, 100)


def published_run(cell: int, seed: int) -> np.ndarray:
    """The mean revenue and liquid welfare of a period, on the published market's own values."""
    rule, shift, n, multiple = PUBLISHED[cell][:4]
    random = np.random.default_rng(420_000 + 1000 * cell + seed)
    levels = random.uniform(0.5, 1.5, n)
    values = np.exp(levels[:, None] + 0.5 * random.standard_normal((PERIODS, n, ROUNDS)))
    budgets = TICKS * PERIODS * ROUNDS * multiple * np.exp(levels + 0.125)
    rivals = [cb.Bidder(policy := DualPacing(np.float32(shift)), x) for x in budgets[1:]]
    rows = TICKS * values.transpose(0, 2, 1).reshape(-1, n)
    env = cb.envs.market(rows, rivals, bids=range(1, 100_001), rule=rule, order="given")
    recorded = cb.run_trials(env, policy, len(rows), budgets[:1], periods=PERIODS).curve.recorded
    totals = np.array([recorded[name][0, 0] for name in ("revenue", "liquid_welfare")], float)
    return (totals[:, -1] - totals[:, BURN_IN - 1]) / (PERIODS - BURN_IN) / TICKS


def published() -> dict[str, Any]:
    rows = {}
    for cell, (rule, shift, n, multiple, *known) in PUBLISHED.items():
        found = np.mean([published_run(cell, seed) for seed in range(8)], axis=0)
        rows[f"{cell}: {rule.replace('_', ' ')}, s = {shift}, N = {n}, m = {multiple}"] = {
            "Revenue": f"{found[0]:,.1f} ({known[0]:,.1f})",
            "Liquid welfare": f"{found[1]:,.1f} ({known[1]:,.1f})",
            "Greater difference": f"{abs(found / known - 1).max():.3%}",
        }
    return rows


def lognormal_values(n_bidders: int, seed: int = 9000) -> np.ndarray:
    """50,000 rows. Each appears in every rotation, so that the table favours no seat."""
    drawn = np.random.default_rng(seed).standard_normal((50_000 // n_bidders, n_bidders))
    normal = np.vstack([np.roll(drawn, i, axis=1) for i in range(n_bidders)])
    return np.minimum(10 * np.exp(1 + normal / 2), 150).astype(np.float32)


def market_of(values: np.ndarray, rival: Any, rule: str) -> Any:
    rivals = [cb.Bidder(rival, BUDGET)] * (values.shape[1] - 1)
    return cb.envs.market(values, rivals, bids=range(101), rule=rule)


def among_learners(n_trials: int, seed: int) -> dict[str, Any]:
    values, rows = lognormal_values(5, seed), {}
    auto, paced = policies.auto(), policies.paced_bid()
    multipliers = cb.grid(policies.linear_bid, multiplier=np.arange(30, 76) / 100)
    against = {
        "`paced_bid`": (paced, {"`paced_bid`": paced, "`auto`": auto}),
        "`auto`": (auto, {"`auto`": auto}),
    }
    for rule in ("first_price", "second_price"):
        for rival, (policy, named) in against.items():
            named = named | {"`linear_bid`, tuned": cb.tune(multipliers)}
            env = market_of(values, policy, rule)
            results = cb.sweep(env, named, HORIZON, [BUDGET], n_trials, seed, progress=False)
            for name in named:
                own = results.sel(policy=name, budget=BUDGET)
                least = min(own.spent.min(), own.rival_spent.min()) / BUDGET
                rows[f"{rule.replace('_', ' ')}: {name}, against four of {rival}"] = {
                    "Its reward": with_interval(own.reward, 0),
                    "A rival's": f"{own.rival_reward.mean():,.0f}",
                    "Of the hindsight value": f"{(own.reward / own.hindsight_value).mean():.1%}",
                    "Least spent": f"{least:.1%}",
                }
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=256)
    parser.add_argument("--seed", type=int, default=9000)
    options = parser.parse_args()
    record("markets/published", "Cell", published())
    record("markets/learners", "Market", among_learners(options.trials, options.seed))


if __name__ == "__main__":
    main()
