"""`jax.random` in users' parts, on every engine."""

from dataclasses import replace

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import cbwk_jax as cb
from cbwk_jax.core.draws import threefry
from cbwk_jax.types import Decision, Policy

pytestmark = pytest.mark.filterwarnings("error")
ENV = cb.envs.table(None, [[0.3, 0.7, 0.5]], np.ones((1, 3, 1)), noise=["bernoulli", 0])


@cb.component
class Thompson(Policy):
    def init(self, problem, draws):
        return jnp.ones((2, problem.spec.n_arms))

    def decide(self, problem, state, observation, draws):
        drawn = jax.random.beta(draws.key("posterior"), *state)
        return Decision(drawn.argmax(), drawn.max(), jnp.zeros(1), 1.0)

    def update(self, problem, state, observation, decision, feedback):
        return state.at[:, decision.arm].add(jnp.stack([feedback.reward, 1 - feedback.reward]))


@cb.component
class Splitting(Policy):
    """It has a key as a field, and another as its state."""

    key: jax.Array

    def init(self, problem, draws):
        return jax.random.fold_in(self.key, draws.trial)

    def decide(self, problem, state, observation, draws):
        return Decision(jax.random.randint(state, (), 0, 3), 0.0, jnp.zeros(1), 1.0)

    def update(self, problem, state, observation, decision, feedback):
        return jax.random.split(state)[0]


def arms_by_hand(trial):
    key = jax.random.fold_in(jax.random.key(3), trial)
    for _ in range(8):
        yield int(jax.random.randint(key, (), 0, 3))
        key = jax.random.split(key)[0]


def test_a_key_is_two_words_of_its_stream():
    found = jax.random.key_data(cb.Draws.for_trial(9, 4).at(7).key("a"))
    counters = np.uint32([0xE8B7BE43, 0xE8B7BE44])  # from the CRC-32 of "a"
    np.testing.assert_array_equal(found, threefry(*np.uint32([9, 4, 7]), counters))


@pytest.mark.usefixtures("on_cpu")
@pytest.mark.thorough
def test_thompson_sampling_takes_the_kernel_and_matches_the_scan():
    kernel, scan = (
        cb.run_trials(ENV, Thompson(), 150, [150], 18, trace=True, engine=engine)
        for engine in ("auto", "scan")
    )
    assert kernel.engine == "kernel" and kernel.pulls[..., 1].mean() > 100
    chex.assert_trees_all_close(replace(kernel, engine="scan"), scan, rtol=1e-5)


def test_keys_can_be_fields_and_state(engine):
    trials = cb.run_trials(ENV, Splitting(jax.random.key(3)), 8, [9], 2, trace=True)
    assert trials.trace.action[0].tolist() == [[*arms_by_hand(trial)] for trial in range(2)]


@pytest.mark.thorough
def test_keys_pass_through_a_users_jit_and_a_gpus_kernel(as_gpu):
    def arms(policy):
        return cb.run_trials(ENV, policy, 8, [9], trace=True, engine="kernel").trace.action

    assert jax.jit(arms)(Splitting(jax.random.key(3))).ravel().tolist() == [*arms_by_hand(0)]


def test_an_agent_saves_its_keys(tmp_path):
    policy = Splitting(jax.random.key(3))
    agent = cb.Agent(policy, ENV.spec, 20, [99])
    for arm in arms_by_hand(0):
        assert (choice := agent.act()).arm == arm
        agent.learn(choice.id, 1, [1])
        agent.save(tmp_path / "agent")
        agent = cb.Agent.load(tmp_path / "agent", policy)
