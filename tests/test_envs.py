import numpy as np
import pytest

import cbwk_jax as cb
from experiments.paper.rideshare import study
from tests.helpers import linear_arrays, one_run

UNIFORM = cb.policies.uniform(cb.oracles.exact())


def sampled(env, horizon=20_000, trial=0):
    return one_run(
        cb.run_trials(env, UNIFORM, horizon, [1], first_trial=trial, stop="never", trace=True)
    )


def spoiled(which, value):
    arrays = dict(zip(("features", "rewards", "costs"), linear_arrays(), strict=True))
    arrays[which][2, 1] = value
    return arrays


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (spoiled("rewards", np.nan), r"rewards\[2, 1\].*nan"),
        (spoiled("features", np.inf), r"features\[2, 1, 0\].*inf"),
        ({"rewards": np.ones((30, 5))}, r"rewards.*\[30, 4\].*\[30, 5\]"),
        ({"costs": np.ones((30, 4))}, r"costs.*\[30, 4\]"),
        ({"noise": -0.1}, "noise.*-0.1"),
        ({"noise": [1, 2]}, "noise.*3"),
        ({"weights": np.zeros(30)}, "weights"),
        ({"reward_range": (0, 0.1)}, r"reward_range=\(0, 0.1\) must hold all rewards"),
        ({"cost_range": (1, 0)}, "cost_range"),
        ({"arm_names": ["a", "a", "b", "c"]}, "arm_names"),
    ],
)
def test_bad_tables_are_named(change, message):
    with pytest.raises(ValueError, match=message):
        cb.envs.table(**spoiled("costs", 0.5) | change)


def test_default_ranges_hold_the_means_and_zero():
    env = cb.envs.table([[[1], [1]]], [[2, 3]], [[[-1, 0.5], [-4, 0.25]]])
    assert env.spec.ranges.tolist() == [[0, 3.75], [-5, 0], [0, 0.5]]
    assert env.spec.usual_ranges.tolist() == [[0, 3], [-4, 0], [0, 0.5]]


def test_a_table_keeps_its_own_copy():
    features, rewards, costs = (
        np.zeros(shape, np.float32) for shape in [(4096, 2, 8), (4096, 2), (4096, 2, 1)]
    )
    env = cb.envs.table(features, rewards, costs)
    features += 1
    assert not np.any(env.features(None, 5))


def test_linear_means_are_linear_with_new_coefficients_in_each_trial():
    env, thetas = cb.envs.linear(n_arms=3, n_features=4, n_resources=2), []
    features = np.asarray(env.pool).reshape(-1, 3, 4)
    assert features.min() >= 0 and np.allclose(features.sum(axis=2), 1)
    for trial in (0, 1):
        trace = sampled(env, 100, trial)
        theta, error = np.linalg.lstsq(
            features[trace.context, trace.action], np.c_[trace.reward_mean, trace.cost_mean]
        )[:2]
        assert error.max() < 1e-10 and 0 < theta.min() < theta.max() < 1
        thetas.append(theta)
    assert np.abs(thetas[0] - thetas[1]).min() > 1e-4


def test_ranking_pays_labels_and_scaling_keeps_order():
    data = cb.data.ranking_stand_in(n_queries=30, n_arms=5)
    env = cb.envs.ranking(data)
    trace, scaled = sampled(env, 500), np.asarray(env.pool).reshape(150, -1)
    np.testing.assert_array_equal(trace.reward_mean, data.labels[trace.context, trace.action])
    assert len(np.unique(trace.cost_mean)) == 5 and 1 < trace.cost_mean.max() < 5
    assert np.linalg.norm(scaled, axis=1).max() <= 1
    assert (np.diff(scaled[data.features.reshape(150, -1)[:, 7].argsort(), 7]) >= 0).all()


def test_pricing_earns_the_price_just_when_an_item_is_sold():
    trace = sampled(cb.envs.pricing(prices=[2, 5, 9]))
    sold = trace.cost_seen[:, 0]
    np.testing.assert_array_equal(trace.reward_seen, np.array([2, 5, 9, 0])[trace.action] * sold)
    rates = [sold[trace.action == arm].mean() for arm in range(4)]
    assert set(sold) == {0, 1} and rates == sorted(rates, reverse=True)
    assert abs(sold.mean() - trace.cost_mean.mean()) < 0.01


def test_deferral_charges_for_the_expert_alone():
    trace = sampled(cb.envs.deferral(expert_accuracy=0.8))
    np.testing.assert_array_equal(trace.cost_seen[:, 0], trace.action)
    assert abs(trace.reward_seen[trace.action == 1].mean() - 0.8) < 0.015
    assert abs(trace.reward_seen.mean() - trace.reward_mean.mean()) < 0.01


@pytest.mark.thorough
def test_rideshare_reproduces_the_published_figure():
    published = [0.4688, 0.4648, 0.4650, 0.4613, 0.4571, 0.4554, 0.4501]
    np.testing.assert_allclose(study(1e-7, n_trials=24, seed=0).reward, published, atol=1e-3)
    assert (sampled(cb.envs.rideshare(), 5).context == -1).all()
