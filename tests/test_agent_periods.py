"""Budgets that are revised, carried over or infinite, and clocks that are wrong."""

import math
from datetime import timedelta
from decimal import Decimal

import pytest

import cbwk_jax as cb
from tests.helpers import arms

DAY, YEAR, START = 86_400, 365 * 86_400, 20_000 * 86_400 + 3600
SPEC, BUYER = arms([0.2, 0.9], [0, 1]).spec, cb.policies.fixed(1)
pytestmark = pytest.mark.filterwarnings("ignore:the clocks|choices are expiring")


class Clock:
    def __init__(self, now=START):
        self.now = now

    def __call__(self):
        return self.now


def daily(clock, budget=10, **options):
    options = {"every": "day", "greatest_cost": [0, 1], "full_sync": False} | options
    return cb.Agent(BUYER, SPEC, 100, budget, clock=clock, **options)


def bought(agent, n=100, cost=1):
    ids = [choice.id for choice in (agent.act() for _ in range(n)) if choice.arm == 1]
    for id in ids:
        agent.learn(id, 0.9, cost)
    for id in agent.open_ids:
        agent.cancel(id)
    return len(ids)


@pytest.mark.parametrize("kind", ["calendar", "periods", "refills"])
def test_a_budget_of_0_stops_what_was_carried_over(kind):
    options = {
        "calendar": {},
        "periods": {"every": None, "periods": 10},
        "refills": {"every": None},
    }
    agent = daily(clock := Clock(), 100, carry_over=True, **options[kind])
    waiting = [agent.act() for _ in range(3)]
    clock.now += 5 * DAY
    for _ in range(50):
        agent.act(available=[True, False])
    if kind == "refills":
        agent.refill(500)
    agent.revise(budgets=0)
    agent.cancel(waiting[0].id)
    agent.learn(waiting[1].id, 0.9, 0.25)
    assert agent.remaining == [0] and bought(agent) == 0
    clock.now += DAY
    assert bought(agent) == 0 and agent.spent == [0.25]


def test_what_was_spent_stands_through_a_stop_and_savings_through_a_cut():
    agent = daily(clock := Clock(), carry_over=True)
    assert bought(agent, 4) == 4
    for budget in (0, 10):
        agent.revise(budgets=budget)
    assert agent.remaining == [6]
    clock.now += 2 * DAY
    agent.revise(budgets=5)
    assert agent.remaining == [6 + 10 + 5]


@pytest.mark.parametrize("idle_days", [1, 3])
@pytest.mark.parametrize("today", [2, 70])
def test_an_infinite_budget_leaves_neither_savings_nor_debts(idle_days, today):
    agent = daily(clock := Clock(), math.inf, carry_over=True)
    waiting = [agent.act() for _ in range(30)]
    clock.now += idle_days * DAY
    agent.learn(waiting[0].id, 0.9, 1)
    assert bought(agent, today) == today  # which cancels the others
    agent.revise(budgets=5)
    assert bought(agent) == max(5 - today, 0)
    for _ in range(2):
        clock.now += DAY
        assert bought(agent) == 5


@pytest.mark.parametrize("policy", [BUYER, cb.policies.auto()], ids=["fixed", "auto"])
@pytest.mark.parametrize(
    ("budget", "price", "n"), [("49.90", "4.99", 10), ("0.30", "0.10", 3), ("1.21", "0.11", 11)]
)
@pytest.mark.parametrize("number", [float, Decimal])
def test_decimal_prices_fill_a_decimal_budget(policy, budget, price, n, number):
    spec, stated = arms([0.2, 0.9], [0, float(price)]).spec, [0, number(price)]
    for total, wanted in [(number(budget), n), (float(budget) * (1 - 1e-12), n - 1)]:
        agent = cb.Agent(policy, spec, 100, total, greatest_cost=stated)
        for _ in range(30):
            if (choice := agent.act(available=[False, True])).arm is not None:
                agent.learn(choice.id, 0.9, number(price))
        assert agent.status()["plays"]["1"] == wanted
        assert agent.spent[0] <= float(total) and agent.remaining[0] >= 0


@pytest.mark.parametrize("carry_over", [False, True])
@pytest.mark.parametrize("error", [YEAR, 2 * DAY, 30.4 * DAY, -YEAR, -START])
@pytest.mark.parametrize("is_lasting", [False, True])
def test_a_wrong_clock_changes_no_days_budget(carry_over, error, is_lasting, tmp_path):
    right, options = Clock(), {"store": tmp_path / "a.db", "carry_over": carry_over}
    agent, wrong = daily(right, **options), daily(lambda: right.now + error, **options)
    assert bought(agent, 4) == 4
    with pytest.warns(match="clocks of this agent's workers disagree"):
        wrong.status()
        agent.status()
    for day in range(5):
        spent = 0
        for _ in range(6):
            spent += bought(agent, 2) + (bought(wrong, 2) if is_lasting else 0)
            right.now += DAY / 6
        assert spent == (10 if day else 6)
    status = cb.Agent.open(options["store"], BUYER, clock=right).status()
    assert status["clock_jumps"] > 0 and status["period_ends"] == "2024-10-10T00:00:00+00:00"


@pytest.mark.parametrize("carry_over", [False, True])
@pytest.mark.parametrize(("error", "from_day"), [(YEAR, 0), (YEAR, 2), (-YEAR, 2)])
def test_a_clock_that_was_wrong_for_days_and_is_put_right(carry_over, error, from_day):
    """It is the only clock, so for those days the agent cannot know better."""
    agent = daily(clock := Clock(START + error * (from_day == 0)), carry_over=carry_over)
    days = []
    for day in range(12):
        days.append(0)
        for quarter in range(4):
            clock.now = START + (day + quarter / 4) * DAY + error * (from_day <= day < 5)
            days[-1] += bought(agent, 3)
    assert abs(sum(days) - 120) <= 20 and days[-4:] == [10] * 4


def test_a_long_pause_is_no_wrong_clock():
    agent = daily(clock := Clock(), carry_over=True)
    clock.now += YEAR
    assert agent.remaining == [3660]
    clock.now -= 30  # another worker's, which is a little behind
    assert agent.remaining == [3660] and agent.status()["clock_jumps"] == 0
    clock.now *= 1000
    with pytest.raises(ValueError, match="seconds since 1970"):
        agent.act()


def test_a_choice_from_the_future_does_not_stop_expiry():
    agent = daily(clock := Clock(), every=None, expire_after=timedelta(hours=1))
    clock.now += YEAR
    agent.act()
    clock.now -= YEAR
    agent.act()
    clock.now += 3601
    assert agent.open_ids == [] and agent.spent == [2]
