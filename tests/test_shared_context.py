"""Tables with 0/1 outcomes, with one context for all arms, and with no features."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest

import cbwk_jax as cb
from cbwk_jax import oracles, policies
from cbwk_jax.engine.job import bytes_per_trial, checked_job
from cbwk_jax.types import Estimate, Oracle
from tests.helpers import TEXTBOOK, one_run, ridge_bounds, shared_arrays, shared_table

UNIT = {"reward_range": (0, 1), "cost_range": (0, 1)}


def test_bernoulli_outcomes_are_0_or_1_for_their_targets_alone():
    env = cb.envs.table(None, [[0.3]], [[[0.5, 0.8]]], noise=["bernoulli", 0.1, "bernoulli"])
    np.testing.assert_array_equal(env.spec.ranges, [[0, 1], [0, 0.5], [0, 1]])
    trace = one_run(cb.run_trials(env, policies.fixed(0), 20_000, [1e6], trace=True))
    seen = np.column_stack([trace.reward_seen, trace.cost_seen])
    assert set(seen[:, 0]) == set(seen[:, 2]) == {0, 1}
    np.testing.assert_allclose(seen.mean(0), [0.3, 0.5, 0.8], atol=0.01)
    np.testing.assert_allclose(np.cov(seen.T), np.diag([0.21, 0.01, 0.16]), atol=0.005)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"noise": "bernoulli"}, 'costs with noise="bernoulli" must be from 0 to 1.* 2 to 2'),
        ({"noise": "poisson"}, "must be one of bernoulli, got 'poisson'"),
        ({"noise": ["bernoulli"]}, "noise must be one number, or 2"),
        ({"rewards": [0.5]}, r"rewards must have shape \[contexts, arms\]"),
        ({"features": np.ones((2, 3))}, r"rewards must have shape \[2, 1\]"),
    ],
)
def test_bad_tables_name_the_cause(arguments, message):
    with pytest.raises(ValueError, match=message):
        cb.envs.table(**{"features": None, "rewards": [[0.5]], "costs": [[[2.0]]]} | arguments)


@pytest.mark.parametrize("cached_bytes", [0, 2**19])
def test_ridge_on_a_shared_context_is_numpys_on_blocks(cached_bytes, monkeypatch):
    monkeypatch.setattr("cbwk_jax.policies._shared.learner._CACHED_BYTES", cached_bytes)
    env = shared_table(noise=0.1, null_arm=True, **UNIT)
    horizon = 60 + bool(cached_bytes)  # so that each is traced anew
    trace = one_run(
        cb.run_trials(env, policies.uniform(oracles.ridge(**TEXTBOOK)), horizon, [99], trace=True)
    )
    blocks = np.einsum("xd,ab->xabd", shared_arrays()[0], np.eye(3)).reshape(30, 3, 6)
    for t, (upper, lower) in enumerate(ridge_bounds(blocks, trace, 0.3, 1.0, 1)):
        np.testing.assert_allclose(trace.reward_estimate[t], upper[trace.action[t]], atol=1e-5)
        np.testing.assert_allclose(trace.cost_estimate[t], lower[trace.action[t]], atol=1e-5)
    assert t == horizon - 1


@cb.component
class Last(Oracle):
    """A user's oracle that ignores weights and has a number for each arm."""

    bonus: jax.Array

    def init(self, task, draws):
        return jnp.zeros(task.n_targets)

    def predict(self, task, state, observation):
        return Estimate.around(state[:, None] + self.bonus, 0.0, 9 * task.ranges)

    def update(self, task, state, sample):
        return sample.values


def test_a_users_oracle_learns_each_arm_apart():
    policy = policies.uniform(Last(np.array([0.0, 1.0, 2.0], np.float32)))
    trace, last = one_run(cb.run_trials(shared_table(), policy, 40, [99], trace=True)), np.zeros(3)
    for arm, estimate, seen in zip(
        trace.action, trace.reward_estimate, trace.reward_seen, strict=True
    ):
        assert estimate == pytest.approx(last[arm] + arm)
        last[arm] = seen


def test_an_oracle_with_a_history_fits_each_arm_apart():
    env = cb.envs.table(None, [[0.2, 0.8]], np.zeros((1, 2, 1)), **UNIT)
    trees = oracles.boosted_trees(n_trees=2, depth=1, n_bins=2, prior=0)
    trace = one_run(cb.run_trials(env, policies.uniform(trees), 70, [1], trace=True))
    np.testing.assert_allclose(trace.reward_estimate[40:], trace.reward_mean[40:], atol=1e-4)


def frame_of(n_arms, d):
    rows = pd.MultiIndex.from_product([range(3), range(n_arms)], names=["context", "arm"])
    features = np.random.default_rng(0).random((3, d)).repeat(n_arms, axis=0)
    return pd.DataFrame(features, rows).rename(columns=str).assign(reward=1, cost=1).reset_index()


@pytest.mark.parametrize("policy", [policies.paced(oracles.ridge()), policies.auto()])
@pytest.mark.thorough
def test_memory_grows_linearly_in_arms(policy):
    def size(n_arms):
        options = {"shared_context": True} if n_arms < 12 else {}
        env = cb.envs.from_frame(frame_of(n_arms, 384), features=map(str, range(384)), **options)
        return bytes_per_trial(checked_job(env, 10, [1], 1, 0, 0), policy)

    assert size(12) == pytest.approx(3 * size(4), rel=0.01)


def test_a_frames_shared_context_is_one_of_its_blocks():
    frame = frame_of(2, 2).sample(frac=1, random_state=0)
    blocks, shared = (
        cb.envs.from_frame(frame, features=["0", "1"], shared_context=s) for s in (None, True)
    )
    np.testing.assert_allclose(shared.pool, blocks.pool[:, :3], atol=1e-6)
    for features, env in [(blocks.features(None, 1), blocks), (shared.features(None, 1), shared)]:
        scaled = env.spec.scaling.apply(features)
        np.testing.assert_allclose(
            scaled, [shared.spec.scaling.apply(shared.pool[1])] * 2, atol=1e-5
        )
    frame.loc[5, "1"] = 7
    with pytest.raises(ValueError, match="column '1' differs between rows . and ."):
        cb.envs.from_frame(frame, features=["0", "1"], shared_context=True)
