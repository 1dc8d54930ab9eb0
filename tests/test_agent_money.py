"""Defaults that hold the budget and answer requests."""

import json
from collections import deque
from dataclasses import replace
from datetime import datetime, timedelta
from zoneinfo import ZoneInfo

import jax
import numpy as np
import pandas as pd
import pytest

import cbwk_jax as cb
from cbwk_jax import oracles, policies
from cbwk_jax.agent.accounts.open_costs import ArmCosts, OpenCosts
from cbwk_jax.agent.timing.calendar import period_around
from tests.helpers import arms
from tests.test_agent import BLIND, FEATURES, agent_of, play

AUTO, T = policies.auto(), 1000
REWARDS, COSTS = [0.3, 0.6, 0.9], [0.001, 0.004, 0.01]
SPEC, ONLY_LAST = arms(REWARDS, COSTS).spec, [False, False, True]
PARIS = ZoneInfo("Europe/Paris")


def three_arms(budget=5, spec=SPEC, **options):
    return cb.Agent(AUTO, spec, T, [budget], **options)


def serve(agent, n, rewards=REWARDS, costs=COSTS):
    """How often each arm was played, and last, the refusals."""
    counts = [0] * (len(rewards) + 1)
    for _ in range(n):
        choice = agent.act()
        counts[-1 if choice.arm is None else choice.arm] += 1
        if choice.arm is not None:
            agent.learn(choice.id, rewards[choice.arm], costs[choice.arm])
    return counts


def test_a_spec_knows_each_arms_costs():
    costs, weights = np.array([[0, 2.0, 9], [0, 6, 4]]), [3, 1]
    available = [[True, True, False], [True] * 3]
    table = cb.envs.table(
        None, np.ones((2, 3)), costs[..., None], weights=weights, available=available
    )
    rows = {"arm": [0, 1, 1, 1, 1, 2], "probability": 1, "reward": 1, "cost": [0, 2, 2, 2, 6, 4]}
    for spec, counts in [
        (table.spec, [1000] * 3),
        (cb.read_log(pd.DataFrame(rows)).spec, [1, 4, 1]),
    ]:
        wanted = [[0, 0, 0], [3, 3**0.5, 6], [4, 0, 4]]
        np.testing.assert_allclose(spec.arm_costs[0], np.c_[np.divide(wanted, 6), counts], 1e-6)


def test_the_bound_on_open_costs_by_hand():
    coupon = ArmCosts.of(top=10, mean=0.5, deviation=1.5, greatest=5, count=1000)
    for n, bound in [(1, 5), (2, 1 + 2.5 * 1.5 * 2.004**0.5), (400, 200 + 2.5 * 1.5 * 560**0.5)]:
        assert OpenCosts.of([replace(coupon, n_open=n)], 0).bound == pytest.approx(bound)


@pytest.mark.parametrize("is_known", [True, False])
def test_a_burst_after_one_free_call_keeps_to_the_budget(is_known):
    agent = three_arms(0.1, SPEC if is_known else replace(SPEC, arm_costs=None))
    agent.learn(agent.act(available=ONLY_LAST).id, 0.9, 0.0)
    assert sum(agent.act(available=ONLY_LAST).arm == 2 for _ in range(200)) == 10


def test_a_burst_after_a_rise_in_price_keeps_to_the_budget():
    agent = three_arms(10)
    with pytest.warns(match="far outside"):
        for _ in range(2):
            agent.learn(agent.act(available=ONLY_LAST).id, 0.9, 0.5)
    assert 14 <= sum(agent.act(available=ONLY_LAST).arm == 2 for _ in range(200)) <= 18


@pytest.mark.thorough
def test_late_coupons_refuse_nobody_and_spend_most_of_the_budget():
    faces, chances = np.array([0, 5, 10]), np.array([0.05, 0.1, 0.15])
    random, shares = np.random.default_rng(0), []
    used = random.random(6000) < chances[given := random.integers(3, size=6000)]
    rows = {"arm": faces[given], "probability": 1 / 3, "reward": used, "cost": used * faces[given]}
    for seed in range(3):
        agent = cb.Agent(AUTO, cb.read_log(pd.DataFrame(rows)).spec, 10_000, [1000], seed)
        waiting = deque(agent.act() for _ in range(2000))
        while waiting:
            is_used = float(random.random() < chances[(choice := waiting.popleft()).arm])
            agent.learn(choice.id, is_used, is_used * faces[choice.arm])
            waiting.extend([agent.act()] if agent.rounds < 10_000 else [])
        assert agent.status()["refusals"] == 0
        shares.append(agent.spent[0] / 1000)
    assert np.mean(shares) > 0.85 and max(shares) < 1.02


