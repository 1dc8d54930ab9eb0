import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from sklearn.linear_model import LogisticRegression

import cbwk_jax as cb
from cbwk_jax import oracles
from experiments.paper.tree_accuracy import error_ratios
from tests.helpers import TEXTBOOK, teach

WIDE = (-10.0, 10.0)


def linear_examples(n, d=4, seed=0, mixing=0.0):
    random = np.random.default_rng(seed)
    x = (1 - mixing) * random.uniform(size=(n + 20, d)) + mixing * random.uniform(size=(n + 20, 1))
    x = x.astype(np.float32).astype(float)
    y = x @ random.uniform(size=(d, 2)) / d + random.normal(0, 0.1, (n + 20, 2))
    return x[:n], y[:n], x[n:]


def closed_form(x, y, probe, reg):
    inverse = np.linalg.inv(reg * np.eye(x.shape[1]) + x.T @ x)
    return (probe @ inverse @ x.T @ y).T, np.einsum("ai,ij,aj->a", probe, inverse, probe) ** 0.5


def test_arm_mean_by_hand():
    y, weights = [0.2, 0.99, 9, 0.4, 9, 9], [1, 1, 0, 1, 0, 0]  # arms take turns: 0, 1, 2, 0, ...
    estimate = teach(
        oracles.arm_mean(width=0.1, **TEXTBOOK),
        np.zeros((6, 1)),
        y,
        np.zeros((3, 1)),
        weights=weights,
    )
    np.testing.assert_allclose(estimate.lower[0], [0.3 - 0.1 / 2**0.5, 0.89, 0], atol=1e-6)
    np.testing.assert_allclose(estimate.upper[0], [0.3 + 0.1 / 2**0.5, 1, 1], atol=1e-6)


@pytest.mark.parametrize("beta", [0.0, 0.05, 3.0])
@pytest.mark.parametrize("name", ["ridge", "regression_bounds"])
def test_ridge_and_regression_bounds_equal_the_closed_form(name, beta):
    x, y, probe = linear_examples(40)
    oracle = oracles.ridge(beta=beta, reg=0.5, **TEXTBOOK)
    if name == "regression_bounds":
        oracle = oracles.regression_bounds(oracles.linear_class(reg=0.5), beta=beta, **TEXTBOOK)
    estimate, (mean, norm) = teach(oracle, x, y, probe, (-1.0, 1.0)), closed_form(x, y, probe, 0.5)
    for found, sign in ((estimate.lower, -1), (estimate.mean, 0), (estimate.upper, 1)):
        np.testing.assert_allclose(found, (mean + sign * beta * 2 * norm).clip(-1, 1), atol=2e-5)


def test_ridge_shrinks_towards_its_prior():
    x, y, probe = linear_examples(10)
    estimate = teach(oracles.ridge(beta=0.1, reg=5, prior=[1, 0.25]), x, y, probe, (-1.0, 2.0))
    origin = np.array([2, -0.25])
    mean, norm = closed_form(x, y - origin, probe, 5)
    for found, sign in ((estimate.lower, -1), (estimate.mean, 0), (estimate.upper, 1)):
        expected = origin[:, None] + mean + sign * 0.3 * norm
        np.testing.assert_allclose(found, expected.clip(-1, 2), atol=2e-5)


@pytest.mark.parametrize("mixing", [0.0, 0.99, 0.9999])
@pytest.mark.thorough
def test_ridge_holds_over_a_million_updates(mixing):
    x, y, probe = linear_examples(10**6, d=16, mixing=mixing)
    estimate = teach(oracles.ridge(beta=0.015, **TEXTBOOK), x, y, probe, WIDE)
    mean, norm = closed_form(x, y, probe, 1.0)
    np.testing.assert_allclose(estimate.mean, mean, atol=1e-3)
    np.testing.assert_allclose(estimate.upper, mean + 0.3 * norm, atol=1e-3)
    if mixing < 0.999:  # beyond that, rounding keeps the widths of unseen directions too large
        np.testing.assert_allclose(estimate.upper - estimate.mean, [0.3 * norm] * 2, rtol=0.05)


