"""Changing a running agent, and what a request may cost."""

from dataclasses import replace

import jax
import numpy as np
import pandas as pd
import pytest

import cbwk_jax as cb
from cbwk_jax import oracles, policies
from tests.test_agent import BLIND, FEATURES, agent_of, own_policy, play
from tests.test_agent_money import AUTO, COSTS, REWARDS, SPEC, T, serve, three_arms

NAMED = replace(SPEC, arm_names=("a", "b", "c"))
pytestmark = pytest.mark.filterwarnings(
    "ignore:choices are expiring|a cost passed|this worker runs on"
)


@pytest.fixture
def path(tmp_path):
    return {"store": tmp_path / "a.db", "full_sync": False}


def test_a_retired_arm_is_never_chosen_until_it_is_added_again(path):
    agent, other = (three_arms(50, NAMED, greatest_cost=0.01, **path) for _ in range(2))
    waiting = agent.act(available=[False, False, True])
    for _ in range(2):
        agent.retire_arm("c")
    other.revise(greatest_cost={"a": 0.005, "b": 0.005})
    assert serve(other, 50)[2] == 0 and other.act(available={"c": True}).arm != 2
    assert agent.held == [0.015] and agent.status()["retired"] == ["c"]
    other.learn(waiting.id, 0.9, 0.01)
    agent.retire_arm("b")
    for name, message in [("a", "last arm on offer"), ("d", "must be one of a, b, c")]:
        with pytest.raises(ValueError, match=message):
            agent.retire_arm(name)
    with pytest.raises(ValueError, match="needs a greatest_cost"):
        agent.add_arm("c")
    assert agent.add_arm("c", greatest_cost=0.02) == 2
    assert other.act(available={"a": False}).arm == 2 and agent.held == [0.025]


def test_a_worker_with_its_own_order_of_arms_gets_its_own_indices(path):
    frame = pd.DataFrame({"x": [0.0, 1], "a": 0.2, "b": 0.5, "c": 0.9})
    frame = frame.assign(**{f"{arm}|cost": 1 for arm in "abc"})

    def worker(names):
        env = cb.envs.from_frame(frame, arms=list(names), features="x", reward_range=(0, 1))
        greatest, row = [{"a": 1, "b": 2, "c": 4}[x] for x in names], cb.envs.encoder(env)({"x": 1})
        return cb.Agent(
            policies.paced(oracles.ridge()), env.spec, T, 1e6, greatest_cost=greatest, **path
        ), row

    first, _ = worker("ab")
    first.add_arm("c", greatest_cost=4)
    (first, usual), (second, own) = worker("abc"), worker("cab")
    assert second.spec.arm_names == ("c", "a", "b") and second.add_arm("b") == 2
    assert second.act(own, available=[True, False, False], id="r").arm == 0 and first.held == [4]
    assert first.act(usual, id="r").arm == 2  # so the features are the same too
    assert second.act(own, available={"c": False, "b": False}, greatest_cost=[0, 8, 0]).arm == 1
    second.revise(greatest_cost=[16, 1, 2])
    assert first.held == [24] and first.status()["plays"] == {"a": 1, "b": 0, "c": 1}
    first.retire_arm("a")
    third, own = worker("cb")
    assert third.act(own, available=[False, True]).arm == 1 and first.status()["plays"]["b"] == 1


@pytest.mark.parametrize("how", ["retired", "withdrawn"])
def test_evaluate_answers_over_the_arms_on_offer(how, path):
    agent, means = three_arms(50, NAMED, explore=1, **path), [*REWARDS, 0.7]
    serve(agent, 200)
    agent.add_arm("d")
    for t in range(600):
        is_there = t < 300 if how == "retired" else t < 3
        available = {"c": is_there} if how == "retired" or t >= 3 else None
        choice = agent.act(available=available, id=str(t))
        if how == "withdrawn" and choice.arm == 2:
            agent.cancel(choice.id)
        else:
            agent.learn(choice.id, means[choice.arm], 0.004)
    if how == "retired":
        agent.retire_arm("c")
    found = cb.evaluate(path["store"], {"greedy": policies.greedy(oracles.arm_mean())}, 100)
    assert 67 < found.reward.item() < 70  # it soon keeps to d, and with c would earn nearly 90


def test_an_untried_arm_that_only_the_last_request_lacks_is_still_on_offer(path):
    agent = cb.Agent(policies.fixed(0), NAMED, T, 50, **path)
    for t in range(40):
        agent.learn(agent.act(available={"c": t < 39}).id, 0.3, 0.001)
    assert cb.read_log(path["store"]).as_on_offer().available[:, 2].sum() == 39


