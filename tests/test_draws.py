import zlib

import jax
import numpy as np
import pytest
from jax.extend.random import threefry_2x32
from scipy import special, stats

import cbwk_jax as cb
from cbwk_jax.core.draws import threefry
from tests.helpers import linear_table, one_context
from tests.lanes import LANES, in_lanes


def test_threefry_gives_random123s_known_answers():
    assert threefry(*np.uint32([0, 0, 0, 0])) == 0x6B200159
    assert int(threefry(*np.uint32([0x13198A2E, 0x03707344, 0x243F6A88, 0x85A308D3]))) == 0xC4923A9C


def test_the_stream_is_the_documented_one():
    counter = np.uint32([9, zlib.crc32(b"context") + 2])
    expected = threefry_2x32(np.uint32([7, 8]), counter)[0]
    assert cb.Draws.for_trial(7, 8).at(9).bits("context", (3,))[2] == expected


def test_released_draws_are_pinned(engine):
    env = cb.envs.linear(n_arms=2, n_features=2)
    policy = cb.policies.uniform(cb.oracles.exact())
    trace = cb.run_trials(env, policy, 4, [9], seed=1, first_trial=2, trace=True).trace
    assert trace.context[0, 0].tolist() == [349, 87, 228, 461]
    assert trace.action[0, 0].tolist() == [1, 0, 1, 1]
    np.testing.assert_allclose(
        trace.reward_mean[0, 0], [0.09958, 0.09523, 0.72332, 0.90831], atol=1e-5
    )
    np.testing.assert_allclose(
        trace.cost_seen[0, 0, :, 0], [0.85571, 0.78357, 0.23651, -0.03074], atol=1e-5
    )


def test_normals_are_normal_and_unrelated_between_neighbours():
    def noise(seed, trial, stream):
        draws = cb.Draws.for_trial(seed, trial)
        return jax.vmap(lambda t: draws.at(t).normal(stream))(np.arange(50_000))

    series = np.array([noise(0, 0, "a"), noise(0, 1, "a"), noise(1, 0, "a"), noise(0, 0, "b")])
    assert stats.kstest(series.ravel(), "norm").pvalue > 0.01
    assert np.abs(np.corrcoef(series) - np.eye(4)).max() < 0.02


def test_draws_depend_on_neither_batch_nor_devices_nor_policy_nor_budget(engine):
    env, exact = linear_table(null_arm=False), cb.oracles.exact()

    def draws(policy, budgets, n, first=0, devices=None):
        trace = cb.run_trials(
            env,
            policy,
            20,
            budgets,
            n,
            5,
            first_trial=first,
            stop="never",
            trace=True,
            devices=devices,
        ).trace
        return np.asarray(trace.context), np.asarray(trace.cost_seen - trace.cost_mean)

    contexts, noise = draws(cb.policies.aupd(exact), [2, 9], 7)
    assert len({tuple(row) for row in contexts[0]}) == 7
    for other in (
        (contexts[1:, 4:6], noise[1:, 4:6]),
        draws(cb.policies.uniform(exact), [3], 2, first=4, devices=jax.devices()[:1]),
    ):
        np.testing.assert_array_equal(other[0], contexts[:1, 4:6])
        np.testing.assert_allclose(other[1], noise[:1, 4:6], atol=1e-6)


def test_contexts_follow_weights_and_noise_its_scales():
    env = cb.envs.table(
        np.ones((4, 1, 1)),
        np.ones((4, 1)),
        np.ones((4, 1, 2)),
        weights=[0, 3, 0, 1],
        noise=[0.5, 0, 2],
    )
    trace = cb.run_trials(
        env, cb.policies.greedy(cb.oracles.exact()), 20_000, [1], stop="never", trace=True
    ).trace
    shares = np.bincount(np.ravel(trace.context), minlength=4) / 20_000
    assert shares[0] == shares[2] == 0 and abs(shares[1] - 0.75) < 0.01
    np.testing.assert_allclose(
        [trace.reward_seen.std(), *trace.cost_seen[0, 0].std(0)], [0.5, 0, 2], rtol=0.02
    )


def test_the_null_arm_has_no_noise():
    env = one_context([-1.0], [1.0], noise=1.0, null_arm=True)
    trials = cb.run_trials(env, cb.policies.greedy(cb.oracles.exact()), 10, [1], trace=True)
    assert trials.pulls.tolist() == [[[0, 10]]]
    assert not trials.trace.cost_seen.any() and not trials.trace.reward_seen.any()


def test_bits_uniforms_and_integers_are_the_same_everywhere():
    draws, n = cb.Draws.for_trial(7, 8).at(9), 10_000
    counters = np.stack([np.full(n, 9), zlib.crc32(b"a") + np.arange(n)]).astype(np.uint32)
    words = np.asarray(threefry_2x32(np.uint32([7, 8]), counters))[0]
    np.testing.assert_array_equal(draws.bits("a", (n,)), words)
    np.testing.assert_array_equal(draws.uniform("a", (n,)), (words // 512 + 0.5) / 2**23)
    np.testing.assert_array_equal(draws.integers("a", 77, (n,)), words % 77)


@pytest.mark.parametrize("by", ["kernel", "scan"])
def test_every_possible_normal_is_within_the_stated_bound(by, monkeypatch):
    def normals(words):
        monkeypatch.setattr(cb.Draws, "bits", lambda *_: words)
        return cb.Draws.for_trial(0, 0).normal("a")

    steps = np.resize(np.arange(2**23, dtype=np.uint32), (LANES, -(-(2**23) // LANES)))
    found = in_lanes(normals, [steps << 9])[0] if by == "kernel" else jax.jit(normals)(steps << 9)
    exact = special.ndtri((steps + 0.5) / 2**23)
    assert np.abs(np.asarray(found) / exact - 1).max() < 1e-5
