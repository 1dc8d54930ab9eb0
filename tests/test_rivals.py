"""The fixed baselines and practitioners' policies, against NumPy, HiGHS and values by hand."""

import numpy as np
import pytest
from scipy import stats

import cbwk_jax as cb
from cbwk_jax import policies
from tests.helpers import highs, linear_arrays, linear_table, one_context, one_run
from tests.test_policies import COSTS, EXACT, REWARDS, T, traced


def test_fixed_takes_an_index_or_a_name():
    env = one_context([0.2, 0.7], [0.0, 1.0], arm_names=["a", "b"], null_arm=True)
    for arm, pulls in [(1, [0, 3, 0]), ("b", [0, 3, 0]), (2, [0, 0, 9])]:
        assert cb.run_trials(env, policies.fixed(arm), 9, [3]).pulls[0, 0].tolist() == pulls
    for arm, message in [(3, "arm must be from 0 to 2, got 3"), ("c", "one of a, b, .null., got")]:
        with pytest.raises(ValueError, match=message):
            cb.run_trials(env, policies.fixed(arm), 9, [3])


@pytest.mark.parametrize("null_arm", [False, True])
def test_best_mix_earns_the_value_of_the_averaged_program(null_arm):
    env, rates = linear_table(null_arm=null_arm, noise=0), np.array([[0.1, 0.2], [0.45, 0.9]])
    policy = policies.in_unit_ranges(policies.best_mix(env))
    trials = cb.run_trials(env, policy, 200_000, 200_000 * rates, 8)
    _, rewards, costs = (x.mean(axis=0, keepdims=True) for x in linear_arrays())
    values = [highs(rewards, costs, rate, True) for rate in rates]
    np.testing.assert_allclose(trials.reward.mean(axis=1) / 200_000, values, rtol=0.01)
    assert (trials.rounds[0].mean() > 190_000) == null_arm


def test_best_mix_lasts_the_horizon_and_spends_its_budget():
    env = one_context(
        [0.8, 0.9], [0.001, 1.0]
    )  # a fixed share of 0.01 would run out in half of runs
    trials = cb.run_trials(env, policies.best_mix(env), 1000, [11.5], 64)
    assert trials.rounds.min() == 1000 and trials.spent.min() > 10.9


def test_the_best_arm_depends_on_the_budget_and_the_trials_instance():
    env = one_context([0.3, 0.9], [0.1, 1.0])
    trials = cb.run_trials(env, policies.best_mix(env, one_arm=True), 100, [20, 50])
    assert trials.pulls[:, 0].tolist() == [[100, 0], [0, 50]]
    env = cb.envs.linear(n_arms=3, n_features=3, n_contexts=1)
    trials = cb.run_trials(env, policies.best_mix(env, one_arm=True), 100, [999], 20)
    np.testing.assert_allclose(trials.reward, cb.fluid_value(env, 100, [999], 20), rtol=1e-4)
    with pytest.raises(ValueError, match=r"best_mix's env has .* \(3, False, 1\)"):
        cb.run_trials(linear_table(), policies.best_mix(env), 9, [3])


def test_resolving_mixes_tied_arms_and_bid_prices_do_not():
    env = one_context([0.4, 1.0], [0.2, 1.0])  # at b = 0.6 the mix is even, and λ = 0.75
    mixed, bid = (
        cb.run_trials(
            env, policies.resolving(EXACT, every=100, bid_prices=b), 2000, [1200], trace=True
        )
        for b in (False, True)
    )
    assert mixed.reward.item() == pytest.approx(1400, rel=0.01)
    share = (1100 / 1900 - 0.2) / 0.8  # after 100 rounds on the dear arm
    trace = one_run(mixed)
    expected = np.where(trace.action[100:200] == 1, share, 1 - share)
    np.testing.assert_allclose(trace.probability[100:200], expected, atol=1e-3)
    assert len(set(one_run(bid).action[100:200])) == 1
    assert one_run(bid).queue[150].item() == pytest.approx(0.75, abs=0.01)


def test_resolving_on_true_means_nears_highs():
    trials = cb.run_trials(linear_table(), policies.resolving(EXACT), 2000, [[300, 500]], 8)
    value = highs(*(np.insert(x, 0, 0, axis=1) for x in (REWARDS, COSTS)), [0.15, 0.25], True)
    assert trials.reward.mean() / 2000 == pytest.approx(value, rel=0.02)


