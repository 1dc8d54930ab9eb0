"""How often `evaluate` covers what a real `Agent` earns, over many logs."""

from __future__ import annotations

import tempfile
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

import cbwk_jax as cb
from experiments.recording import (
    ROUTING,
    listed,
    parser_with_data,
    record,
)

AUTO, RULES = cb.policies.auto(), ["ipw", "snipw", "direct", "doubly_robust"]
COLUMNS = {"arm": "model", "reward": "quality", "costs": "cost_usd"}
FEATURES = ["task", "prompt_chars", "prompt_digits"]
Random = np.random.RandomState


@dataclass
class World:
    """Equally likely `contexts`, with mean `rewards` and `costs` `[X, A]`.

    With `sizes`, a reward is 0 or else exponential with that mean. With `coins` it is 0 or 1.
    """

    arms: list[str]
    contexts: pd.DataFrame
    rewards: np.ndarray
    costs: np.ndarray
    coins: bool = True
    sizes: float | None = None

    def reward(self, random: Random, rows: Any, arms: Any) -> Any:
        mean = self.rewards[rows, arms]
        if self.sizes:
            is_sale = random.random_sample(np.shape(mean)) < mean / self.sizes
            return is_sale * random.exponential(self.sizes, np.shape(mean))
        return 1.0 * (random.random_sample(np.shape(mean)) < mean) if self.coins else mean

    def log(self, chances: Any, n: int, seed: int) -> cb.Log:
        """By a logger with these probabilities in each context."""
        random = Random(seed)
        rows = random.randint(len(self.contexts), size=n)
        chances = np.broadcast_to(chances, self.rewards.shape)[rows]
        arms = (chances.cumsum(axis=1)[:, :-1] < random.rand(n, 1)).sum(axis=1)
        frame = self.contexts.iloc[rows].assign(
            arm=np.array(self.arms)[arms],
            probability=chances[np.arange(n), arms],
            reward=self.reward(random, rows, arms),
            cost=self.costs[rows, arms],
        )
        return cb.read_log(frame, arms=self.arms, features=list(self.contexts))

    def features(self, log: cb.Log) -> list[Any]:
        return [log.encoder(row) for _, row in self.contexts.iterrows()]

    def serve(self, agent: cb.Agent, features: list[Any], n: int, random: Random) -> float:
        """The sum of the mean rewards of the agent's choices."""
        earned, rows = 0.0, random.randint(len(features), size=n)
        rewards = self.reward(random, rows[:, None], np.arange(len(self.arms)))
        for row, each in zip(rows.tolist(), rewards.tolist(), strict=True):
            if (arm := (choice := agent.act(features[row])).arm) is not None:
                agent.learn(choice.id, each[arm], self.costs[row, arm])
                earned += self.rewards[row, arm]
        return earned


@dataclass
class Case:
    """Each policy has its methods. `run` holds the arguments that an `Agent` takes too."""

    world: World
    logs: Callable[[int], cb.Log]
    policies: dict[str, tuple[Any, list[str]]]
    run: dict[str, Any]


def plain(rewards: list[float], costs: list[float]) -> World:
    arms = list("abc"[: len(costs)])
    return World(arms, pd.DataFrame(index=[0]), np.array([rewards]), np.array([costs]))


def with_fixed_arms(world: World, learners: list[str]) -> dict[str, tuple[Any, list[str]]]:
    fixed = {f"always {arm}": (cb.policies.fixed(arm), RULES) for arm in world.arms}
    return {"auto": (AUTO, learners), **fixed}


def emails() -> Case:
    """Generated with the size and the mean spending of Hillstrom's trial, in which 1% buy."""
    history = np.linspace(0.5, 1.5, 5)
    rewards, costs = np.outer(history, [1.42, 0.65, 1.08]), np.tile([0.1, 0, 0.1], (5, 1))
    world = World(["men", "none", "women"], pd.DataFrame({"history": history}), rewards, costs)
    world.sizes, policies = 116.0, with_fixed_arms(world, ["replay", "bootstrap"])
    logs = partial(world.log, 1 / 3, 64_000)
    return Case(world, logs, policies, {"horizon": 5000, "budgets": [100]})