def test_a_correction_replaces_a_cost_in_its_own_period(path):
    agent, other = (three_arms(5, NAMED, **path) for _ in range(2))
    earlier, wrong = (agent.act(available=[False, False, True]) for _ in range(2))
    agent.learn(earlier.id, 0.9, 0.0078125)
    with pytest.warns(match="far outside"):
        agent.learn(wrong.id, 0.9, 6)
    assert other.act().arm is None
    with pytest.raises(ValueError, match=r"correct\(\) replaces a cost"):
        other.learn(wrong.id, cost=0.015625)
    for _ in range(2):
        other.correct(wrong.id, cost=0.015625)
    assert agent.remaining == [5 - 0.0234375] and serve(agent, 100)[2] > 20
    agent.refill()
    before = agent.spent[0]
    other.correct(earlier.id, cost=1.0078125)
    assert agent.remaining == [5] and agent.spent == [pytest.approx(before + 1)]
    assert agent.status()["corrections"] == 2
    assert cb.read_log(path["store"]).outcomes[:2, 1].tolist() == [1.0078125, 0.015625]


def test_a_bidder_that_hears_only_of_its_wins(path):
    random = np.random.default_rng(0)
    values, prices = random.random(1500), random.integers(1, 30, 1500)
    spec, paid = cb.envs.auctions(values, prices, bids=range(30)).spec, 0
    agent = cb.Agent(AUTO, spec, 1500, 3000, default_cost=0, expire_after=10, **path)
    for value, price in zip(values, prices, strict=True):
        if price <= ((choice := agent.act([value])).arm or 0) < 30:
            agent.learn(choice.id, value, price)
            paid += price
    log = cb.read_log(path["store"])
    assert agent.spent == [paid] and 2850 < paid <= 3000
    assert log.outcomes[:, 1].sum() == pytest.approx(paid, abs=60) and (log.outcomes == 0).any()


def test_clicks_are_no_outliers_and_a_cap_holds_where_their_chances_are_overrated(recwarn):
    random, spent, clicks = np.random.default_rng(0), 0, 0
    values, prices = random.uniform(0.01, 0.1, 6000), random.integers(1, 30, 6000)
    spec, cap = (
        cb.envs.auctions(values, prices, bids=range(30)).spec,
        cb.at_most("cost", 300, per="reward"),
    )
    agent = cb.Agent(AUTO, spec, 6000, 1e6, constraints=[cap])
    for value, price, is_click in zip(
        values, prices, random.random(6000) < values / 3, strict=True
    ):
        has_won = price <= (choice := agent.act([value])).arm < 30
        agent.learn(choice.id, float(has_won and is_click), has_won * price)
        spent, clicks = spent + has_won * price, clicks + (has_won and is_click)
    assert clicks > 30 and not agent.status()["out_of_range"]
    assert spent / clicks < 330  # it is 15% uncertain; going by the chances alone, it is over 450


def test_constraints_can_be_added_changed_and_dropped(path):
    agent, other = (
        three_arms(50, replace(SPEC, resource_names=("usd",)), **path) for _ in range(2)
    )
    first = serve(agent, 200)
    waiting = agent.act()
    for cap in (0.005, 0.003):
        other.revise(constraints=[cb.at_most("usd", cap)])
        ((name, found),) = agent.status()["constraints"].items()
        assert name == f"usd <= {cap}"
        if cap == 0.005:  # it is over the whole period, and the policy remembers the arms
            assert found["value"] == pytest.approx(np.dot(first[:3], COSTS) / 200, rel=0.01)
            other.learn(waiting.id, REWARDS[waiting.arm], COSTS[waiting.arm])
        agent.refill(horizon=T)
        serve(agent, T)
        assert 0.8 * cap < other.status()["constraints"][name]["value"] <= cap
    agent.revise(constraints=[])
    assert serve(other, 50)[2] > 45 and "constraints" not in other.status()


@pytest.mark.thorough(name=set(BLIND) - {"aupd"})
@pytest.mark.parametrize("name", BLIND)
def test_any_policy_takes_new_constraints_and_stated_costs_or_is_left_as_it_was(name, tmp_path):
    play(agent := agent_of(BLIND[name], 999), 20, lag=2)
    floor, before = [cb.at_least("reward", 0.3)], agent.status()
    if not BLIND[name].takes_constraints:
        with pytest.raises(ValueError, match="constraints"):
            agent.revise(constraints=floor)
        assert agent.status() == before
    else:
        agent.revise(constraints=floor)
    choice = agent.act(FEATURES[0], greatest_cost=[0.015625, 0], row=0)
    estimates = agent._rounds.compiled.decision.read()[2:4]
    assert choice.arm is not None and np.less_equal(estimates, [0.015625, 0]).all()
    agent.save(tmp_path / "a")
    assert play(cb.Agent.load(tmp_path / "a", BLIND[name]), 50, lag=2) == play(agent, 50, lag=2)


