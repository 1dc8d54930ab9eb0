import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import optimize

import cbwk_jax as cb
from cbwk_jax.lp import solver
from tests.helpers import exact_fluid_rate, highs, linear_arrays, one_context
from tests.worlds import World, highs_value


def twelve_orders(random, *shape):
    return 10 ** random.uniform(-6, 6, shape)


@pytest.mark.parametrize("k", [1, 2, 20])
@pytest.mark.parametrize("allow_stop", [True, False])
@given(
    seed=st.integers(0, 999),
    style=st.sampled_from(
        ["plain", "free arm", "signed", "dollars", "ties", "twins", "wide arms", "wide"]
    ),
)
@pytest.mark.thorough(k=[1, 20])
def test_fluid_value_matches_highs(k, allow_stop, seed, style):
    random = np.random.default_rng(seed)
    rewards, costs = random.uniform(size=(25, 5)), random.uniform(size=(25, 5, k))
    rates = np.array([1e-3, 0.1, 0.25, 0.4, 2])[:, None] * random.uniform(0.7, 1.4, (5, k))
    if style == "free arm":
        rewards[:, 0] = costs[:, 0] = 0
    elif style == "signed":
        rewards, costs, rates = rewards - 0.2, costs - 0.3, rates + 0.01
    elif style == "dollars":
        unit = 10.0 ** random.integers(-4, 4, k)
        costs, rates = costs**6 * unit, rates**2 * unit
    elif style == "ties":
        rewards, costs = (4 * rewards).round(), costs.round(1)
    elif style == "twins":
        costs, rates = costs[..., [0] * k], rates[:, [0] * k]
    elif style == "wide arms":
        size = twelve_orders(random, 5)
        rewards, costs, rates = rewards * size, costs * size[:, None], rates * size[:, None]
    elif style == "wide":
        rewards, costs, rates = (twelve_orders(random, *x.shape) for x in (rewards, costs, rates))
        rewards[:, 0] = costs[:, 0] = 0
    weights = random.uniform(size=25)
    env = cb.envs.table(np.ones((25, 5, 1)), rewards, costs, weights=weights)
    expected = [100 * highs(rewards, costs, rate, allow_stop, weights) for rate in rates]
    found = cb.fluid_value(env, 100, 100 * rates, allow_stop=allow_stop)[:, 0]
    np.testing.assert_allclose(found, expected, rtol=1e-4, equal_nan=True)


@pytest.mark.parametrize("k", [2, 8])
@pytest.mark.thorough
def test_both_bounds_are_true_where_highs_is_not_exact(k):
    """Signed entries of any size, beside a solution in rational numbers."""
    solve = jax.jit(solver.fluid_bounds, static_argnums=3)
    for seed in range(15):
        random = np.random.default_rng(seed)
        means = twelve_orders(random, 4, 1 + k, 3) * random.choice([-1, 1, 1], (4, 1 + k, 3))
        rate = twelve_orders(random, k)
        exact = exact_fluid_rate(means[:, 0].T, means[:, 1:].transpose(2, 0, 1), rate)
        with jax.enable_x64():
            plan, upper = jax.device_get(solve(means, np.full(3, 1 / 3), rate, True))
        assert plan[0] <= exact * (1 + 1e-9) and exact * (1 - 1e-9) <= upper <= plan[0] * 1.0001


@pytest.mark.parametrize(
    ("rewards", "costs", "value"),
    [
        ([1.0, -1e9], [1.0, 1.0], 10),
        ([1.0, -1e12], [1.0, 0.0], 10),
        ([1.0, 1e6], [1.0, 1e12], 10),
        ([1.0, -1e12], [1.0, -1e9], 10),  # a refund that is not worth its penalty
        ([-1.0, -1e9], [1.0, 1.0], 0),
    ],
)
@pytest.mark.filterwarnings("ignore:no reward is positive")
def test_one_huge_arm_does_not_blur_the_value(rewards, costs, value):
    np.testing.assert_allclose(cb.fluid_value(one_context(rewards, costs), 1000, [10]), value, 2e-5)


def test_opposed_resources_do_not_break_the_basis():
    """Rideshare's gaps come in pairs of both signs, so some rows are dependent."""
    gaps = np.logspace(-9, -6, 48)[:, None].repeat(8, axis=1)
    budgets = 1e4 * np.column_stack([np.tile([0.05, 0.2], (48, 1)), gaps])
    np.testing.assert_allclose(cb.fluid_value(cb.envs.rideshare(), 10_000, budgets), 4687.5, 1e-4)


