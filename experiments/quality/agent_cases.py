"""An agent at its defaults in the cases where money or requests were at risk."""

from __future__ import annotations

import multiprocessing
import tempfile
import warnings
from collections import deque
from collections.abc import Iterator
from datetime import datetime, timedelta
from pathlib import Path
from typing import Any
from zoneinfo import ZoneInfo

import numpy as np
import pandas as pd

import cbwk_jax as cb
from experiments.quality.auto_checks import arms
from experiments.quality.routing_protocol import PUBLISHED, play, prompts
from experiments.recording import (
    PROMPTS,
    ROUTING,
    listed,
    parser_with_data,
    record,
    with_interval,
)

AUTO, PARIS = cb.policies.auto(), ZoneInfo("Europe/Paris")


class Router:
    """A log of 4,000 uniform rows gives the spec, and requests are random prompts of the file."""

    def __init__(self, path: Path, seed: int) -> None:
        frame, self.random = pd.read_csv(path), np.random.default_rng(seed)
        rows = frame.sample(4000, replace=True, random_state=seed).assign(probability=0.25)
        columns = {"arm": "model", "reward": "quality", "costs": "cost_usd"}
        self.log = cb.read_log(rows, features=["task", "prompt_chars"], **columns)
        table, models = frame.set_index(["prompt", "model"]), list(self.log.spec.arm_names)
        self.quality, self.cost = (
            table[x].unstack()[models].values for x in ("quality", "cost_usd")
        )
        requests = frame.drop_duplicates("prompt").sort_values("prompt").to_dict("records")
        self.features = [self.log.encoder(row) for row in requests]

    def request(self, agent: cb.Agent) -> tuple[float, float, bool]:
        """Its quality and cost, and whether it was answered."""
        x = self.random.integers(len(self.features))
        if (choice := agent.act(self.features[x])).arm is None:
            return 0.0, 0.0, False
        agent.learn(
            choice.id, *(outcome := (self.quality[x, choice.arm], self.cost[x, choice.arm]))
        )
        return *outcome, True


def burst(folder: Path, seeds: range) -> Iterator[tuple[str, str]]:
    known = arms([0.3, 0.9], [0, 1]).spec
    by_hand = cb.types.Spec(known.ranges, 2, 1, shared_context=True)
    for name, spec in {"a table's spec": known, "ranges alone": by_hand}.items():
        agent, only = cb.Agent(AUTO, spec, 1000, [10]), [False, True]
        agent.learn(agent.act(available=only).id, 0.9, 0.0)
        spent = sum(agent.act(available=only).arm is not None for _ in range(200))
        yield (
            f"After one call is reported as free, 200 choices that cost 1 are opened on a budget "
            f"of 10, with {name}",
            f"It makes {spent} of them",
        )


def coupons(folder: Path, seeds: range) -> Iterator[tuple[str, str]]:
    faces, chances, found = np.array([0, 5, 10]), np.array([0.05, 0.1, 0.15]), []
    for seed in seeds:
        random, waiting = np.random.default_rng(seed), deque()
        given = random.integers(3, size=6000)
        used = random.random(6000) < chances[given]
        rows = {
            "arm": faces[given],
            "probability": 1 / 3,
            "reward": used,
            "cost": used * faces[given],
        }
        agent = cb.Agent(AUTO, cb.read_log(pd.DataFrame(rows)).spec, 10_000, [1000], seed)
        for t in range(12_000):
            waiting.extend([agent.act()] if t < 10_000 else [])
            if t >= 2000 and (choice := waiting.popleft()).arm is not None:
                is_used = float(random.random() < chances[choice.arm])
                agent.learn(choice.id, is_used, is_used * faces[choice.arm])
        found.append([agent.status()["refusals"], agent.spent[0] / 1000])
    refused, spent = np.transpose(found)
    yield (
        "Coupons of $0, $5 and $10 for 10,000 customers, whose outcomes come 2,000 requests late",
        f"It refuses at most {refused.max():.0f}, and spends {spent.mean():.0%} of the budget "
        f"({spent.min():.0%} to {spent.max():.0%})",
    )


def exploration(folder: Path, seeds: range) -> Iterator[tuple[str, str]]:
    for explore in (0.0, 0.05):
        found = []
        for seed in seeds:
            router = Router(folder / ROUTING, seed)
            agent = cb.Agent(AUTO, router.log.spec, 5000, [1], seed, explore=explore)
            found.append(np.mean([router.request(agent) for _ in range(5000)], axis=0))
        quality, cost, answered = np.transpose(found)
        yield (
            f"The router on $1 for 5,000 requests, with `explore={explore:g}`",
            f"It answers at least {answered.min():.2%}, at a quality of {with_interval(quality)}, "
            f"and spends at most ${5000 * cost.max():.3f}",
        )


