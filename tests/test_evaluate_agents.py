"""Judging policies from an agent's own log, and policies that learn from a short one."""

import json
from collections import defaultdict
from datetime import timedelta

import numpy as np
import pandas as pd
import pytest

import cbwk_jax as cb
from cbwk_jax import envs, oracles, policies
from tests.test_evaluate import PACED, T, drawn_log
from tests.test_evaluate_rules import covers

pytestmark = pytest.mark.filterwarnings("ignore:choices are expiring")
REWARDS, COSTS = np.array([0.3, 0.6, 0.9]), np.array([0.01, 0.3, 1])
SPEC = envs.table(None, [REWARDS], COSTS[None, :, None], arm_names=list("abc")).spec
ARMS = {arm: {arm: 1} for arm in "abc"}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "log.jsonl"


def agent_of(path, budget=1e6, **options):
    usual = {"explore": 0.6, "clock": lambda: 0.0}
    return cb.Agent(policies.fixed("c"), SPEC, 200, budget, log=path, **usual | options)


def serve(agent, n, rewards=REWARDS, seed=0):
    for coin in np.random.default_rng(seed).random(n):
        if (arm := (choice := agent.act()).arm) is not None:
            agent.learn(choice.id, 1.0 * (coin < rewards[arm]), COSTS[arm % 3])


def test_a_log_whose_budget_binds_speaks_for_every_arm(path):
    """Under fallback, `c` is played 30 times a day and `b` 100 times, which leaves nothing."""
    agent = agent_of(path, 30)
    for day in range(60):
        serve(agent, 100, seed=day)
        agent.refill(horizon=200)
    log = cb.read_log(path)
    assert log.available is None and (log.arms == 2).mean() < 0.4
    unlimited = cb.evaluate(log, ARMS, method=["ipw", "doubly_robust", "bootstrap"])
    assert covers(unlimited, REWARDS.repeat(3)) and (unlimited.reward_low > 0.2).all()
    assert covers(cb.evaluate(log, ARMS, 1000, [150], periods=5), np.array([300, 300, 135]))


def test_only_rows_in_which_an_arm_could_be_explored_stand_for_it(path):
    """With no money to spare, the agent plays `c` only where its policy wants to."""
    random, features = np.random.default_rng(0), np.eye(2)
    env = envs.table(features, [REWARDS] * 2, [COSTS[:, None]] * 2, arm_names=list("abc"))

    @cb.component
    class WhereItPays(policies._fixed.Unchanging):
        def init(self, problem, draws):
            return None

        def decide(self, problem, state, observation, draws):
            arm = 2 * ((observation.features[0, 1] > 0) & observation.available[2])
            return cb.types.Decision(arm.astype("int32"), 0.0, 0 * problem.budgets, 1.0)

    agent = cb.Agent(WhereItPays(), env.spec, 10**4, 1e5, log=path, explore=0.6)
    for t, kind in enumerate(random.integers(2, size=4000)):
        if t == 2000:
            agent.revise(10**8)
        choice = agent.act(features[kind])
        agent.learn(choice.id, float(kind), COSTS[choice.arm])
    found = cb.evaluate(path, {"": {"c": 1}}, method=["ipw", "snipw"])
    assert covers(found, 0.5) and found.reward[1] == pytest.approx(0.5, abs=0.04)


def test_a_log_without_exploration_names_explore(path):
    serve(agent_of(path, explore=0), 300)
    with pytest.warns(match="never tried '[ab]'.*explore=0.05"):
        found = cb.evaluate(path, ARMS)
    assert found.reward.isna().tolist() == [True, True, False]


def clicks(agent, n, longest, zeros_after=None):
    """A click comes up to `longest` requests late. A failure is silent, or comes later still."""
    random, due = np.random.default_rng(0), defaultdict(list)
    for t in range(n):
        agent.learn((choice := agent.act()).id, cost=0.1)
        if random.random() < 0.1:
            due[t + random.integers(longest)].append((choice.id, 1))
        elif zeros_after:
            due[t + zeros_after].append((choice.id, 0))
        for id, reward in due.pop(t, []):
            agent.learn(id, reward)


def test_with_clicks_alone_it_asks_what_silence_means_and_leaves_out_young_choices(path):
    clicks(agent_of(path, expire_after=2500), 5000, 2400)
    with pytest.raises(ValueError, match="If silence means failure, pass default_reward=0"):
        cb.evaluate(path, ARMS, 50, [50])
    log = cb.read_log(path, default_reward=0)
    assert 2500 <= len(log.arms) < 2700 and log.outcomes[:, 0].mean() == pytest.approx(
        0.1, abs=0.012
    )
    assert covers(cb.evaluate(log, ARMS, 50, [500]), 5)


def test_good_news_that_comes_sooner_does_not_count_sooner(path):
    clicks(agent_of(path), 2000, 1, zeros_after=1500)
    log = cb.read_log(path)
    assert len(log.arms) == pytest.approx(500, abs=3)
    assert log.outcomes[:, 0].mean() == pytest.approx(0.1, abs=0.03)


@pytest.mark.parametrize(("longest", "is_read"), [(20, True), (3000, False), (10**9, False)])
def test_before_any_choice_expires_silence_counts_only_if_rewards_come_soon(path, longest, is_read):
    clicks(agent_of(path, default_reward=0), 1000, longest)
    if is_read:
        assert cb.read_log(path).outcomes[:, 0].mean() == pytest.approx(0.1, abs=0.02)
    else:
        with pytest.raises(ValueError, match="no choice of the log has expired yet"):
            cb.read_log(path)


