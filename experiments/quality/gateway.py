"""An agent behind a gateway: a sample of answers is graded, and teams have their own budgets."""

from __future__ import annotations

import warnings
from collections import deque
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

import cbwk_jax as cb
from experiments.recording import (
    AUCTIONS,
    ROUTING,
    parser_with_data,
    record,
    with_interval,
)

AUTO, FLOOR, GRADED = cb.policies.auto(), 0.88, 0.2
GOAL: Any = {"constraints": [cb.at_least("reward", FLOOR)], "minimize": "cost_usd"}
KEPT = "how the agent kept the floor"
DAY, TEAMS = 86_400, {"a": 0.6, "b": 0.6, "c": 0.02}


class Prompts:
    """The file's prompts as a table, and as arrays by prompt and model."""

    def __init__(self, frame: pd.DataFrame, features: list[str], costs: list[str]) -> None:
        columns: Any = {"context": "prompt", "arm": "model", "reward": "quality", "costs": costs}
        self.env = cb.envs.from_frame(frame, features=features, shared_context=True, **columns)
        table, models = frame.set_index(["prompt", "model"]), list(self.env.spec.arm_names or ())
        self.quality, *each = (table[x].unstack()[models].values for x in ("quality", *costs))
        self.costs, self.rows = (
            np.dstack(each),
            frame.drop_duplicates("prompt").sort_values("prompt"),
        )
        self.features = list(map(cb.envs.encoder(self.env), self.rows.to_dict("records")))


def routing(folder: Path) -> Prompts:
    return Prompts(pd.read_csv(folder / ROUTING), ["task", "prompt_chars"], ["cost_usd"])


def serve(
    agent: cb.Agent, prompts: Prompts, seed: int, n: int, delay: int, now: list[float]
) -> np.ndarray:
    """Each request's quality and cost. There are 2,000 a day, and grades come `delay` later."""
    random, grades, found = np.random.default_rng(seed), deque[Any](), np.zeros((n, 2))
    for t, x in enumerate(random.integers(len(prompts.features), size=n)):
        now[0] = (t + 0.5) * DAY / 2000
        if (choice := agent.act(prompts.features[x])).arm is not None:
            found[t] = prompts.quality[x, choice.arm], prompts.costs[x, choice.arm, 0]
            agent.learn(choice.id, cost=found[t, 1])
            grades.extend([(t + delay, choice.id, found[t, 0])] * (random.random() < GRADED))
        while grades and grades[0][0] <= t:
            agent.learn(*grades.popleft()[1:])
    return found


def beside_the_simulator(
    prompts: Prompts, found: Any, delay: int, seed: int, **run: Any
) -> dict[str, str]:
    """The agent's quality and spending, the simulator's, and those of the best single model."""
    env, n = cb.envs.delayed(prompts.env, reward=delay, observed=GRADED), found.shape[1]
    enough = np.where(prompts.quality.mean(0) >= FLOOR, prompts.costs.mean(0)[:, 0], np.inf)
    totals = {"the agent": found.sum(axis=1).T}
    for name, policy in {
        "simulated with `observed=0.2`": AUTO,
        "always the cheapest model that is good enough": cb.policies.fixed(enough.argmin()),
    }.items():
        trials = cb.run_trials(env, policy, n, [n / 1000], 200, seed, stop="skip", **GOAL, **run)
        totals[name] = trials.reward, trials.spent
    return {
        name: f"{with_interval(quality / n)}, ${with_interval(spent, 2)}"
        for name, (quality, spent) in totals.items()
    }


def days(folder: Path, first_seed: int) -> dict[str, str]:
    """Two days of $2, with grades an hour late."""
    prompts, found, now = routing(folder), [], [0.0]
    for seed in range(first_seed, first_seed + 24):
        now[0], daily = 0.0, {"every": "day", "clock": lambda: now[0]}
        agent = cb.Agent(AUTO, prompts.env.spec, 2000, [2], seed, **daily, **GOAL)
        found.append(serve(agent, prompts, seed, 4000, 83, now))
    each = np.reshape(found, (48, 2000, 2))[..., 0].mean(axis=1)
    kept = f"{sum(each < FLOOR)} of 48 days miss it, and the worst has {each.min():.3f}"
    return beside_the_simulator(prompts, np.array(found), 83, first_seed, periods=2) | {KEPT: kept}


def floor(folder: Path, first_seed: int) -> dict[str, str]:
    """$6 for 6,000 requests, with grades at once."""
    prompts, found, covered, unnoticed = routing(folder), [], 0, 0
    for seed in range(first_seed, first_seed + 40):
        agent = cb.Agent(AUTO, prompts.env.spec, 6000, [6], seed, **GOAL)
        found.append(serve(agent, prompts, seed, 6000, 0, [0.0]))
        (told,), truth = agent.status()["constraints"].values(), found[-1][:, 0].mean()
        covered += told["interval"][0] <= truth <= told["interval"][1]
        unnoticed += truth < FLOOR and not told["violation"]
    missed = sum(np.mean(found, axis=1)[:, 0] < FLOOR)
    kept = (
        f"{missed} of 40 runs miss it, {unnoticed} of them with no violation shown; "
        f"the interval covers the truth in {covered}"
    )
    return beside_the_simulator(prompts, np.array(found), 0, first_seed) | {KEPT: kept}


