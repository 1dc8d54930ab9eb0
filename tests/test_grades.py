"""Rewards of which only a sample ever comes, or which come after their choices have expired."""

import jax
import numpy as np
import pytest

import cbwk_jax as cb
from cbwk_jax import envs, oracles, policies
from cbwk_jax.engine.grades import Grades
from tests.helpers import arms
from tests.test_agent import BLIND, FEATURES, agent_of, outcome, own_policy

AUTO, MEANS, COSTS = policies.auto(), [0.6, 0.95, 0.95], [0.1, 0.5, 1.0]
COINS = arms(MEANS, COSTS, noise="bernoulli", resource_names=["usd"])
GOAL = {"constraints": [cb.at_least("reward", 0.8)], "minimize": "usd"}
pytestmark = pytest.mark.filterwarnings("ignore:choices are expiring")


def test_the_estimate_of_the_missing_rewards_by_hand():
    grades = Grades(asked=10)
    assert grades.unheard_error == grades.standard_error(1) == grades.tell() == 0
    for error in (0.5, -0.25):
        grades.add(error)
    variance = (2 * 0.375**2 + 0.5**2) / 2
    assert grades.unheard_error == 8 * 0.125
    assert grades.standard_error(1) == pytest.approx((variance * 10 * 8 / 2) ** 0.5)
    assert [grades.tell(), grades.tell()] == pytest.approx([0.2, 0.16])


@cb.component
class Counting(cb.types.PolicyWrapper):
    """It records how many rewards and costs it has been given, and their sums."""

    def init(self, problem, draws):
        return self.inner.init(problem, draws), np.zeros(4, np.float32)

    def decide(self, problem, state, observation, draws):
        return self.inner.decide(problem, state[0], observation, draws)

    def advance(self, problem, state, *round):
        return state, None

    def learns_apart(self, problem):
        return True

    def learn(self, problem, state, sample):
        counts = sample.weight * np.array([sample.has_reward, sample.has_costs])
        return state[0], state[1] + jax.numpy.append(counts, sample.values)

    def recorded(self, problem, state):
        return {"heard": state[1]}

    def prices(self, problem, state):
        return np.zeros(1)

    queue = prices


@pytest.mark.parametrize("delay", [0, [2, 9]], ids=["at once", "random"])
@pytest.mark.thorough(engine=["scan"])
def test_only_the_observed_share_of_the_rewards_arrives(engine, delay):
    env = envs.delayed(arms([0.5], [0.25]), reward=delay, observed=0.2)
    trials = cb.run_trials(env, Counting(policies.fixed(0)), 500, [999], 64, trace=True)
    rewards, costs, reward_sum, cost_sum = np.asarray(trials.trace.recorded["heard"])[0, :, -1].T
    assert (costs == 500).all() and (cost_sum == 125).all() and (trials.reward == 250).all()
    assert (reward_sum == rewards / 2).all()  # so no other reward shows through
    assert rewards.mean() == pytest.approx(99, abs=4) and rewards.std() == pytest.approx(9, abs=2.5)


def test_the_share_is_checked_and_all_is_no_change():
    assert envs.delayed(COINS, observed=1) is COINS
    with pytest.raises(ValueError, match="observed must be at most 1"):
        envs.delayed(COINS, observed=20)
    with pytest.raises(ValueError, match="delays"):
        envs.phases([envs.delayed(COINS, observed=x) for x in (0.2, 0.3)], [0, 9])


def graded_run(seed, n=2000):
    agent, random = cb.Agent(AUTO, COINS.spec, n, [n], seed, **GOAL), np.random.default_rng(seed)
    rewards, late = np.zeros(n), {}
    for t in range(n):
        agent.learn((choice := agent.act()).id, cost=COSTS[choice.arm])
        rewards[t] = random.random() < MEANS[choice.arm]
        if random.random() < 0.2:
            late[t + 50] = choice.id, rewards[t]
        if t in late:
            agent.learn(*late.pop(t))
    return rewards.mean(), agent.status()["constraints"]["reward >= 0.8"]


@pytest.mark.thorough
def test_a_floor_is_met_and_reported_from_a_sample_as_the_simulator_predicts():
    truths, told = zip(*map(graded_run, range(20)), strict=True)
    low, high = np.transpose([x["interval"] for x in told])
    assert sum(np.less(truths, 0.8)) <= 2 and sum((low <= truths) & (truths <= high)) >= 16
    assert (high - low).max() < 0.07 and np.mean([x["graded"] for x in told]) == pytest.approx(
        0.195, abs=0.01
    )
    env = envs.delayed(COINS, reward=50, observed=0.2)
    trials = cb.run_trials(env, AUTO, 2000, [2000], 128, stop="skip", **GOAL)
    assert trials.reward.mean() / 2000 == pytest.approx(np.mean(truths), abs=0.01)
    assert (trials.violation > 0).mean() < 0.1 and trials.reward.min() > 0.75 * 2000


def test_an_optimistic_policy_is_charged_for_the_rewards_that_never_come():
    env, policy = envs.delayed(COINS, observed=0.1), policies.aupd(oracles.arm_mean(width=3))
    trials = cb.run_trials(env, policy, 2000, [2000], 64, periods=2, **GOAL)
    assert trials.reward.mean() / 2000 > 0.78


def test_silence_with_a_default_is_not_taken_for_a_sample():
    agent = cb.Agent(policies.fixed(0), COINS.spec, 99, [99], default_reward=0, **GOAL)
    ids = [agent.act().id for _ in range(10)]
    before = agent.status()["constraints"]["reward >= 0.8"]["value"]
    agent.learn(ids[0], 1)
    found = agent.status()["constraints"]["reward >= 0.8"]
    assert found["value"] == pytest.approx(0.9 * before + 0.1)
    assert (found["graded"], found["interval"]) == (0.1, None)


@pytest.mark.thorough(name=["aupd"])
@pytest.mark.parametrize("name", ["auto", "aupd", "own"])
@pytest.mark.parametrize("is_forgotten", [False, True], ids=["remembered", "from the store"])
def test_an_outcome_teaches_as_much_after_its_choice_has_expired(
    name, is_forgotten, tmp_path, monkeypatch
):
    policy, options = own_policy(0) if name == "own" else BLIND[name], {}
    if is_forgotten:
        monkeypatch.setattr("cbwk_jax.agent.choices.REMEMBERED", 0)
        options = {"store": tmp_path / "a.db", "full_sync": False}
    late, patient = agent_of(policy, 999, expire_after=3, **options), agent_of(policy, 999)
    agents = (
        [late, patient] + [cb.Agent.open(options["store"], policy)] if options else [late, patient]
    )
    for agent in agents[:2]:
        only = [None if name == "own" else np.arange(4) == t % 4 for t in range(12)]
        choices = [agent.act(FEATURES[t], available=only[t]) for t in range(12)]
        if name != "own":
            agent.add_arm("new")
        for t, choice in enumerate(choices[:8]):
            for part, value in outcome(t, choice.arm).items():
                agent.learn(choice.id, **{part: value})
    assert [late.status()[x] for x in ("missing_rewards", "late_rewards")] == [1, 8]
    assert agents[-1].status()["rewards_by_arm"] == patient.status()["rewards_by_arm"]
    states = [x._rounds.compiled.agent.state for x in agents]
    for state in states:
        np.testing.assert_equal(
            *(jax.tree.leaves(getattr(x, "learned", x)) for x in (state, states[1]))
        )
    if name == "auto":  # one choice has expired for good, and three are open
        assert states[0].awaited.costs.sum() == 3 and states[0].plays.sum() == 11
