import jax
import jax.numpy as jnp
import numpy as np
import pytest

import cbwk_jax as cb
from cbwk_jax.core.protocols.scaling import Scaling
from cbwk_jax.oracles import _bayes, _noise
from cbwk_jax.types import Observation, Sample, Task
from tests.helpers import teach

BAYES = cb.oracles.bayes()


def learn(task, features, arms, values):
    """The estimate before each round. Features are `[round, A, d]`."""

    def step(state, row):
        x, arm, y = row
        estimate = BAYES.predict(task, state, Observation(x, 0, None))
        return BAYES.update(task, state, Sample(x[arm], arm, y, jnp.ones(()), 0)), estimate

    with jax.default_matmul_precision("highest"):
        return jax.lax.scan(step, BAYES.init(task, None), (features, arms, values))[1]


learn_many = jax.jit(jax.vmap(learn, (None, 0, 0, 0)))


def unit_task(n_arms, d, **options):
    return Task(jnp.array([[0.0, 1.0]]), n_arms, d, 1, **options)


@pytest.mark.parametrize(("shared", "model"), [(False, 0), (False, 1), (True, 1), (True, 2)])
def test_at_a_known_noise_each_model_is_the_exact_posterior(shared, model, monkeypatch):
    monkeypatch.setattr(_noise.Noise, "variance", property(lambda self: 0 * self.largest + 0.04))
    monkeypatch.setattr(_bayes, "model_weights", lambda *_: jnp.eye(3)[:, model, None])
    random, (n, a, d) = np.random.default_rng(0), (40, 3, 4 if shared else 12)
    x, arms = random.normal(0, 0.5, (n, 1 if shared else a, d)), random.integers(a, size=n)
    x, y = np.broadcast_to(x, (n, a, d)), random.uniform(0.3, 0.7, n)
    found = learn(unit_task(a, d, shared_context=shared), x, arms, y[:, None])

    design = 0.3 * (own := np.tile(np.eye(a), (n, 1, 1)))
    if model == 2:
        x = np.dstack([x, *(x[..., i] * x[..., j] for i in range(d) for j in range(i, d))])
    if shared:
        design = np.dstack([design, 0.17 * (own[..., None] * x[:, :, None]).reshape(n, a, -1)])
    elif model == 1:
        design = np.dstack([0.17 * x, np.full((n, a, 1), 0.3)])
    seen, last = design[range(n - 1), arms[:-1]], design[-1]
    covariance = np.linalg.inv(np.eye(seen.shape[1]) + seen.T @ seen / 0.04)
    mean = 0.5 + last @ covariance @ seen.T @ (y[:-1] - 0.5) / 0.04
    np.testing.assert_allclose(found.mean[-1, 0], mean, atol=1e-5)
    deviation = np.diag(last @ covariance @ last.T) ** 0.5
    np.testing.assert_allclose(found.deviation[-1, 0], deviation, rtol=1e-4)


def test_a_curved_mean_is_learned_where_features_are_few():
    random = np.random.default_rng(5)
    x = random.uniform(-1, 1, (400, 1, 2))
    means = 0.5 + 0.3 * x[:, 0, 0] * x[:, 0, 1]  # no line comes within 0.07 on average
    y = random.normal(means, 0.05)[:, None]
    found = learn(unit_task(1, 2, shared_context=True), x, np.zeros(400, int), y)
    assert abs(found.mean[200:, 0, 0] - means[200:]).mean() < 0.015


def test_among_many_useless_features_a_cheap_arm_is_known_after_three_plays():
    random, levels = np.random.default_rng(6), np.array([0.01, 0.3, 0.6, 0.9])
    x, arms = random.normal(0, 0.1, (13, 4, 100)), np.arange(13) % 4
    found = learn(unit_task(4, 100), x, arms, levels[arms, None])
    np.testing.assert_allclose(found.mean[-1, 0], levels, atol=0.015)


def test_one_poor_reward_does_not_rule_an_arm_out():
    flat = np.zeros((2, 1, 1))
    found = learn(unit_task(1, 1, shared_context=True), flat, np.zeros(2, int), flat[:, 0] + 0.01)
    assert found.upper[-1].item() > 0.2


