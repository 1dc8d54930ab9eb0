"""Worlds with state, through an adversary that punishes the arms that were played most."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import optimize

import cbwk_jax as cb
from cbwk_jax import oracles, policies

COSTS = np.array([0.5, 1, 2], np.float32)
SPEC = cb.types.Spec(np.array([[0, 1], [0, 2]], np.float32), n_arms=3, n_features=0)


@cb.component
class Adversary(cb.types.Environment):
    spec: cb.types.Spec = SPEC

    def instance(self, draws):
        return jnp.zeros(3)

    def context(self, plays, draws):
        return None

    def features(self, plays, context):
        return jnp.zeros((3, 0))

    def mean(self, plays, context, arm):
        return jnp.stack([1 / (1 + plays[arm] / 8), jnp.asarray(COSTS)[arm]])

    def react(self, plays, context, arm, draws):
        return plays.at[arm].add(1)

    def recorded(self, plays):
        return {"plays": plays}


GREEDY = policies.greedy(oracles.exact())


def by_hand(budget):
    """The means of 40 rounds, and the arms of a greedy policy that stops at an overdraft."""
    plays, means, arms = np.zeros(3), [], []
    for t in range(40):
        means.append(1 / (1 + plays / 8))
        if len(arms) == t and COSTS[[*arms, arm := means[-1].argmax()]].sum() <= budget:
            plays[arm] += 1
            arms.append(arm)
    return np.array(means), arms


def test_the_instance_follows_the_paid_arms(engine):
    trials = cb.run_trials(Adversary(), GREEDY, 40, [20, 99], 2)
    for i, budget in enumerate([20, 99]):
        means, arms = by_hand(budget)
        assert trials.reward[i, 1] == pytest.approx(means[range(len(arms)), arms].sum())
        assert trials.curve.recorded["plays"][i, 1, -1].tolist() == np.bincount(arms).tolist()
    assert trials.rivals is trials.revenue is None


def test_the_simulator_steps_it_and_leaves_it_alone_once_done():
    game, (means, arms) = cb.simulator(Adversary(), 40, 99, sees_means=True), by_hand(99)
    seen, state = game.reset()
    for t, arm in enumerate(arms):
        assert seen.means[0] == pytest.approx(means[t])
        seen, state, *_ = game.step(state, arm)
    assert game.step(state, 0)[1].trial.instance.sum() == 40


def test_hindsight_is_the_optimum_on_the_rounds_that_were_met(engine):
    job = {"regret": "hindsight", "progress": False}
    results = cb.sweep(Adversary(replace(SPEC, null_arm=True)), {"g": GREEDY}, 40, [20, 99], **job)
    for budget in 20, 99:
        means, arms = by_hand(budget)
        rows = np.vstack([np.tile(COSTS, 40), np.kron(np.eye(40), np.ones(3))])
        best = -optimize.linprog(-means.ravel(), rows, [budget, *[1] * 40]).fun
        assert results.hindsight_value.sel(budget=budget).item() == pytest.approx(best, 1e-4)
        assert results.plays.sel(budget=budget).values.ravel().tolist() == [*np.bincount(arms)]


@cb.component
class Doubled(cb.types.EnvironmentWrapper):
    def mean(self, instance, context, arm):
        return self.env.mean(instance, context, arm) * np.array([2, 1])


@pytest.mark.parametrize(
    "env", [Adversary(), cb.envs.delayed(Doubled(SPEC, Adversary()), reward=2)]
)
def test_nothing_freezes_it(env):
    for benchmark in cb.fluid_value, cb.fluid_prices, cb.hindsight_value, cb.slater_margin:
        with pytest.raises(ValueError, match='reacts to the policy.*regret="hindsight"'):
            benchmark(env, 40, [20])
    with pytest.raises(ValueError, match="reacts to the policy"):
        cb.sweep(env, {"g": GREEDY}, 40, [20])
    with pytest.raises(ValueError, match="reacts to the policy"):
        cb.run_trials(env, policies.best_mix(env), 40, [20])
    with pytest.raises(ValueError, match="would stand still"):
        cb.run_trials(cb.envs.phases([env, env], [0, 9]), GREEDY, 40, [20])


def test_wrappers_constraints_and_a_users_vmap_keep_the_state():
    def reward(budget):
        env, floor = Doubled(SPEC, Adversary()), [cb.at_least("reward", 0)]
        policy = policies.fixed(0)
        return cb.run_trials(env, policy, 40, budget[None], constraints=floor).reward[0, 0]

    expected = [(2 / (1 + np.arange(n) / 8)).sum() for n in (6, 40)]
    assert jax.jit(jax.vmap(reward))(jnp.array([3.0, 99])) == pytest.approx(np.array(expected))


@cb.component
class Growing(Adversary):
    def react(self, plays, context, arm, draws):
        return jnp.append(plays, 1.0)


@cb.component
class Clashing(Adversary):
    def recorded(self, plays):
        return {"pulls": plays}


def test_faults_are_named():
    with pytest.raises(ValueError, match=r"react must return an instance like the last.*\[3\]"):
        cb.run_trials(Growing(), GREEDY, 40, [20])
    with pytest.raises(
        ValueError, match="In round 0, Growing.react: the state must keep its shape"
    ):
        cb.check_component(Growing(), rounds=1, progress=False)
    with pytest.raises(ValueError, match="cannot record a value named 'pulls'"):
        cb.sweep(Clashing(), {"g": GREEDY}, 40, [20], regret=False)


@pytest.mark.thorough
@pytest.mark.parametrize("name", ["own", "market", "wrapped", "wrapped table"])
def test_check_component_takes_it(name):
    wider, table = replace(SPEC, ranges=2 * SPEC.ranges), [[[0.5], [1], [2]]]
    env = {
        "own": Adversary(),
        "market": cb.envs.market([[3, 4]], [cb.Bidder(policies.paced_bid(), 50)], bids=range(6)),
        "wrapped": Doubled(wider, Adversary()),
        "wrapped table": Doubled(wider, cb.envs.table(np.zeros((1, 3, 0)), [[0, 1, 1]], table)),
    }[name]
    assert "the kernel takes it" in cb.check_component(env, rounds=2, progress=False)


@pytest.mark.thorough
def test_an_edit_of_react_is_noticed(monkeypatch):
    def plays():
        return cb.run_trials(Adversary(), GREEDY, 40, [99]).curve.recorded["plays"][0, 0, -1].sum()

    assert plays() == 40
    monkeypatch.setattr(Adversary, "react", lambda self, x, _, arm, draws: x.at[arm].add(2))
    assert plays() == 80