@pytest.mark.thorough
def test_under_vmap_and_differentiation_in_float32():
    def value(reward):
        env = cb.envs.table([[[1.0]]], reward[None, None], [[[2.0]]])
        return cb.fluid_value(env, 100, [50])[0, 0]

    rewards = np.float32([1, 3])
    np.testing.assert_allclose(jax.jit(jax.vmap(value))(rewards), [25, 75], 2e-5)
    np.testing.assert_allclose(jax.vmap(jax.jacfwd(value))(rewards), 25, 1e-3)


@pytest.mark.thorough(engine=["scan"])
def test_the_papers_program_is_nan_just_below_the_cheapest_arm(engine):
    env, budgets = one_context([1.0, 3.0], [0.1, 0.5]), [9.999, 10, 10.001, 30]
    np.testing.assert_allclose(
        cb.fluid_value(env, 100, budgets, allow_stop=False)[:, 0],
        [np.nan, 100, 100.005, 200],
        rtol=2e-5,
    )
    np.testing.assert_allclose(
        cb.fluid_value(env, 100, budgets)[:, 0], [99.99, 100, 100.005, 200], rtol=2e-5
    )


@pytest.mark.thorough(engine=["scan"])
def test_each_trial_is_measured_on_its_own_instance(engine):
    data = cb.data.ranking_stand_in(n_queries=20, n_arms=4)
    env, job = cb.envs.ranking(data), (200, [30, 400], 4, 3)
    uniform = cb.policies.uniform(cb.oracles.exact())
    trace = cb.run_trials(env, uniform, *job, first_trial=2, stop="never", trace=True).trace
    values = cb.fluid_value(env, *job, first_trial=2)
    for trial in range(4):
        action, cost = np.asarray(trace.action[0, trial]), np.asarray(trace.cost_mean[0, trial])
        costs = np.tile([cost[action == arm][0] for arm in range(4)], (20, 1, 1))
        expected = [200 * highs(data.labels, costs, [b / 200], True) for b in (30, 400)]
        np.testing.assert_allclose(values[:, trial], expected, rtol=1e-4)


@pytest.mark.thorough(engine=["scan"])
def test_with_a_null_arm_both_forms_agree_also_under_jit(engine):
    features, rewards, costs = linear_arrays()
    env = cb.envs.table(features, rewards, costs, null_arm=True)
    paper = jax.jit(lambda b: cb.fluid_value(env, 100, b, allow_stop=False))(np.array([5.0]))
    rewards, costs = np.pad(rewards, ((0, 0), (0, 1))), np.pad(costs, ((0, 0), (0, 1), (0, 0)))
    np.testing.assert_allclose(paper, 100 * highs(rewards, costs, [0.05] * 2, True), rtol=1e-4)


@pytest.mark.parametrize("seed", range(3))
def test_slater_margin_matches_highs(seed):
    features, rewards, costs = linear_arrays(seed)
    (x, a, k), rates = costs.shape, np.array([[0.2, 0.3], [0.5, 0.4], [0.9, 0.9]])
    found = cb.slater_margin(cb.envs.table(features, rewards, costs), 10, 10 * rates)
    for rate, margin in zip(rates, found[:, 0], strict=True):
        solved = optimize.linprog(  # the largest δ with Σ p π c + δ b ≤ b
            np.append(np.zeros(x * a), -1),
            A_ub=np.column_stack([costs.reshape(-1, k).T / x, rate]),
            b_ub=rate,
            A_eq=np.pad(np.kron(np.eye(x), np.ones(a)), ((0, 0), (0, 1))),
            b_eq=np.ones(x),
            bounds=[(0, 1)] * (x * a) + [(None, None)],
        )
        assert margin == pytest.approx(-solved.fun, abs=1e-4)


def test_slater_margin_by_hand(engine):
    env = one_context([1.0, 1.0], [[0.1, 0.5], [0.5, 0.1]])  # an even mix spends 0.3 of each
    np.testing.assert_allclose(
        cb.slater_margin(env, 10, [[6, 6], [2, 2], [2, 20]])[:, 0], [0.5, -0.5, 0.5], atol=1e-4
    )
    np.testing.assert_allclose(
        cb.slater_margin(one_context([1.0], [2.0], null_arm=True), 10, [1]), 1
    )


@pytest.mark.parametrize("options", [{}, {"order": "given"}, {"starts": (0, 30)}], ids=str)
@pytest.mark.thorough(options=[{"order": "given"}, {"starts": (0, 30)}])
def test_prices_are_the_slopes_of_highs_value(options):
    world, budgets, step = World(**options), np.array([14.0, 9.0]), 1e-3 * np.eye(2)
    low, high = (
        np.array([highs_value(world, budgets + sign * x, world.chances()) for x in step])
        for sign in (-1, 1)
    )
    prices = cb.fluid_prices(world.env, 60, [budgets])
    assert prices.shape == (1, 1, 2) and prices.max() > 0.1
    np.testing.assert_allclose(prices[0, 0], (high - low) / 2e-3, rtol=5e-3, atol=1e-4)