@pytest.mark.parametrize("shared", [None, True])
@pytest.mark.parametrize("noise", [0.01, 0.3, "bernoulli"])
@pytest.mark.thorough(noise=[0.01, "bernoulli"])
def test_its_intervals_cover_about_90_percent(noise, shared):
    random, (runs, n, a, d) = np.random.default_rng(1), (60, 800, 4, 5)
    x = random.dirichlet([0.5] * d, (runs, n, 1 if shared else a)) + np.zeros((a, 1))
    means = (x * random.uniform(size=(runs, 1, a if shared else 1, d))).sum(axis=3)
    arms = random.integers(a, size=(runs, n))
    mean = np.take_along_axis(means, arms[..., None], 2)
    y = random.binomial(1, mean) if noise == "bernoulli" else random.normal(mean, noise)
    task = unit_task(a, d, shared_context=shared, scaling=Scaling.of(x[0].astype("f")))
    found = learn_many(task, x, arms, y.astype(float))
    covered = (found.lower[:, :, 0] <= means) & (means <= found.upper[:, :, 0])
    assert 0.85 < covered[:, 100:].mean() < 0.97
    if noise != "bernoulli":
        assert found.noise[:, -1].mean() == pytest.approx(noise, rel=0.1)


def test_costs_four_orders_apart_are_each_learned_and_an_untried_one_stays_unsure():
    random, levels = np.random.default_rng(2), np.array([3e-5, 3e-3, 0.3])
    arms = np.arange(150) % 3
    y = levels[arms] * random.gamma(4, 0.25, 150)
    task = unit_task(4, 1, shared_context=True, has_reward=False)
    found = learn(task, np.zeros((150, 4, 1)), arms, y[:, None])
    np.testing.assert_allclose(found.mean[-1, 0, :3], levels, rtol=0.25)
    assert (abs(np.log(found.noise[-1, 0, :3] / (levels / 2))) < np.log(3)).all()
    assert found.lower[-1, 0, 3] < 0.01 and found.upper[-1, 0, 3] > 0.99


def test_equal_coin_flips_do_not_pass_for_no_noise():
    task, flat = unit_task(1, 1, shared_context=True), np.zeros((6, 1, 1))
    flips, steady = (learn(task, flat, np.zeros(6, int), np.full((6, 1), y)) for y in (0.0, 0.4))
    assert flips.upper[-1].item() > 0.3 and steady.upper[-1].item() < 0.48


def test_offsets_that_no_feature_explains_are_learned():
    random, levels = np.random.default_rng(3), np.linspace(0.1, 0.9, 5)
    x, arms = random.normal(0, 0.5, (200, 5, 2)), np.arange(200) % 5
    found = learn(unit_task(5, 2), x, arms, random.normal(levels[arms], 0.02)[:, None])
    np.testing.assert_allclose(found.mean[-1, 0], levels, atol=0.02)


def test_scaling_removes_units_and_ignores_columns_that_only_round():
    x = np.random.default_rng(4).random((50, 2, 3)).astype("f")
    other = x * np.float32([1e9, 1e-6, 1e-7]) + np.float32([0, 0, 1])
    scaled = Scaling.of(other).apply(other)
    np.testing.assert_allclose(scaled[..., :2], Scaling.of(x[..., :2]).apply(x[..., :2]), atol=1e-5)
    assert not scaled[..., 2].any() and scaled.var((0, 1)).sum() == pytest.approx(1)


@pytest.mark.parametrize(("size", "is_flagged"), [(1e4, False), (1e7, True), (1e9, True)])
@pytest.mark.thorough
def test_ridge_fits_a_huge_repeated_column_or_flags_it(size, is_flagged):
    for seed in range(3):
        u = np.random.default_rng(seed).random((200, 2))
        x, y = u[:, [0, 0, 1]] * [size, size, 1], u @ [0.3, 0.5]
        mean = teach(cb.oracles.ridge(reg=0.01), x / 10, y, x[:5] / 10).mean[0]
        np.testing.assert_allclose(mean, y[:5] + np.nan if is_flagged else y[:5], atol=0.02)