def mispriced(folder: Path, seeds: range) -> Iterator[tuple[str, str]]:
    rewards, costs, found = [0.3, 0.9], [0.001, 0.01], []
    for seed in seeds:
        agent, wrong = cb.Agent(AUTO, arms(rewards, costs).spec, 1000, [5], seed), [6.0]
        found.append(plays := [0] * 4)
        for day in range(4):
            for choice in (agent.act() for _ in range(1000)):
                if (arm := choice.arm) is not None:
                    agent.learn(
                        choice.id, rewards[arm], wrong.pop() if arm and wrong else costs[arm]
                    )
                    plays[day] += arm
            agent.refill()
    yield (
        "One call on the first day is mispriced at 6, on a daily budget of 5 that allows 444 plays",
        f"The arm's fewest plays on each day are {listed(np.min(found, axis=0), '{}')}",
    )


def arrivals(day: datetime, n: int, has_peak: bool, random: Any) -> Iterator[float]:
    """With a peak, the afternoon has nine times the night's traffic."""
    start, end = day.timestamp(), (day + timedelta(1)).timestamp()
    grid = np.linspace(0, 1, 1001)
    rate = 1 + 0.8 * has_peak * np.cos(2 * np.pi * (grid - 15 / 24))
    shares = np.interp(np.sort(random.random(n)), rate.cumsum() / rate.sum(), grid)
    yield from start + (end - start) * shares


def busy_days(folder: Path, seeds: range) -> None:
    """Ten days, of which the fourth has 23 or 25 hours. The forecast is 2,000 requests a day.

    Beside it plays an agent that is told each day's number of requests.
    """
    table = {}
    for budget, has_peak in (1, False), (0.4, True):
        found, now = [], [0.0]
        for seed in seeds:
            router = Router(folder / ROUTING, seed)
            first = datetime(2026, *[(3, 26), (10, 22)][seed % 2], tzinfo=PARIS)
            now[0], daily = first.timestamp(), {"every": "day", "timezone": "Europe/Paris"}
            given = AUTO, router.log.spec, 2000, [budget], seed
            agent, told = cb.Agent(*given, clock=lambda x=now: x[0], **daily), cb.Agent(*given)
            for day, n in enumerate(router.random.choice([1000, 1400, 2000, 2800, 4000], 10)):
                times, done = arrivals(first + timedelta(day), n, has_peak, router.random), []
                told.refill(horizon=n)
                for now[0] in times:
                    done.append([*router.request(agent)[1:], router.request(told)[1]])
                found.append([n, *np.mean(done, axis=0) * [n / budget, 1, n / budget]])
        days = pd.DataFrame(found, columns=["requests", "spent", "answered", "told"])
        days = days.groupby("requests")
        case = f"${budget:.2f} a day, {'with an afternoon peak' if has_peak else 'even traffic'}"
        table[f"**{case}**: mean share spent"] = days.spent.mean()
        table[f"{case}: the same, if it is told each day's requests"] = days.told.mean()
        table[f"{case}: least share spent"] = days.spent.min()
        table[f"{case}: greatest share spent"] = days.spent.max()
        table[f"{case}: least share answered"] = days.answered.min()
    rows = pd.DataFrame(table).T.rename(columns="{:,}".format)
    record("agent/days", "Requests in the day", rows, "{:.1%}")


def workers(folder: Path, seeds: range) -> Iterator[tuple[str, str]]:
    """Four processes take turns at random, as they get the store's lock."""
    val, test, *table = prompts(folder / PROMPTS)
    spec = cb.envs.table(table[0], table[1], table[2][..., None]).spec
    horizon, fork = len(val) + len(test), multiprocessing.get_context("fork")

    def work(agent: cb.Agent, rows: np.ndarray, results: Any) -> None:
        results.put(play(agent, rows, table)[0] * len(rows))

    def together(agent: cb.Agent, rows: np.ndarray) -> float:
        results = fork.Queue()
        each = [fork.Process(target=work, args=(agent, rows[i::4], results)) for i in range(4)]
        for process in each:
            process.start()
        return sum(results.get() for _ in each) / len(rows)

    for rate in PUBLISHED:
        found = []
        for seed in seeds:
            random = np.random.default_rng(seed)
            given, parts = (
                (AUTO, spec, horizon, [rate * horizon], seed),
                [*map(random.permutation, (val, test))],
            )
            alone = cb.Agent(*given)
            with tempfile.TemporaryDirectory() as place:
                shared = cb.Agent(*given, store=Path(place, "router.db"), full_sync=False)
                scores = [[play(alone, x, table)[0], together(shared, x)] for x in parts]
                found.append([*scores[1], shared.spent[0] / (rate * horizon)])
                shared.close()
        one, four, spent = np.transpose(found)
        yield (
            f"Four workers share a SQLite store on the routing protocol, at ${rate:.6f} a request",
            f"They earn {with_interval(four / one)} times what one agent does, and spend at most "
            f"{spent.max():.1%} of the budget",
        )


def main() -> None:
    parser = parser_with_data(__doc__)
    parser.add_argument("--first-seed", type=int, default=1000)
    parser.add_argument("--seeds", type=int, default=20)
    options = parser.parse_args()
    warnings.filterwarnings("ignore", "an outcome of the arm|os.fork|.task. has a new")
    given = options.data, range(options.first_seed, options.first_seed + options.seeds)
    cases = burst, coupons, exploration, mispriced, workers
    table = {name: {"Result": text} for case in cases for name, text in case(*given)}
    record("agent/cases", "Case", table)
    busy_days(*given)


if __name__ == "__main__":
    main()
