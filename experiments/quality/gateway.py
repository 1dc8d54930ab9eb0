"""An agent behind a gateway: a sample of answers is graded, and teams have their own budgets."""

from __future__ import annotations

import argparse
import warnings
from collections import deque
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from experiments.quality.auto_checks import shown

import cbwk_jax as cb

AUTO, FLOOR, GRADED = cb.policies.auto(), 0.88, 0.2
GOAL: Any = {"constraints": [cb.at_least("reward", FLOOR)], "minimize": "cost_usd"}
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
    return Prompts(pd.read_csv(folder / "llm-routing.csv"), ["task", "prompt_chars"], ["cost_usd"])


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


def beside_the_simulator(prompts: Prompts, found: Any, delay: int, seed: int, **run: Any) -> None:
    """With the cheapest model that is good enough, and the best mix that knows the means."""
    env, n = cb.envs.delayed(prompts.env, reward=delay, observed=GRADED), found.shape[1]
    print(f"  the agent: quality {shown(found[..., 0].mean(1))}, ${shown(found[..., 1].sum(1))}")
    enough = np.where(prompts.quality.mean(0) >= FLOOR, prompts.costs.mean(0)[:, 0], np.inf)
    for name, policy in {
        "simulated": AUTO,
        "one model": cb.policies.fixed(enough.argmin()),
    }.items():
        trials = cb.run_trials(env, policy, n, [n / 1000], 200, seed, stop="skip", **GOAL, **run)
        quality, spent = np.ravel(trials.reward) / n, np.ravel(trials.spent)
        met = np.mean(np.ravel(trials.violation) == 0)
        print(f"  {name}: quality {shown(quality)}, ${shown(spent)}, floor met in {met:.1%}")


def days(folder: Path, first_seed: int) -> None:
    """Two days of $2, with grades an hour late."""
    prompts, found, now = routing(folder), [], [0.0]
    for seed in range(first_seed, first_seed + 24):
        now[0], daily = 0.0, {"every": "day", "clock": lambda: now[0]}
        agent = cb.Agent(AUTO, prompts.env.spec, 2000, [2], seed, **daily, **GOAL)
        found.append(serve(agent, prompts, seed, 4000, 83, now))
    each = np.reshape(found, (48, 2000, 2))[..., 0].mean(axis=1)
    print(
        f"  of 48 days, {sum(each < 0.84)} are below 0.84 and {sum(each < FLOOR)} below the floor"
    )
    print(f"  the worst is {each.min():.3f}")
    beside_the_simulator(prompts, np.array(found), 83, first_seed, periods=2)


def floor(folder: Path, first_seed: int) -> None:
    """$6 for 6,000 requests, with grades at once."""
    prompts, found, covered, unnoticed = routing(folder), [], 0, 0
    for seed in range(first_seed, first_seed + 40):
        agent = cb.Agent(AUTO, prompts.env.spec, 6000, [6], seed, **GOAL)
        found.append(serve(agent, prompts, seed, 6000, 0, [0.0]))
        (told,), truth = agent.status()["constraints"].values(), found[-1][:, 0].mean()
        covered += told["interval"][0] <= truth <= told["interval"][1]
        unnoticed += truth < FLOOR and not told["violation"]
    missed = sum(np.mean(found, axis=1)[:, 0] < FLOOR)
    print(f"  of 40 runs, {missed} miss the floor, and {unnoticed} of those show no violation")
    print(f"  the interval covers {covered}")
    beside_the_simulator(prompts, np.array(found), 0, first_seed)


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
    frame, alone = pd.read_csv(folder / "llm-routing.csv"), routing(folder)
    frame["team"] = np.array(list(TEAMS))[frame.prompt % 3]
    frame = frame.assign(**{team: frame.cost_usd * (frame.team == team) for team in TEAMS})
    shared = Prompts(frame, ["task", "prompt_chars", "team"], ["cost_usd", *TEAMS])
    budgets, found = np.array([1.6, *TEAMS.values()]), []
    for seed in range(first_seed, first_seed + 20):
        rows = np.random.default_rng(seed).integers(len(shared.features), size=3000)
        agent = cb.Agent(AUTO, shared.env.spec, 3000, budgets, seed)
        together = _serve_teams(agent, shared, rows, 2 * shared.costs)
        for k, (team, budget) in enumerate(TEAMS.items(), 1):
            is_own = shared.rows.team.values[rows] == team
            own = cb.Agent(AUTO, alone.env.spec, 1000, [budget], seed)
            own.revise(int(is_own.sum()))
            apart = _serve_teams(own, alone, rows[is_own], 2 * alone.costs)
            cheapest = alone.quality[rows[is_own], alone.costs.mean(0).argmin()]
            each = together[is_own], apart, cheapest
            found.append([team, *(np.nan_to_num(x).mean() for x in each)])
            found[-1] += [np.isnan(each[0]).sum(), agent.spent[k] / budget, own.spent[0] / budget]
        assert (agent.spent <= budgets).all()
    columns = ["team", "shared", "alone", "cheapest model", "refused", "spent", "spent alone"]
    print(pd.DataFrame(found, columns=columns).groupby("team").mean().round(4).to_string())


def auctions(folder: Path, first_seed: int) -> None:
    """iPinYou's, where a bidder hears only of its wins, or earns the real clicks."""
    frame = pd.read_csv(folder / "ipinyou-2997.csv.gz")
    silent: Any = {"expire_after": 100, "default_cost": 0}
    for n, budget, cap, reward, options in [
        (30_000, 240_000, 3000, "pctr", silent),
        (len(frame), 1_229_342, 4000, "click", {}),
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
        print(
            f"  {reward}: paid {paid:,.0f}, booked {agent.spent[0]:,.0f}, earned {earned:.1f}, "
            f"{paid / earned:,.0f} each under a cap of {cap:,}; "
            f"{agent.status()['out_of_range']} outliers"
        )


CASES = {x.__name__: x for x in (days, floor, teams, auctions)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="with llm-routing.csv and ipinyou-2997.csv.gz")
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--first-seed", type=int, default=1000)
    options = parser.parse_args()
    warnings.filterwarnings("ignore", "choices are expiring")
    for name in options.cases:
        print(name, flush=True)
        CASES[name](options.folder, options.first_seed)


if __name__ == "__main__":
    main()
