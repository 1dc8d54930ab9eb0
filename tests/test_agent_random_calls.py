"""Any order of calls, on several workers and through restarts, against plain sums.

`python -m tests.test_agent_random_calls FIRST LAST` plays more seeds.
"""

import math
import sys
import tempfile
import warnings
from dataclasses import dataclass, field
from datetime import timedelta
from pathlib import Path

import numpy as np
import pytest

import cbwk_jax as cb

DAY, NAMES, RESOURCES = 86_400, ["a", "b", "c"], ["usd", "team"]
SPEC = cb.envs.table(
    None, [[0.2, 0.5, 1]], [[[1, 1]] * 3], arm_names=NAMES, resource_names=RESOURCES
).spec
POLICY, FLOORS = cb.policies.uniform(cb.oracles.arm_mean()), [0.25, 0.5]


@dataclass
class Request:
    """`counts` says for each resource whether it is paid from the money now in hand."""

    arm: str
    day: int
    held: list
    is_stated: bool
    counts: list = field(default_factory=lambda: [True, True])
    cost: list | None = None
    reward: float | None = None
    assumed: tuple = None, None
    state: str = "open"

    def booked(self):
        if self.cost or self.state == "open":
            return self.cost or [0, 0]
        return [0, 0] if self.state == "cancelled" else self.assumed[1] or self.held

    def used(self, k):
        return self.held[k] if self.state == "open" and not self.cost else self.booked()[k]

    def graded(self):
        reward = self.assumed[0] if self.reward is None else self.reward
        return [reward] * (reward is not None and self.state != "cancelled")


class Sums:
    """All amounts are multiples of 1/8, so that floats add up exactly."""

    def __init__(self, carry_over):
        self.carry_over, self.requests, self.day = carry_over, {}, 0
        self.budgets, self.today, self.saved = [8, 8], [8, 8], [0, 0]

    def used(self, k):
        return sum(x.used(k) for x in self.requests.values() if x.counts[k])

    def remaining(self, k):
        return self.saved[k] + self.today[k] - self.used(k)

    def forget(self, k):
        """Only a debt from costs that are booked outlives the savings."""
        booked = sum(x.booked()[k] for x in self.requests.values() if x.counts[k])
        self.saved[k] = min(self.saved[k] + self.today[k] - booked, 0) * self.carry_over
        for request in self.requests.values():
            request.counts[k] = False

    def next_day(self):
        self.day += 1
        for k in range(2):
            if self.carry_over and self.today[k] < math.inf:
                self.saved[k] += self.today[k]
            else:
                self.forget(k)
            self.today[k] = self.budgets[k]

    def revise(self, budgets):
        self.budgets = budgets
        for k, new in enumerate(budgets):
            beyond_savings = self.used(k) - self.saved[k]
            is_over = self.today[k] == math.inf and beyond_savings > new
            if self.carry_over and (new == 0 or is_over):
                new = max(new, min(beyond_savings, self.today[k]))
                self.forget(k)
                self.saved[k] -= new
            self.today[k] = new