def agents_log(world: World, play: Callable[..., None], seed: int, **settings: Any) -> cb.Log:
    spec = world.log(1 / len(world.arms), 1000, 0).spec
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "log.jsonl")
        play(cb.Agent(AUTO, spec, seed=seed, log=path, full_sync=False, **settings), Random(seed))
        return cb.read_log(path)


def days() -> Case:
    """200 days of 260 requests, where the agent expects 200."""
    world = plain([0.3, 0.6, 0.9], [0.01, 0.3, 1])

    def play(agent: cb.Agent, random: Random) -> None:
        for _ in range(200):
            world.serve(agent, [None], 260, random)
            agent.refill(horizon=200)

    logs = partial(agents_log, world, play, horizon=200, budgets=30, explore=0.1)
    run = {"horizon": 1000, "budgets": [150], "periods": 5}
    return Case(world, logs, with_fixed_arms(world, ["bootstrap"]), run)


def clicks() -> Case:
    """A click comes up to 3,000 requests late, and nothing else is heard of a reward."""
    world, n = plain([0.1, 0.11], [0.1, 0.1]), 30_000

    def play(agent: cb.Agent, random: Random) -> None:
        due = defaultdict(list)
        for t in range(n):
            agent.learn((choice := agent.act()).id, cost=0.1)
            if world.reward(random, 0, choice.arm):
                due[t + random.randint(3000)].append(choice.id)
            for id in due.pop(t, []):
                agent.learn(id, reward=1)

    settings = {"explore": 0.2, "default_reward": 0, "expire_after": 5000}
    logs = partial(agents_log, world, play, horizon=n, budgets=n, **settings)
    run = {"horizon": 50, "budgets": [50]}
    return Case(world, logs, with_fixed_arms(world, ["replay", "bootstrap"]), run)


def explored(best: np.ndarray, n_arms: int) -> np.ndarray:
    """The probabilities of a logger that explores in 5% of rounds."""
    return 0.05 / n_arms + 0.95 * np.eye(n_arms)[best]


def curved(n_days: float) -> Case:
    """Rewards and costs that no linear model fits, and a logger that follows the context."""
    x, z = Random(0).uniform(-1, 1, (2, 400))
    rewards = [0.35 + 0 * x, 0.2 + 0.7 * x**2, 0.5 + 0.4 * np.sign(x * z), 0.9 - 0.8 * abs(z)]
    costs = [0.02 + 0 * x, 0.1 + 0.4 * z**2, 0.5 + 0.3 * np.cos(4 * x), 0.2 + 0.6 * (x > 0.5)]
    contexts = pd.DataFrame({"x": x, "z": z})
    world = World(list("abcd"), contexts, np.transpose(rewards), np.transpose(costs))
    chances = explored((world.rewards - world.costs).argmax(axis=1), 4)
    trees = cb.policies.paced(cb.oracles.boosted_trees())
    learners = {"auto": AUTO, "aupd": cb.policies.aupd(cb.oracles.ridge()), "trees": trees}
    policies = {name: (policy, ["bootstrap"]) for name, policy in learners.items()}
    policies["always b"] = cb.policies.fixed("b"), RULES
    logs = partial(world.log, chances, int(1000 * n_days))
    return Case(world, logs, policies, {"horizon": 1000, "budgets": [150]})


def routing(path: Path, logger: str) -> Case:
    """The skewed logger favours the cheapest model on short prompts, and the next on long ones.

    The one that explores has 20 times the horizon in rows, and the others 80 times.
    """
    table = pd.read_csv(path).sort_values(["prompt", "model"])
    rewards, costs = (table[x].to_numpy().reshape(-1, 4) for x in ("quality", "cost_usd"))
    contexts, arms = table[FEATURES][::4].reset_index(drop=True), list(table.model[:4])
    world, ranks = World(arms, contexts, rewards, costs, False), costs.mean(0).argsort().argsort()
    is_long = (contexts.prompt_chars > contexts.prompt_chars.median()).to_numpy()
    skewed = np.where(is_long[:, None], [0.15, 0.6, 0.2, 0.05], [0.7, 0.15, 0.1, 0.05])
    chances = {
        "uniform": np.full((1, 4), 0.25),
        "skewed": skewed,
        "explores": explored(1 * is_long, 4),
    }
    is_short = logger == "explores"
    logs = partial(world.log, chances[logger][:, ranks], 10_000 if is_short else 40_000)
    policies = with_fixed_arms(world, ["bootstrap"] + ["replay"] * (not is_short))
    run = {"horizon": 500, "budgets": [0.2], "greatest_cost": costs.max(axis=0)}
    return Case(world, logs, policies, run)


