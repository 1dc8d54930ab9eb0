"""`auto` where an arm can end the run, and where a model's price changes."""

from __future__ import annotations

import itertools
import warnings
from pathlib import Path

import numpy as np

import cbwk_jax as cb
from experiments.quality.agent_cases import AUTO, Router
from experiments.quality.auto_checks import arms
from experiments.recording import (
    ROUTING,
    parser_with_data,
    record,
    with_interval,
)

DAY, DAYS_BEFORE, DOLLARS = 2000, 3, 1.0
CHANGES = {"gemini-2.5-pro": 1 / 50, "mistral-large-2512": 5.0}


def unaffordable_arm(n: int, seed: int) -> None:
    rewards, costs = np.array([0.5, 0.6, 0.9]), np.array([0.005, 0.01, 25])
    table = {}
    for stop in ("skip", "strict"):
        worlds = (arms(rewards[[*o]], costs[[*o]]) for o in itertools.permutations(range(3)))
        runs = [
            cb.run_trials(x, AUTO, 2000, [20], n, seed + i, stop=stop) for i, x in enumerate(worlds)
        ]
        earned = with_interval([x.reward for x in runs], 0)
        table[f'`stop="{stop}"`'] = {"`auto`": earned, "Best arm": 2000 * rewards[1]}
    record("auto/unaffordable", "Reward", table, "{:,.0f}")


def one_day(router: Router, agent: cb.Agent) -> float:
    """The day's mean quality."""
    quality = np.mean([router.request(agent)[0] for _ in range(DAY)])
    agent.refill()
    return float(quality)


def price_change(path: Path, seeds: range) -> None:
    table = {}
    for model, factor in CHANGES.items():
        found = []
        for seed in seeds:
            router = Router(path, seed)
            old, new = (cb.Agent(AUTO, router.log.spec, DAY, [DOLLARS], seed) for _ in range(2))
            before = [one_day(router, old) for _ in range(DAYS_BEFORE)][-1]
            router.cost = router.cost * np.where(np.array(old.spec.arm_names) == model, factor, 1)
            found.append([before, *(one_day(router, x) for x in (old, old, new, new))])
        days = "The day before", "Day 1", "Day 2", "A new agent's day 1", "Its day 2"
        row = zip(days, map(with_interval, np.transpose(found)), strict=True)
        table[f"{model} costs {factor:g} times as much"] = dict(row)
    record("auto/price_change", "Mean quality", table)


def main() -> None:
    parser = parser_with_data(__doc__)
    parser.add_argument("--seed", type=int, default=4000)
    options = parser.parse_args()
    warnings.filterwarnings("ignore", ".*new category")
    unaffordable_arm(256, options.seed)
    price_change(options.data / ROUTING, range(options.seed, options.seed + 20))


if __name__ == "__main__":
    main()
