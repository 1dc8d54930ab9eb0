"""`auto` where an arm can end the run, and where a model's price changes."""

from __future__ import annotations

import argparse
import itertools
import warnings
from pathlib import Path

import numpy as np
from experiments.quality.agent_cases import AUTO, Router
from experiments.quality.auto_checks import arms, shown

import cbwk_jax as cb

DAY, DAYS_BEFORE, DOLLARS = 2000, 3, 1.0
CHANGES = {"gemini-2.5-pro": 1 / 50, "mistral-large-2512": 5.0}


def unaffordable_arm(n: int, seed: int) -> None:
    rewards, costs = np.array([0.5, 0.6, 0.9]), np.array([0.005, 0.01, 25])
    for stop in ("skip", "strict"):
        worlds = (arms(rewards[[*o]], costs[[*o]]) for o in itertools.permutations(range(3)))
        runs = [
            cb.run_trials(x, AUTO, 2000, [20], n, seed + i, stop=stop) for i, x in enumerate(worlds)
        ]
        print(f"stop={stop}: of 1200, auto earns {shown(np.ravel([x.reward for x in runs]))}")


def one_day(router: Router, agent: cb.Agent) -> np.ndarray:
    """Its mean quality, the share of its budget that it spends, and of requests that it answers."""
    found = np.mean([router.request(agent) for _ in range(DAY)], axis=0)
    agent.refill()
    return found * [1, DAY / DOLLARS, 1]


def price_change(path: Path, seeds: range) -> None:
    for model, factor in CHANGES.items():
        found = []
        for seed in seeds:
            router = Router(path, seed)
            old, new = (cb.Agent(AUTO, router.log.spec, DAY, [DOLLARS], seed) for _ in range(2))
            before = [one_day(router, old) for _ in range(DAYS_BEFORE)][-1]
            router.cost = router.cost * np.where(np.array(old.spec.arm_names) == model, factor, 1)
            found.append([before, *(one_day(router, x) for x in (old, old, new, new))])
        print(f"{model} at {factor:g} times its price: quality, share spent, share answered")
        days = "the day before", "day 1", "day 2", "a new agent's day 1", "a new agent's day 2"
        for day, columns in zip(days, np.transpose(found, (1, 2, 0)), strict=True):
            print(f"  {day}", *map(shown, columns), f"least {columns[0].min():.3f}", sep="; ")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--routing", type=Path, help="llm-routing.csv")
    parser.add_argument("--seed", type=int, default=4000)
    options = parser.parse_args()
    warnings.filterwarnings("ignore", ".*new category")
    unaffordable_arm(256, options.seed)
    if options.routing:
        price_change(options.routing, range(options.seed, options.seed + 20))


if __name__ == "__main__":
    main()