def deployed(case: Case, policy: Any, log: cb.Log, features: list[Any], seed: int) -> float:
    agent = cb.Agent(policy, log.spec, seed=seed, **case.run)
    return case.world.serve(agent, features, case.run["horizon"], Random(seed))


def estimates(case: Case, n_logs: int, n_runs: int, seed: int) -> Iterator[pd.DataFrame]:
    """Each log's answers, beside what agents with that log's spec then earn."""
    for i in range(seed, seed + n_logs):
        log = case.logs(i)
        features = case.world.features(log) if log.encoder else [None]
        for name, (policy, methods) in case.policies.items():
            runs = range(1000 * i + 10**8, 1000 * i + 10**8 + n_runs)
            earned = np.mean([deployed(case, policy, log, features, run) for run in runs])
            found = cb.evaluate(log, {name: policy}, method=methods, seed=i, **case.run)
            yield found.assign(earned=earned)


def coverage(case: Case, n_logs: int, n_runs: int, seed: int) -> dict[str, dict[str, str]]:
    """A row for each method and learning policy. The rules share theirs, which gives a range."""
    with warnings.catch_warnings(action="ignore"):
        found = pd.concat(estimates(case, n_logs, n_runs, seed), ignore_index=True)
    truth = found.groupby("policy").earned.transform("mean")
    measures = {
        "Answered": found.reward.notna(),
        "Covered": (found.reward_low <= truth) & (truth <= found.reward_high),
        "Half-width": (found.reward_high - found.reward_low) / 2 / truth,
        "Bias": found.reward / truth - 1,
    }
    kind = found.policy.where(~found.method.isin(RULES), "rules") + ", by `" + found.method + "`"
    cells = pd.DataFrame(measures).groupby([kind.rename("kind"), found.policy], sort=False).mean()

    def span(values: pd.Series) -> str:
        ends = (listed(x, "{:.1%}") for x in (values.min(), values.max()))
        return " to ".join(dict.fromkeys(ends))

    return cells.groupby("kind", sort=False).agg(span).to_dict("index")


def open_bandit(folder: Path) -> None:
    """The Open Bandit Dataset's Thompson policy, judged from its uniform log."""
    columns = {"arm": "item_id", "probability": "propensity_score", "reward": "click"}
    log = cb.read_log(folder / "open-bandit-random.csv.gz", costs=None, **columns)
    table = pd.read_csv(folder / "open-bandit-thompson.csv")
    found = cb.evaluate(log, {"thompson": table}, method=["ipw", "snipw"]).set_index("method")
    rows = {
        f"`{method}`": {"Clicks a round": x.reward, "Low": x.reward_low, "High": x.reward_high}
        for method, x in found.iterrows()
    }
    rows["Open Bandit Pipeline"] = {"Clicks a round": 0.004553}
    record("logs/open_bandit", "Method", rows, "{:.6f}")


def main() -> None:
    parser = parser_with_data(__doc__)
    loggers = ["uniform", "skewed", "explores"]
    generated = ["emails", "days", "clicks", "curved"]
    parser.add_argument("case", choices=[*generated, *loggers, "open_bandit"])
    parser.add_argument("--days", type=float, default=20, help="in the log of the curved world")
    parser.add_argument("--logs", type=int, default=100)
    parser.add_argument("--runs", type=int, default=2, help="of an agent, for each log")
    parser.add_argument("--seed", type=int, default=7000)
    options = parser.parse_args()
    if options.case == "open_bandit":
        return open_bandit(options.data)
    cases = {"emails": emails, "days": days, "clicks": clicks}
    cases |= {"curved": partial(curved, options.days)}
    cases |= {logger: partial(routing, options.data / ROUTING, logger) for logger in loggers}
    table = coverage(cases[options.case](), options.logs, options.runs, options.seed)
    record(f"logs/{options.case}", "Policy and method", table)


if __name__ == "__main__":
    main()