def test_pid_replays_in_numpy():
    trace, rate = traced(policies.pid(EXACT, kd=0.3)), np.array([0.25, 0.35])
    kp, error, summed = np.array([50, 70]) ** -0.5, np.zeros(2), np.zeros(2)
    for t in range(T):
        change = trace.cost_seen[t] - rate
        error += change
        summed = np.maximum(summed + error, 0)
        prices = np.maximum(kp * error + kp**2 * rate / 4 * summed + 0.3 * change, 0)
        np.testing.assert_allclose(trace.queue[t], prices, rtol=1e-4, atol=1e-4)


def test_log_linear_replays_in_numpy_and_starts_each_period_anew():
    level, slope, trend = np.array([0.5, 1]), 2, np.array([-1, 0.3])
    policy, env = policies.log_linear(EXACT, level, slope, trend), linear_table(noise=0)
    trace = one_run(cb.run_trials(env, policy, 100, [[20, 30]], periods=2, trace=True))
    for t in range(100):
        left = 1 - trace.cost_seen[t - t % 50 : t + 1].sum(axis=0) / [10, 15]
        time = 1 - (t % 50 + 1) / 50
        exponent = level - slope * 2 * (left - time) / (time + 0.05) ** 0.5 + trend * (2 * time - 1)
        np.testing.assert_allclose(trace.queue[t], 0.1 * np.exp(exponent), rtol=1e-4)


def test_thompson_plays_each_arm_as_often_as_its_draw_is_best():
    env = one_context([0.5, 0.6], [0.0, 0.0], reward_range=(-9, 9))
    policy = policies.thompson(Known(), scale=2)
    share = cb.run_trials(env, policy, 20_000, [1]).pulls[0, 0, 1] / 20_000
    assert share == pytest.approx(stats.norm.cdf(0.1 / (2 * 0.05 * 2**0.5)), abs=0.01)


@cb.component
class Known(cb.types.Oracle):
    sees_means = True

    def init(self, task, draws):
        return None

    def predict(self, task, state, observation):
        return cb.types.Estimate.around(observation.means, 0.05, task.ranges)

    def update(self, task, state, sample):
        return None


def test_mirror_descent_as_published_passes_and_still_moves_its_prices():
    env = one_context([9.0, 1.0], [4.0, 1.0], null_arm=True)
    policy = policies.mirror_descent(EXACT, step=0.1, as_published=True, start=0.5)
    trace = one_run(cb.run_trials(env, policy, 5, [10], trace=True))
    assert trace.action.tolist() == [0, 0, 2, 2, 2]
    np.testing.assert_allclose(trace.queue[:, 0], [0.7, 0.9, 1.1, 1.3, 1.5], rtol=1e-5)


def first_chances(policy, budget=20):
    """Of the worse of two arms, whose rewards differ by 0.5 and whose costs are equal."""
    env = one_context([0.25, 0.75], [1, 1], reward_range=(0, 1))
    trace = cb.run_trials(env, policy, 100, [budget], stop="never", trace=True).trace
    return np.minimum(trace.probability, 1 - trace.probability).ravel()


def test_as_published_takes_each_theorems_gamma():
    error = 2 * np.log(100)
    gamma = np.sqrt(2 * 100 / (error + (100 / 20 + 1) ** 2 * error + 4 * np.log(200)))
    found = first_chances(policies.square_cbwk(EXACT, as_published=True))
    np.testing.assert_allclose(found, 1 / (2 + gamma / 2), 1e-5)
    gap = 0.2 * np.sqrt(2 * 100 / (3 * error)) / 2
    found = first_chances(policies.lagrange_cbwlc(EXACT, as_published=True))
    np.testing.assert_allclose(found, 2 / (2 + gap + np.sqrt(4 + gap**2)), 1e-5)


def test_as_published_the_second_stage_paces_on_what_the_first_leaves():
    env = one_context([0.25, 0.75], [1, 1], reward_range=(0, 1))
    policy = policies.square_cbwk(EXACT, two_stage=4, step=0.1, as_published=True)
    trace = one_run(cb.run_trials(env, policy, 100, [34], stop="never", trace=True))
    z = (0.75 + np.sqrt((2 * 2 * 2 * np.log(4) * np.log(100) + 4 * np.log(100)) / 4)) / 0.34
    weight = np.exp(0.1 * (1 - (34 - 12) / 88))
    assert trace.queue[12].item() == pytest.approx(z * weight / (1 + weight), 1e-4)
    gamma = np.sqrt(2 * 88 / (2 * np.log(88) * (1 + z**2) + 4 * np.log(176)))
    assert abs(trace.probability[12] - 0.5) == pytest.approx(0.5 - 1 / (2 + gamma / 2), 1e-3)