def test_the_self_normalised_radius_follows_its_formula():
    x, y, probe = linear_examples(200)
    radius = oracles.self_normalised(noise=[0.1, 0.2], norm=1.5, delta=0.1)
    estimate = teach(oracles.ridge(reg=0.25, radius=radius), x, y, probe, WIDE)
    log_det = np.linalg.slogdet(np.eye(4) + x.T @ x / 0.25)[1]
    expected = np.array([[0.1], [0.2]]) * np.sqrt(2 * np.log(2 / 0.1) + log_det) + 0.5 * 1.5
    np.testing.assert_allclose(
        estimate.upper - estimate.mean, expected * closed_form(x, y, probe, 0.25)[1], rtol=1e-4
    )


def test_the_self_normalised_bounds_cover_as_often_as_they_promise():
    env = cb.envs.linear(n_arms=4, n_features=3, noise=0.3)

    def share_covered(noise):
        radius = oracles.self_normalised(noise=noise, norm=3**0.5, delta=0.2)
        policy = cb.policies.aupd(oracles.ridge(reg=0.01, radius=radius))
        trace = cb.run_trials(env, policy, 300, [120], 200, stop="never", trace=True).trace
        return (
            (
                (trace.reward_estimate >= trace.reward_mean)
                & (trace.cost_estimate <= trace.cost_mean)[..., 0]
            )
            .all(2)
            .mean()
        )

    assert share_covered(0.3) >= 0.8 > share_covered(0.02)


def step_model(threshold, x):
    return jnp.where(x[0] > threshold, 0.8, 0.2)


def test_regression_bounds_on_a_finite_class_match_brute_force():
    random, thresholds = np.random.default_rng(1), np.linspace(0, 1, 41)
    x, probe = random.uniform(size=(30, 1)), np.linspace(0.01, 0.99, 33)[:, None]
    y = np.where(x[:, 0] > 0.4, 0.8, 0.2) + random.normal(0, 0.1, 30)
    estimate = teach(
        oracles.regression_bounds(oracles.finite_class(step_model, thresholds), beta=0.8, prior=0),
        x,
        y,
        probe,
    )
    losses = ((np.where(x > thresholds, 0.8, 0.2) - y[:, None]) ** 2).sum(0)
    plausible = np.where(probe > thresholds[losses <= losses.min() + 0.64], 0.8, 0.2)
    assert np.ptp(plausible, axis=1).any() and not np.ptp(plausible, axis=1).all()
    np.testing.assert_allclose(estimate.upper[0], plausible.max(1), atol=1e-6)
    np.testing.assert_allclose(estimate.lower[0], plausible.min(1), atol=1e-6)


@pytest.mark.parametrize("sharpness", [1, 30])
def test_logistic_agrees_with_scikit_learn(sharpness):
    random = np.random.default_rng(0)
    x, probe, weights = (
        random.normal(size=(400, 4)),
        random.normal(size=(9, 4)),
        random.integers(2, size=400),
    )
    y = random.logistic(size=400) < sharpness * x @ [1, -2, 0.5, 0]
    oracle = oracles.logistic(beta=0.01, reg=0.1, widening=1, first_refit=50, growth=2, **TEXTBOOK)
    estimate = teach(oracle, x, 1 + 2 * y, probe, (1.0, 3.0), weights)
    model = LogisticRegression(C=10, fit_intercept=False, tol=1e-10, max_iter=1000).fit(
        x, y, weights
    )
    mean = 1 + 2 * model.predict_proba(probe)[:, 1]
    width = (
        0.01 * (1 + np.log(401)) * 2 * closed_form(x[weights > 0], y[weights > 0], probe, 0.1)[1]
    )
    np.testing.assert_allclose(estimate.mean[0], mean, atol=2e-4)
    np.testing.assert_allclose(estimate.upper[0], np.minimum(mean + width, 3), atol=2e-4)


def test_one_stump_by_hand_and_rows_without_weight_are_ignored():
    x, y = [[0, 5], [0, 7], [1, 5], [1, 7], [1, 7]], [1, 1, 3, 3, 99]
    stump = oracles.boosted_trees(
        prior=0, n_trees=1, depth=1, learning_rate=0.5, l2=2, first_refit=5, bonus=0.25
    )
    estimate = teach(stump, x, y, [[0, 9], [1, 0]], WIDE, [1, 1, 1, 1, 0])
    np.testing.assert_allclose(estimate.mean, [[2 - 0.5 * 2 / 4, 2 + 0.5 * 2 / 4]], atol=1e-5)
    np.testing.assert_allclose(estimate.upper - estimate.mean, 0.25 / 2**0.5, atol=1e-5)