def test_a_burst_at_the_end_is_young_by_the_clock(path):
    now, wait = [0.0], timedelta(seconds=99)
    agent = agent_of(path, expire_after=wait, default_reward=0, clock=lambda: now[0])
    for _ in range(200):
        choice, now[0] = agent.act(), now[0] + 50
        agent.learn(choice.id, 1, 0.1)
    for _ in range(200):
        agent.learn(agent.act().id, cost=0.1)
    assert cb.read_log(path).outcomes[:, 0].tolist() == [1] * 200


def test_one_arms_cancellations_are_no_sign_of_bias(path):
    agent = agent_of(path)
    for t in range(3000):
        choice = agent.act()
        is_down = choice.arm == 2 and t % 2
        agent.cancel(choice.id) if is_down else agent.learn(choice.id, REWARDS[choice.arm], 0.1)
    found = cb.evaluate(path, ARMS, method="ipw")
    np.testing.assert_allclose(found.reward, REWARDS, 0.07)


def test_an_arm_that_was_added_is_judged_as_if_it_had_always_been_there(path):
    serve(agent := agent_of(path), 1000)
    agent.add_arm("new")
    with pytest.warns(match="never tried 'new'"):
        cb.evaluate(path, {"": {"new": 1}})
    serve(agent, 1000, [0, 0, 0, 1])
    each = np.tile([0, 0, 0, 1], (2000, 1))
    found = cb.evaluate(path, {"mix": {"new": 1}, "table": each}, method="snipw")
    assert found.reward.tolist() == pytest.approx([1, 1])


def test_a_log_that_holds_its_events_twice_is_refused(path):
    serve(agent_of(path), 3)
    path.write_text(2 * path.read_text())
    with pytest.raises(ValueError, match="row 9 of the log repeats row 2 whole"):
        cb.read_log(path)


def released_log(path, ids, payable=3, seed=0):
    """As the release wrote one, for `fixed("a")` with `explore=0.3`."""
    random, lines = np.random.default_rng(seed), []
    for id, k in zip(ids, np.broadcast_to(payable, len(ids)).tolist(), strict=True):
        arm = int(random.integers(k)) if random.random() < 0.3 else 0
        line = {"id": int(id), "arm": "abc"[arm], "probability": 0.3 / k + 0.7 * (arm == 0)}
        line |= {"reward": float(random.random() < REWARDS[arm]), "cost": COSTS[arm]}
        lines.append(line | {"features": [1.0], "available": dict.fromkeys("abc", True)})
    path.write_text("".join(json.dumps(line) + "\n" for line in lines))
    return path


def test_a_released_log_opens_though_its_ids_restart_but_not_if_it_was_copied(path):
    released_log(path, [*range(300), *range(200, 500), *range(300)])
    assert len(cb.read_log(path, spec=SPEC).arms) == 900
    assert len(cb.read_log(pd.read_json(path, lines=True)).arms) == 900
    path.write_text(2 * path.read_text())
    with pytest.raises(ValueError, match="repeats row"):
        cb.read_log(path)


def test_a_released_logs_probabilities_show_which_arms_could_be_paid_for(path):
    ids = [260 * day + t for day in range(60) for t in range(150)]  # the rest were refused
    released_log(path, ids, np.tile(np.repeat([3, 2, 1], 50), 60))
    found = cb.evaluate(path, ARMS, method="ipw")
    assert covers(found, REWARDS) and (found.reward_low > 0.25).all()


def test_a_released_log_that_left_out_silent_choices_is_not_trusted(path):
    released_log(path, np.flatnonzero(np.random.default_rng(0).random(9000) < 0.1))
    with pytest.warns(match="its ids skip 8,.* drop_missing=True"):
        assert cb.evaluate(path, ARMS).reward.isna().all()
    assert covers(cb.evaluate(path, ARMS, drop_missing=True), REWARDS)


@pytest.mark.thorough
def test_the_method_follows_the_length_of_the_log():
    options = {"features": "kind", "null_arm": True, "stop": "strict"}
    long, short = (
        cb.evaluate(x, {"": PACED}, T, [12], **options) for x in (drawn_log(), drawn_log(1)[:150])
    )
    assert (long.method[0], short.method[0]) == ("replay", "bootstrap")
    assert covers(short, long.reward[0]) and short.reward_low[0] > 0


@pytest.mark.thorough
def test_a_learner_gains_nothing_by_learning_the_logs_noise():
    """Every arm pays half the time, and 60 useless features tell the 300 rows apart."""
    random = np.random.default_rng(0)
    log = pd.DataFrame({"x": list(random.normal(size=(300, 60))), "probability": 0.5})
    log = log.assign(arm=random.integers(2, size=300), reward=random.integers(2, size=300))
    found = cb.evaluate(log, {"": policies.greedy(oracles.ridge())}, 300, features="x").iloc[0]
    assert found.reward == pytest.approx(300 * log.reward.mean(), abs=15)
    assert found.reward_high - found.reward > 1.2 * (found.reward - found.reward_low)


def test_without_a_horizon_a_policy_that_learns_by_refits_is_no_rule():
    trees = policies.greedy(oracles.boosted_trees())
    with pytest.warns(match="it learns or paces"):
        assert cb.evaluate(drawn_log(), {"": trees}, method="ipw").reward.isna().all()