@pytest.mark.thorough(name=set(BLIND) - {"auto", "aupd"})
@pytest.mark.parametrize("name", BLIND)
def test_a_budget_of_0_is_never_spent(name):
    agent = agent_of(BLIND[name], [0, 30])
    assert set(play(agent, 9)) == {None} and agent.spent == [0, 0]
    agent.refill([30, 30])
    assert set(play(agent, 29)) - {None}


def test_a_budget_of_0_or_an_overdraft_leaves_the_free_arms():
    costs = [0, 0, 0.01]
    agent = three_arms(0, arms(REWARDS, costs, noise=0.1).spec)
    _, better, paid, refused = serve(agent, 300, costs=costs)
    assert better > 250 and paid == refused == 0
    agent.refill(0.5, horizon=100)
    with pytest.warns(match="far outside"):
        agent.learn(agent.act(available=ONLY_LAST).id, 0.9, 9.0)
    assert serve(agent, 99, costs=costs)[2:] == [0, 0]


def test_exploration_is_paced_and_its_probabilities_are_right():
    costs = [0.001, 0.004, 0.1]
    agent = three_arms(1.5, arms(REWARDS, costs).spec, explore=0.05)
    assert serve(agent, T, costs=costs)[-1] == 0 and 1.4 < agent.spent[0] <= 1.5
    agent = cb.Agent(policies.fixed(0), agent.spec, 10**6, [2000], explore=0.2)
    found = pd.DataFrame([agent.act() for _ in range(8000)]).groupby("arm").probability
    # 0.8 of the spare 0.001 a request buys arm 2, which costs 0.099 more, with this chance.
    wanted = np.array([0, 0.2, 0.8 * 0.001 / 0.099]) / 3
    wanted[0] = 1 - wanted.sum()
    np.testing.assert_allclose(found.mean(), wanted, rtol=0.02)
    assert (abs(found.size() - 8000 * wanted) < 3 * np.sqrt(8000 * wanted)).all()


@pytest.mark.parametrize(("arm", "n_wrong"), [(1, 1), (2, 1), (2, 2)])
def test_a_mispriced_call_is_booked_and_reported_and_its_arm_comes_back(arm, n_wrong):
    agent = three_arms()
    for choice in [agent.act(available=np.arange(3) == arm) for _ in range(n_wrong)]:
        with pytest.warns(match=f"arm '{arm}' was far outside"):
            agent.learn(choice.id, REWARDS[arm], 6)
        agent.learn(choice.id, REWARDS[arm], 6)
    assert serve(agent, T - n_wrong)[-1] == T - n_wrong
    assert (agent.spent, agent.status()["out_of_range"]) == ([6 * n_wrong], n_wrong)
    for _ in range(n_wrong):
        agent.refill()
        plays = serve(agent, T)
    assert plays[arm] > [0, 700, 120][arm] and plays[-1] < 5  # the best mix is 833 and 167


def test_a_wrong_reward_does_not_shut_its_arm_out():
    agent = three_arms(50)
    with pytest.warns(match="far outside"):
        agent.learn(agent.act(available=ONLY_LAST).id, -900, 0.01)
    assert serve(agent, 500)[2] > 400


def clicks(agent, n):
    random = np.random.default_rng(0)
    for _ in range(n):
        agent.learn((choice := agent.act()).id, cost=0.001)
        if random.random() < [0.1, 0.5, 0.2][choice.arm]:
            agent.learn(choice.id, reward=1)


def test_silence_teaches_the_default_reward_and_otherwise_is_pointed_out_once(tmp_path):
    spec, path = arms([0.1, 0.5, 1], [0.001] * 3).spec, tmp_path / "a.jsonl"
    clicks(agent := three_arms(spec=spec, expire_after=5, default_reward=0), T)
    assert agent.status()["plays"]["1"] > 800
    with pytest.warns(match="set default_reward=0") as said:
        clicks(agent := three_arms(spec=spec, expire_after=5, explore=1, log=path), 900)
    assert len(said) == 1 and agent.status()["missing_rewards"] == pytest.approx(660, abs=40)
    with pytest.raises(ValueError, match=r"6\d\d of the log's 89\d choices have no reward"):
        cb.read_log(path)
    log = cb.read_log(path, default_reward=0)
    means = [log.outcomes[log.arms == arm, 0].mean() for arm in range(3)]
    np.testing.assert_allclose(means, [0.1, 0.5, 0.2], atol=0.06)
    assert set(cb.read_log(path, drop_missing=True).outcomes[:, 0]) == {1}