def test_trees_match_exhaustive_boosting_in_numpy():
    random = np.random.default_rng(0)
    x = random.integers(4, size=(150, 5)).astype(float)
    y = x[:, 0] * (x[:, 1] > 1) + np.sin(x[:, 2]) + random.normal(0, 0.3, 150)
    predicted = np.full(150, y.mean())

    def totals(leaf):
        return np.bincount(leaf, y - predicted), np.bincount(leaf) + 3

    for _ in range(6):
        leaf = np.zeros(150, int)
        for _ in range(3):
            splits = [2 * leaf + (x[:, j] > edge) for j in range(5) for edge in range(3)]
            leaf = max(splits, key=lambda split: (totals(split)[0] ** 2 / totals(split)[1]).sum())
        predicted = predicted + 0.3 * np.divide(*totals(leaf))[leaf]
    trees = oracles.boosted_trees(prior=0, n_trees=6, depth=3, learning_rate=0.3, first_refit=150)
    np.testing.assert_allclose(teach(trees, x, y, x, WIDE).mean[0], predicted, atol=1e-3)


def test_the_shortlist_finds_a_feature_that_matters_only_in_an_interaction():
    random = np.random.default_rng(0)
    x = random.choice([-1.0, 1.0], (1200, 100))
    y = x[:, 3] + x[:, 3] * x[:, 97]
    trees = oracles.boosted_trees(
        prior=0, n_trees=60, depth=2, learning_rate=0.05, n_candidates=16, first_refit=1000
    )
    assert (
        np.mean((teach(trees, x[:1000], y[:1000], x[1000:], WIDE).mean[0] - y[1000:]) ** 2)
        < 0.5  # it is 1 without that feature
    )


@pytest.mark.thorough
def test_trees_are_within_2_percent_of_lightgbm_on_held_out_queries(mslr):
    assert max(error_ratios(mslr).values()) < 1.02


@pytest.mark.thorough
def test_neural_beats_ridge_on_a_non_linear_instance():
    features = np.random.default_rng(0).uniform(-1, 1, (300, 5, 2))
    rewards = np.exp(-3 * (features**2).sum(axis=2))
    features = np.dstack([features, np.ones((300, 5))])
    env = cb.envs.table(features, rewards, np.ones((300, 5, 1)), noise=0.05, null_arm=True)
    policies = {"ridge": oracles.ridge(), "neural": oracles.neural(hidden=(16, 16))}
    policies = {
        name: cb.policies.aupd(oracle, cost_oracle=oracles.exact())
        for name, oracle in policies.items()
    }
    regret = cb.sweep(env, policies, 1000, [400], 3, progress=False).regret.mean("trial")
    assert regret.sel(policy="neural") < 0.5 * regret.sel(policy="ridge")


@pytest.mark.thorough
def test_neural_uses_the_given_optimiser_and_is_unsure_far_from_its_data():
    x = np.random.default_rng(0).uniform(-1, 1, (600, 1))
    y, probe = np.sin(6 * x), np.array([[-0.8], [-0.25], [0.25], [0.8], [1.3]])
    trained, frozen = (
        teach(
            oracles.neural(optimiser=optimiser, beta=0.01, steps=300, **TEXTBOOK),
            x,
            y,
            probe,
            (-2.0, 2.0),
        )
        for optimiser in (optax.adamw(0.02), optax.sgd(0.0))
    )
    errors = [
        np.abs(each.mean[0, :4] - np.sin(6 * probe[:4, 0])).max() for each in (trained, frozen)
    ]
    assert errors[0] < 0.15 < errors[1]
    width = (trained.upper - trained.lower)[0]
    assert width[4] > 2 * width[:4].max() and width.min() > 0


def test_two_oracles_keep_their_own_refit_schedules():
    env, early = cb.envs.linear(n_arms=3, n_features=3), oracles.logistic(first_refit=5, growth=100)
    late = oracles.logistic(beta=0, first_refit=12, growth=100, **TEXTBOOK)
    trace = cb.run_trials(
        env, cb.policies.uniform(early, cost_oracle=late), 20, [99], trace=True
    ).trace
    unfitted = jax.device_get(trace.cost_estimate[0, 0, :, 0] == 0.5)
    assert unfitted.tolist() == [True] * 12 + [False] * 8