class Run:
    def __init__(self, seed, folder):
        self.random, self.now, self.error = np.random.default_rng(seed), 3600.0, 0
        self.sums, self.greatest = Sums(seed % 2 == 1), dict.fromkeys(NAMES, 1.0)
        self.retired, self.defaults, self.has_jumped = set(), [None, None], False
        wait = timedelta(hours=9) if seed % 4 > 1 else 6
        self.options = {"every": "day", "carry_over": self.sums.carry_over, "expire_after": wait}
        self.options |= {"greatest_cost": 1, "full_sync": False, "clock": self.clock}
        self.places = [{"log": folder / "a.jsonl"}, *[{"store": folder / "a.db"}] * 2]
        self.agents = [self.started(place) for place in self.places]

    def clock(self):
        return self.now + self.error

    def started(self, place):
        return cb.Agent(POLICY, SPEC, 30, 8, **self.options, **place)

    def pick(self, options):
        return options[self.random.integers(len(options))]

    def eighths(self, most):
        return [self.random.integers(8 * x + 1) / 8 for x in most]

    def call(self, name, *arguments, **named):
        """On the agent with a log, and on one of the two that share a store."""
        found = []
        for agent in (self.agents[0], self.pick(self.agents[1:])):
            try:
                found.append(getattr(agent, name)(*arguments, **named))
            except ValueError as error:
                found.append(error.args)
        for status in found * (name == "status"):  # each worker has its own times to forecast at
            del status["expected_requests"], status["pace"]
        assert found[0] == found[1]
        return None if type(found[0]) is tuple else found[0] or True

    def act(self):
        stated = {arm: self.eighths([2, 2]) for arm in self.greatest if arm not in self.retired}
        is_stated, id = self.random.random() < 0.5, f"request {self.now}"
        stated = stated if is_stated else {arm: [self.greatest[arm]] * 2 for arm in stated}
        choice = self.call("act", id=id, greatest_cost=stated if is_stated else None)
        self.note_expiries()
        room = [max(self.sums.remaining(k), 0) for k in range(2)]
        fitting = [arm for arm, costs in stated.items() if all(np.less_equal(costs, room))]
        if choice.arm is None:
            assert self.has_jumped or not fitting
        else:
            arm = self.agents[0].spec.arm_names[choice.arm]
            assert arm in (stated if self.has_jumped else fitting)
            self.sums.requests[id] = Request(arm, self.sums.day, stated[arm], is_stated)

    def report(self):
        ids = list(self.sums.requests)
        id = ids[-min(self.random.geometric(0.15), len(ids))]
        request, kind = self.sums.requests[id], self.pick(["cost"] * 4 + ["reward"] * 3 + [*"xy"])
        cost, reward = self.eighths(request.held), self.eighths([1])[0]
        if kind == "cost" and self.call("learn", id, cost=cost):
            request.cost = cost
        elif kind == "reward" and self.call("learn", id, reward):
            request.reward = reward
        elif kind == "x" and self.call("correct", id, cost=cost):
            request.cost = cost
        elif kind == "y" and self.call("cancel", id):
            request.state = "cancelled"
        if request.state == "open" and request.cost and request.reward is not None:
            request.state = "whole"

    def change(self):
        kind, arm = self.random.integers(8), self.pick([*NAMES, "new"])
        if kind < 3:
            budgets = [self.pick([0, 2, 8, 8, math.inf]) for _ in range(2)]
            self.call("revise", budgets=budgets)
            self.sums.revise(budgets)
        elif kind == 3:
            self.call(
                "revise", constraints=[cb.at_least("reward", self.pick(FLOORS))][: arm != "a"]
            )
        elif kind == 4:
            self.defaults = [self.pick([0, 0.5]), self.eighths([0.25, 0.25])]
            self.call("revise", default_reward=self.defaults[0], default_cost=self.defaults[1])
        elif kind == 5 and self.call("retire_arm", arm):
            self.retired.add(arm)
        elif kind == 6 and (arm in self.retired or arm not in self.greatest):
            self.call("add_arm", arm, greatest_cost=1)
            self.greatest[arm] = 1.0
            self.retired.discard(arm)
        elif kind == 7:
            i = self.random.integers(3)
            self.agents[i] = self.started(self.places[i])

    def wrong_clock(self):
        """From then on, what remains may be off by a day's budget."""
        self.error, self.has_jumped = self.pick([3, 40, 365, -365]) * DAY, True
        self.call("status")
        self.error = 0

    def note_expiries(self):
        waiting = self.call("status") and self.agents[0].open_ids
        for id, request in self.sums.requests.items():
            if request.state == "open" and id not in waiting:
                request.state, request.assumed = "expired", tuple(self.defaults)

    def check(self):
        self.note_expiries()
        status, requests = self.call("status"), self.sums.requests.values()
        for k, name in enumerate(RESOURCES):
            assert status["spent"][name] == sum(x.booked()[k] for x in requests)
            found = math.inf if status["remaining"][name] is None else status["remaining"][name]
            wanted = self.sums.remaining(k)
            assert found == wanted or (self.has_jumped and found <= max(wanted, 0) + 8)
        for arm in self.greatest:
            own = [x for x in requests if x.arm == arm]
            rewards = [reward for x in own for reward in x.graded()]
            assert status["spent_by_arm"][arm]["usd"] == sum(x.booked()[0] for x in own)
            assert status["mean_reward_by_arm"][arm] == (np.mean(rewards) if rewards else None)
        assert set(status["retired"]) == self.retired

    def step(self):
        self.now += self.random.exponential(DAY / 60) + DAY * self.pick([0] * 150 + [1, 5])
        while self.now // DAY > self.sums.day:
            self.has_jumped &= self.sums.carry_over  # then its effects may last
            self.sums.next_day()
        self.note_expiries()
        kind = self.random.random()
        if kind < 0.4 or not self.sums.requests:
            self.act()
        else:
            self.report() if kind < 0.9 else self.change() if kind < 0.995 else self.wrong_clock()
        self.check()


def play(seed, folder):
    run = Run(seed, folder)
    with warnings.catch_warnings(action="ignore"):
        for _ in range(400):
            run.step()
        run.agents[0].save(folder / "saved")
        again = cb.Agent.load(folder / "saved", POLICY, clock=run.clock)
        run.agents = [again, cb.Agent.open(folder / "a.db", POLICY, clock=run.clock)]
        run.check()
    return len(run.sums.requests)


@pytest.mark.parametrize("seed", range(16))
@pytest.mark.thorough(seed=range(2, 16))
def test_random_calls_agree_with_plain_sums(seed, tmp_path):
    assert play(seed, tmp_path) > 20


if __name__ == "__main__":
    for seed in range(*map(int, sys.argv[1:])):
        with tempfile.TemporaryDirectory() as folder:
            print(seed, play(seed, Path(folder)), flush=True)