def test_a_choice_expires_by_time_and_its_late_cost_is_still_booked():
    now = [0.0]
    wait = {"expire_after": timedelta(hours=1), "default_reward": 0, "clock": lambda: now[0]}
    agent = three_arms(greatest_cost=1, **wait)
    first, now[0] = agent.act(), 1800
    second, now[0] = agent.act(), 3600
    assert (agent.open_ids, agent.spent, agent.held) == ([second.id], [1], [1])
    for _ in range(2):
        agent.learn(first.id, 1, 0.0078125)
    assert (agent.spent, agent.remaining) == ([0.0078125], [3.9921875])


def test_the_callers_ids_and_cancel():
    agent = agent_of(greatest_cost=1)
    first, _ = agent.act(FEATURES[0], id="a"), agent.act(FEATURES[1], id="b")
    assert first.id == "a" and agent.act(FEATURES[0], id="a") == first and agent.held == [2, 2]
    before = agent._rounds.compiled.agent.state.learned[0]
    before = [x.copy() for x in jax.tree.leaves(before)]
    for _ in range(2):
        agent.cancel("b")
    after = jax.tree.leaves(agent._rounds.compiled.agent.state.learned[0])
    np.testing.assert_equal(after, before)
    for _ in range(2):
        agent.learn("a", 0.5, [0.25, 0.5])
    assert (agent.rounds, agent.held, agent.spent) == (2, [0, 0], [0.25, 0.5])
    assert agent.act(FEATURES[0], id="a") == first
    for call, message in [
        (lambda: agent.act(FEATURES[1], id="a"), "used for a request with other features"),
        (lambda: agent.act(FEATURES[1], id="b"), "was cancelled"),
        (lambda: agent.act(FEATURES[1], id=7), "id must be a str"),
        (lambda: agent.cancel("a"), "has its cost already"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
    agent.learn("b", cost=[0.5, 0])  # it was carried out after all
    assert agent.spent == [0.75, 0.5]


@pytest.mark.parametrize(
    ("moment", "every", "start", "hours"),
    [
        ("2026-03-29 12:00", "day", "2026-03-29", 23),
        ("2026-10-25 02:30", "day", "2026-10-25", 25),
        ("2026-10-25 23:59", "week", "2026-10-19", 169),
        ("2028-02-29 23:59", "month", "2028-02-01", 29 * 24),
        ("2026-12-31 00:00", "month", "2026-12-01", 31 * 24),
        ("2026-03-29 03:10", "hour", "2026-03-29 03:00", 1),
    ],
)
def test_periods_of_the_calendar(moment, every, start, hours):
    now, first = (
        datetime.fromisoformat(x).replace(tzinfo=PARIS).timestamp() for x in (moment, start)
    )
    assert period_around(now, every, "Europe/Paris") == (first, first + 3600 * hours)


def test_days_of_half_to_twice_the_forecast_across_a_change_of_the_clocks():
    day, random = datetime(2026, 10, 24, tzinfo=PARIS), np.random.default_rng(0)
    now = [day.timestamp()]
    agent = three_arms(3, every="day", timezone="Europe/Paris", clock=lambda: now[0])
    for n in [2000, 500, 2000, 1000]:
        start, day, refused = day.timestamp(), day + timedelta(1), 0
        for now[0] in np.sort(random.uniform(start, day.timestamp(), n)):
            refused += serve(agent, 1)[-1]
        status = json.loads(json.dumps(agent.status()))
        assert refused < 0.01 * n and 2.7 < status["spent_of_budget"]["resource 0"] < 3.00001
        assert (status["period_requests"], status["period_ends"]) == (n, day.isoformat())
    now[0] = day.timestamp()
    assert agent.remaining == [3]


def test_idle_periods_carry_over():
    now = [0.0]
    agent = three_arms(every="hour", carry_over=True, clock=lambda: now[0])
    agent.learn(agent.act().id, 0.3, 0.0078125)
    now[0] = 3.5 * 3600
    assert agent.remaining == [20 - 0.0078125]


def test_a_refill_follows_the_last_periods():
    agent = three_arms(3)
    assert serve(agent, 2000)[-1] > 500
    agent.refill()
    assert serve(agent, 2000)[-1] < 20 and agent.remaining[0] < 0.3


def test_the_status_by_hand():
    agent = cb.Agent(
        policies.fixed(0),
        replace(SPEC, resource_names=("usd",)),
        10,
        {"usd": 4},
        greatest_cost=1,
        expire_after=4,
    )
    ids = [agent.act().id for _ in range(4)]
    agent.learn(ids[1], 0.3, 0.03125)
    with pytest.warns(match="expiring"):
        agent.act()
    agent.cancel(ids[2])
    money = {"spent": 1.03125, "budget": 4, "spent_of_budget": 1.03125, "held": 1}
    money |= {"remaining": 1.96875, "pace": 2.03125 / 4 / (5 / 10)}
    counts = {"requests": 5, "period_requests": 5, "expected_requests": 10, "period_ends": None}
    counts |= {"open": 1, "refusals": 1, "expiries": 1, "missing_rewards": 1, "cancellations": 1}
    counts |= {"above_greatest_cost": 0, "out_of_range": 0, "plays": {"0": 4, "1": 0, "2": 0}}
    counts |= {"late_rewards": 0, "corrections": 0, "clock_jumps": 0, "retired": []}
    counts["spent_by_arm"] = {"0": {"usd": 1.03125}, "1": {"usd": 0}, "2": {"usd": 0}}
    counts["rewards_by_arm"] = {"0": 1, "1": 0, "2": 0}
    counts["mean_reward_by_arm"] = {"0": 0.3, "1": None, "2": None}
    assert agent.status() == {name: {"usd": x} for name, x in money.items()} | counts


@pytest.mark.parametrize(
    "oracle",
    [
        oracles.logistic(beta=0),
        pytest.param(
            oracles.boosted_trees(n_trees=9, learning_rate=0.5), marks=pytest.mark.thorough
        ),
        pytest.param(oracles.neural(beta=0), marks=pytest.mark.thorough),
    ],
    ids=["logistic", "trees", "neural"],
)
def test_an_oracle_with_a_history_refits_past_the_horizon(oracle):
    agent = cb.Agent(policies.greedy(oracle), SPEC, 100, [1e6], explore=0.3)
    serve(agent, 200)
    assert serve(agent, 100)[2] > 65
    serve(agent, 300, REWARDS[::-1])
    assert serve(agent, 100, REWARDS[::-1])[0] > 65


def test_a_new_arm_is_tried_and_the_others_are_not_forgotten(tmp_path):
    spec, store = arms(REWARDS, COSTS, reward_range=(0, 1)).spec, tmp_path / "a.db"
    agent = three_arms(50, spec, store=store, greatest_cost=0.01)
    other, _ = cb.Agent.open(store, AUTO), serve(agent, 300)
    waiting = agent.act()
    with pytest.raises(ValueError, match="needs a greatest_cost"):
        agent.add_arm("new")
    assert agent.add_arm("new", greatest_cost=0.002) == other.add_arm("new") == 3
    other.learn(waiting.id, REWARDS[waiting.arm], COSTS[waiting.arm])
    plays = serve(other, 300, [0.3, 0.6, 0.9, 0.1], [*COSTS, 0.002])
    assert plays[0] == plays[1] == 0 < plays[3] < 9 and agent.status() == other.status()
    log = cb.read_log(store)
    assert log.spec.arm_names == ("0", "1", "2", "new") and log.available[:, 3].sum() == 300


@pytest.mark.thorough(name=set(BLIND) - {"auto"})
@pytest.mark.parametrize("name", BLIND)
def test_a_new_arm_goes_before_the_null_arm_or_is_refused(name, tmp_path):
    agent = agent_of(BLIND[name])
    play(agent, 20, lag=2)
    if name in ("best_mix", "forecast"):
        with pytest.raises(ValueError):
            agent.add_arm("new")
        assert agent.spec.n_arms == 4 and play(agent, 30, lag=2)
        return
    agent.act(FEATURES[0], available=[False] * 4, row=0)
    assert (nulls := agent.status()["plays"]["(null)"])
    agent.add_arm("new")
    agent.save(tmp_path / "a")
    agent = cb.Agent.load(tmp_path / "a", BLIND[name])
    assert [agent.status()["plays"][x] for x in ("new", "(null)")] == [0, nulls]
    features = dict(zip(["new", 0, 1, 2, 3], [[0, 0, 1], *FEATURES[0]], strict=True))
    assert agent.act(features, available=dict.fromkeys(range(4), False)).arm in (4, 5)


def test_a_new_arm_gets_its_own_block_of_features():
    random = np.random.default_rng(0)
    frame = pd.DataFrame({"x": random.random(50), "a": 0.2, "b": 0.5, "a|cost": 1, "b|cost": 1})
    env = cb.envs.from_frame(frame, arms=["a", "b"], features="x", reward_range=(0, 1))
    agent = cb.Agent(
        policies.paced(oracles.ridge()), env.spec, T, [1e6], encoder=cb.envs.encoder(env)
    )

    def plays(n):
        for x in random.random(n):
            agent.learn((choice := agent.act({"x": x})).id, [0.2, 0.5, x][choice.arm], 1)
            yield x, choice.arm

    assert [arm for _, arm in plays(300)][-50:].count(1) > 45
    agent.add_arm("c")
    x, arm = np.transpose(list(plays(400))[-100:])
    assert (arm == np.where(x > 0.5, 2, 1)).mean() > 0.85