def test_a_request_holds_what_it_states_beside_those_that_state_nothing():
    agent = three_arms(1, NAMED)
    first = agent.act(greatest_cost={"a": 0.96875, "b": 2, "c": 2})
    assert (first.arm, agent.held) == (0, [0.96875])
    assert agent.act(greatest_cost=0.0625).arm is None
    assert sum(agent.act(available=[False, False, True]).arm == 2 for _ in range(9)) == 3
    agent.revise(greatest_cost=0.0078125)
    assert agent.held == [0.96875 + 3 * 0.0078125]
    with pytest.warns(match="passed greatest_cost"):
        agent.learn(agent.act(greatest_cost=0.001).id, 0.3, 0.002)
    agent.learn(first.id, 0.3, 0.03)
    assert agent.status()["above_greatest_cost"] == 1
    with pytest.raises(ValueError, match=r"must name each of \['x', 'y'\]"):
        spec = replace(agent_of().spec, resource_names=("x", "y"))
        cb.Agent(BLIND["aupd"], spec, 70, 9).act(FEATURES[0], greatest_cost={"x": 1})
    for wrong, message in [(-1, "at least 0"), ([1, 2], "must have shape"), (np.nan, "finite")]:
        with pytest.raises(ValueError, match=message):
            agent.act(greatest_cost=wrong)


def test_a_users_policy_is_told_its_real_costs_and_never_estimates_more_than_is_stated():
    agent = agent_of(own_policy(0))
    for stated, cost in [([1, 1], [1, 1]), ([0, 1], [0, 1])]:
        choice = agent.act(FEATURES[0], greatest_cost=stated)
        agent.learn(choice.id, 1, cost)
    assert jax.tree.leaves(agent._rounds.compiled.agent.state) == [1]  # it counts first costs


def test_a_team_that_is_dry_takes_nothing_from_the_others():
    """Each team's best mix is 5/6 of the middle arm and 1/6 of the last, which earns 0.65."""
    costs = np.einsum("a,xk->xak", COSTS, np.c_[np.ones(3), np.eye(3)])
    spec = cb.envs.table(np.eye(3), [REWARDS] * 3, costs).spec
    budgets, earned = [12, 2.5, 2.5, 0.05], np.zeros((3, 500))
    agent = cb.Agent(AUTO, spec, 1500, budgets)
    for t, team in enumerate(list(range(3)) * 500):
        if (choice := agent.act(np.eye(3)[team], greatest_cost=1.5 * costs[team])).arm is not None:
            earned[team, t // 3] = REWARDS[choice.arm]
            agent.learn(choice.id, REWARDS[choice.arm], costs[team, choice.arm])
    assert earned[:2].all() and not earned[2, 100:].any()
    assert (earned[:2].mean(axis=1) > 0.635).all() and np.less_equal(agent.spent, budgets).all()


def test_another_teams_request_teaches_what_it_would_have_cost_this_one():
    spec = cb.envs.table(None, [[1]], [[[1, 1, 1]]]).spec
    agent = cb.Agent(policies.greedy(oracles.arm_mean(width=0)), spec, T, 99)
    for draws_on, cost in [([1, 1, 0], 0.25), ([1, 0, 1], 0.75)]:
        agent.learn(agent.act(greatest_cost=draws_on).id, 1, cost * np.array(draws_on))
    agent.act(greatest_cost=[1, 1, 0])
    assert agent._rounds.compiled.decision.read()[2:5] == pytest.approx([0.5, 0.5, 0])
    assert agent.spent == [1, 0.25, 0.75]


def test_what_a_request_could_not_afford_is_read_as_not_on_offer(path):
    agent = three_arms(5, NAMED, explore=1, **path)
    for t in range(40):
        choice = agent.act(greatest_cost=[0.01, 0.01, 9 if t % 2 else 0.01])
        agent.learn(choice.id, REWARDS[choice.arm], COSTS[choice.arm])
    log = cb.read_log(path["store"])
    assert log.available[:, 2].tolist() == [True, False] * 20
    np.testing.assert_allclose(log.sampling.exposures, 1)