def sampled_grades(folder: Path, first_seed: int) -> None:
    table = {
        "Two days of 2,000 requests and $2, graded an hour late": days(folder, first_seed),
        "6,000 requests and $6, graded at once": floor(folder, first_seed),
    }
    record("agent/grades", "Quality, and spending", pd.DataFrame(table))


def _serve_teams(
    agent: cb.Agent, prompts: Prompts, rows: np.ndarray, greatest: np.ndarray
) -> np.ndarray:
    """Each request's quality, or NaN if it is refused."""
    found = np.full(len(rows), np.nan)
    for t, x in enumerate(rows):
        choice = agent.act(prompts.features[x], greatest_cost=greatest[x])
        if choice.arm is not None:
            found[t] = prompts.quality[x, choice.arm]
            agent.learn(choice.id, found[t], prompts.costs[x, choice.arm])
    return found


def teams(folder: Path, first_seed: int) -> None:
    """A request states twice its real costs as the greatest. Alone, a team has its own agent,
    which is told its number of requests."""
    frame, alone = pd.read_csv(folder / ROUTING), routing(folder)
    frame["team"] = np.array(list(TEAMS))[frame.prompt % 3]
    frame = frame.assign(**{team: frame.cost_usd * (frame.team == team) for team in TEAMS})
    shared = Prompts(frame, ["task", "prompt_chars", "team"], ["cost_usd", *TEAMS])
    budgets, found = np.array([1.6, *TEAMS.values()]), []
    for seed in range(first_seed, first_seed + 20):
        rows = np.random.default_rng(seed).integers(len(shared.features), size=3000)
        agent = cb.Agent(AUTO, shared.env.spec, 3000, budgets, seed)
        together = _serve_teams(agent, shared, rows, 2 * shared.costs)
        for team, budget in TEAMS.items():
            is_own = shared.rows.team.values[rows] == team
            own = cb.Agent(AUTO, alone.env.spec, 1000, [budget], seed)
            own.revise(int(is_own.sum()))
            apart = _serve_teams(own, alone, rows[is_own], 2 * alone.costs)
            cheapest = alone.quality[rows[is_own], alone.costs.mean(0).argmin()]
            each = together[is_own], apart, cheapest
            found.append([f"{team}, with ${budget:.2f}", *(np.nan_to_num(x).mean() for x in each)])
            found[-1].append(np.isnan(each[0]).mean())
        assert (agent.spent <= budgets).all()
    columns = ["Team", "Quality", "Alone", "The cheapest model, with no budget", "Share refused"]
    table = pd.DataFrame(found, columns=columns).groupby("Team").mean()
    record("agent/teams", "Team", table, "{:.3f}")


def auctions(folder: Path, first_seed: int) -> None:
    """iPinYou's, where a bidder hears only of its wins, or earns the real clicks."""
    frame = pd.read_csv(folder / AUCTIONS)
    silent: Any = {"expire_after": 100, "default_cost": 0}
    table = {}
    for name, n, budget, cap, reward, options in [
        ("hears only of its wins, with `default_cost=0`", 30_000, 240_000, 3000, "pctr", silent),
        ("earns the real clicks", len(frame), 1_229_342, 4000, "click", {}),
    ]:
        rows, earned, paid = frame[:n], 0.0, 0.0
        spec, stated = (
            cb.envs.auctions(rows.pctr, rows.price).spec,
            cb.at_most("cost", cap, per="reward"),
        )
        agent = cb.Agent(AUTO, spec, n, [budget], first_seed, constraints=[stated], **options)
        for value, price, gain in rows[["pctr", "price", reward]].values:
            choice = agent.act(np.array([value]))
            if has_won := choice.arm is not None and price <= choice.arm < spec.n_arms:
                earned, paid = earned + gain, paid + price
            if choice.arm is not None and (has_won or not options):
                agent.learn(choice.id, has_won * gain, has_won * price)
        table[name] = {
            "Auctions": n,
            "Paid": paid,
            "Booked": agent.spent[0],
            "Clicks": earned,
            "Cost of a click": paid / earned,
            "Cap": cap,
        }
    record("agent/auctions", "A bidder that", table, "{:,.0f}")


def main() -> None:
    parser = parser_with_data(__doc__)
    parser.add_argument("--first-seed", type=int, default=1000)
    options = parser.parse_args()
    warnings.filterwarnings("ignore", "choices are expiring")
    for case in (sampled_grades, teams, auctions):
        case(options.data, options.first_seed)


if __name__ == "__main__":
    main()
