import jax
import numpy as np
import pytest
from scipy import optimize, special

import cbwk_jax as cb
from cbwk_jax import policies
from tests.helpers import (
    TEXTBOOK,
    highs,
    linear_arrays,
    linear_table,
    one_context,
    one_run,
    ridge_bounds,
)

EXACT, T = cb.oracles.exact(), 200
# Payoffs are c/b − 1, and the widest of their ranges is 1/0.25.
LAGRANGE_STEP = (8 * np.log(3) / T) ** 0.5 * 0.25 / np.array([0.25, 0.35])
_, REWARDS, COSTS = linear_arrays()


def traced(policy, budgets=(50, 70), **options):
    env = linear_table(null_arm=False)
    return one_run(cb.run_trials(env, policy, T, [budgets], stop="never", trace=True, **options))


def test_with_equal_budgets_aupd_is_pgd_with_step_one_over_v_and_no_margin():
    with jax.enable_x64():
        env, ridge, v = linear_table(), cb.oracles.ridge(**TEXTBOOK), 0.5 * 0.2 * 20
        first, second = (
            cb.run_trials(env, policy, 400, [80], 3, trace=True)
            for policy in (
                policies.aupd(ridge, v_scale=0.5),
                policies.pgd(ridge, step=1 / v, margin=0),
            )
        )
        assert first.reward.dtype == np.float64 and first.curve.prices.max() > 0.3
        np.testing.assert_array_equal(first.trace.action, second.trace.action)
        np.testing.assert_allclose(first.curve.prices, second.curve.prices, atol=1e-12)


def test_algorithm_1_in_numpy_stops_where_equation_8_does():
    contexts, budget = traced(policies.aupd(EXACT)).context, 30
    queue, spent, earned, t = np.zeros(2), np.zeros(2), 0.0, 0
    while (spent < budget).all():
        rewards, costs = REWARDS[contexts[t]], COSTS[contexts[t]]
        arm = (budget / T * T**0.5 * rewards - costs @ queue).argmax()
        queue = np.maximum(queue + costs[arm] - budget / T, 0)
        spent, earned, t = spent + costs[arm], earned + rewards[arm], t + 1
    env = linear_table(null_arm=False, noise=2.0)  # observed costs would stop it elsewhere
    trials = cb.run_trials(env, policies.aupd(EXACT), T, [budget], stop="paper")
    assert trials.rounds.item() == t < T and trials.reward.item() == pytest.approx(earned)


def test_pgd_works_in_raw_units_and_warms_up():
    trace, prices = (
        traced(policies.pgd(EXACT, step=0.2, margin=[0.01, 0.05], warmup=20)),
        np.zeros(2),
    )
    assert (trace.probability[:20] == 0.25).all() and not trace.queue[:20].any()
    for t in range(20, T):
        x, arm = trace.context[t], trace.action[t]
        assert arm == (REWARDS[x] - COSTS[x] @ prices).argmax()
        prices = np.maximum(prices + 0.2 * (COSTS[x, arm] - [0.24, 0.30]), 0)
        np.testing.assert_allclose(0.2 * trace.queue[t], prices, atol=1e-4)


@pytest.mark.parametrize("carry", [False, True])
def test_pgd_adaptive_doubles_its_step(carry):
    trace = traced(policies.pgd_adaptive(EXACT, threshold=8, carry_prices=carry))
    prices, over, step, target = np.zeros(2), np.zeros(2), T**-0.5, np.array([50, 70]) / T - T**-0.5
    for t in range(T):
        prices = np.maximum(prices + step * (trace.cost_estimate[t] - target), 0)
        over += trace.cost_seen[t] - target
        if np.linalg.norm(over.clip(0)) > 8:
            prices, over, step = prices * carry, 0 * over, 2 * step
        np.testing.assert_allclose(trace.queue[t], prices, rtol=1e-4, atol=1e-5)
    assert step >= 4 * T**-0.5


def test_pgd_adaptives_default_threshold_is_table_2s():
    trials = cb.run_trials(
        one_context([1.0], [1.0]),
        policies.pgd_adaptive(EXACT),
        5000,
        [100],
        stop="never",
        trace=True,
    )
    restart = (trials.trace.queue[0, 0, :, 0] == 0).argmax() + 1
    assert restart == np.ceil(695.57 / (1 - 0.02 + 5000**-0.5))


def inverse_gap(scores, gamma):
    chances = 1 / (4 + gamma * (scores.max() - scores))
    chances[scores.argmax()] += 1 - chances.sum()
    return chances


def log_barrier(scores, gamma):
    gaps = gamma * (scores.max() - scores)
    return 1 / (optimize.brentq(lambda nu: (1 / (nu + gaps)).sum() - 1, 1, 4.001) + gaps)


@pytest.mark.parametrize(
    ("name", "chances", "radius", "step"),
    [
        ("square_cbwk", inverse_gap, T / 50, 2 * np.log(3) / T**0.5),
        ("lin_cbwk", lambda scores, _: scores == scores.max(), T / 50, 2 * np.log(3) / T**0.5),
        ("lagrange_cbwlc", log_barrier, T / np.array([50, 70]), LAGRANGE_STEP),
    ],
)
def test_hedge_policies_replay_in_numpy(name, chances, radius, step):
    trace, weights = traced(getattr(policies, name)(EXACT)), np.ones(3) / 3
    gamma = 2 * np.sqrt(4 * T / (3 * np.log(T)))
    for t in range(T):
        x = trace.context[t]
        expected = chances(REWARDS[x] - COSTS[x] @ (radius * weights[:2]), gamma)
        np.testing.assert_allclose(trace.probability[t], expected[trace.action[t]], atol=1e-4)
        weights = special.softmax(
            np.log(weights) + np.append(step * (trace.cost_seen[t] - [0.25, 0.35]), 0)
        )
        np.testing.assert_allclose(trace.queue[t], radius * weights[:2], atol=1e-4)


def test_arms_are_drawn_with_their_probabilities():
    env = one_context([0.5, 0.9, 0.1], [0.0] * 3)
    for policy, expected in [
        (policies.square_cbwk(EXACT, gamma=5), [1 / 5, 1 - 1 / 5 - 1 / 7, 1 / 7]),
        (policies.uniform(EXACT), [1 / 3] * 3),
    ]:
        np.testing.assert_allclose(
            cb.run_trials(env, policy, 50_000, [1]).pulls[0, 0] / 50_000, expected, atol=0.01
        )


def test_two_stage_z_solves_the_estimated_program():
    trace = traced(policies.square_cbwk(EXACT, two_stage=6, two_stage_error=0.02))
    assert trace.action[:24].tolist() == [0, 1, 2, 3] * 6 and not trace.queue[:30].any()
    seen = trace.context[24:30]
    z = (highs(REWARDS[seen], COSTS[seen], [0.29, 0.39], True) + 0.02) * T / 50
    weights = special.softmax(
        np.append(2 * np.log(3) / T**0.5 * (trace.cost_seen[30] - [0.25, 0.35]), 0)
    )
    np.testing.assert_allclose(trace.queue[30], z * weights[:2], rtol=1e-3)


def test_mirror_descent_skips_what_it_cannot_pay_for():
    env = one_context([9.0, 1.0], [4.0, 1.0], null_arm=True)
    trace = cb.run_trials(env, policies.mirror_descent(EXACT, step=0), 6, [10], trace=True).trace
    assert trace.action[0, 0].tolist() == [0, 0, 1, 1, 2, 2]


def test_greedy_ignores_costs_and_ties_go_to_the_lowest_arm():
    trials = cb.run_trials(
        one_context([0.2, 0.7, 0.7], [0.0, 5.0, 1.0]), policies.greedy(EXACT), 9, [20]
    )
    assert trials.pulls.tolist() == [[[0, 4, 0]]]


def test_in_unit_ranges_plays_as_on_the_scaled_table():
    (features, rewards, costs), unit = linear_arrays(), np.array([8.0, 2.0**-10, 64.0])
    env = cb.envs.table(
        features,
        rewards * 8,
        costs * unit[1:],
        noise=0.1 * unit,
        null_arm=True,
        reward_range=(0, 8),
        cost_range=[(0, u) for u in unit[1:]],
    )
    policy = policies.aupd(cb.oracles.ridge())
    scaled = cb.run_trials(
        env, policies.in_unit_ranges(policy), T, [[30, 50] * unit[1:]], 2, trace=True
    )
    plain = cb.run_trials(linear_table(), policy, T, [[30, 50]], 2, trace=True)
    np.testing.assert_array_equal(scaled.trace.action, plain.trace.action)
    np.testing.assert_allclose(
        scaled.curve.prices, plain.curve.prices * 8 / unit[1:], rtol=1e-4, atol=1e-6
    )
    assert "queue_recursion" in cb.invariants.check(scaled)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: policies.aupd(cb.oracles.ridge), "oracle must be like"),
        (lambda: policies.aupd(EXACT, v_scale=0), "v_scale.*0"),
        (lambda: policies.pgd(EXACT, step=[1, 2]), "step must be one number"),
        (lambda: policies.square_cbwk(EXACT, z=2, two_stage=3), "z=2"),
        (lambda: cb.oracles.ridge(beta=-1), "beta.*-1"),
        (lambda: cb.oracles.boosted_trees(growth=1), "growth.*1"),
        (lambda: cb.oracles.neural(hidden=8), "hidden.*8"),
    ],
)
def test_bad_parameters_are_named(make, message):
    with pytest.raises((ValueError, TypeError), match=message):
        make()


@pytest.mark.parametrize("null_arm", [True, False])
def test_paced_replays_from_its_documented_equations(null_arm):
    budgets, features = np.array([20.0, 45.0]), linear_arrays()[0]
    trials = cb.run_trials(
        linear_table(null_arm=null_arm),
        policies.paced(cb.oracles.ridge(**TEXTBOOK)),
        T,
        [budgets],
        trace=True,
    )
    trace, b, left = one_run(trials), budgets / T, budgets
    p, squares, pressure = (0.3 / b) ** 0.3 / 2, b**2, 1
    usual, cap, caps = np.zeros(3), 1, []
    bounds, means = (ridge_bounds(features, trace, beta, 1.0, null_arm) for beta in (0.3, 0))
    for t, ((upper, lower), (reward, cost)) in enumerate(zip(bounds, means, strict=True)):
        share = (left / budgets).min().clip(0, 1)
        r, c = reward + 0.5 * share * (upper - reward), cost + 0.15 * share * (lower - cost)
        scores, arm = r - c @ (p * pressure / cap), trace.action[t]
        scores[(cost > left).any(axis=1)] -= 1e3
        assert scores[arm] > scores.max() - 1e-4
        target = even = left / (T - t)
        if not null_arm:
            usual += (np.append(r[arm], c[arm]) - usual) * 4 / (t + 4)
            bill = p * pressure @ usual[1:]
            early = min(bill / usual[0], 1) ** 4 * bill / (p * pressure @ left)
            target = np.maximum(even, left * min(early, 1))
        g = trace.cost_seen[t] - target
        squares, left, pressure = (
            squares + g**2,
            left - trace.cost_seen[t],
            (b / even).clip(0.1, 10),
        )
        p = np.maximum(
            p + 0.16 * (0.1 / b) ** 0.12 * (0.4 * p + 0.6 * (p @ b) / b + 0.15) * g / squares**0.5,
            0,
        )
        caps.append(cap := 1 if null_arm else max(p * pressure @ usual[1:] / usual[0], 1))
        np.testing.assert_allclose(trace.queue[t], p * pressure / cap, rtol=2e-3, atol=1e-4)
    assert t > 0.9 * T if null_arm else max(caps) > 1.1


@pytest.mark.parametrize(
    ("rewards", "costs", "budgets", "best"),
    [
        ([1.0, 0.1], [0.5, 0.25], [100], 200),  # the dearer arm earns more for its cost
        ([1.0, 0.1], [0.5, 0.25], [300], 600),  # the cheap arm could last, and would earn less
        ([1.0, 0.8], [0.5, 0.25], [300], 840),  # here it pays to last, on a mix of 1 to 4
        ([1.0, 1.0], [[0.8, 0.2], [0.2, 0.8]], [[80, 120]], 200),  # both budgets must end together
    ],
)
def test_without_a_null_arm_paced_ends_early_just_when_that_pays(rewards, costs, budgets, best):
    trials = cb.run_trials(one_context(rewards, costs), policies.paced(EXACT), 1000, budgets)
    assert 0.97 * best <= trials.reward.item() <= 1.001 * best


@pytest.mark.parametrize("null_arm", [True, False])
@pytest.mark.thorough(null_arm=[False])
def test_paced_is_indifferent_to_units_and_well_ahead_of_aupd(null_arm):
    features, rewards, costs = linear_arrays(x=200, a=6, d=4)

    def regret_share(policy, unit):
        unit = np.array(unit)
        env = cb.envs.table(
            features,
            rewards * unit[0],
            costs * unit[1:],
            noise=0.1 * unit,
            null_arm=null_arm,
            reward_range=(0, unit[0]),
            cost_range=[(0, u) for u in unit[1:]],
        )
        job = (2000, [45 * unit[1:]], 48)
        return np.asarray(
            1
            - cb.run_trials(env, policy(cb.oracles.ridge(reg=0.1)), *job).reward
            / cb.fluid_value(env, *job)
        )

    base = regret_share(policies.paced, [1, 1, 1])
    for unit in ([1e3, 1, 1], [1e-3, 1, 1], [1, 1e3, 1], [1, 1, 1e-3]):
        assert abs(regret_share(policies.paced, unit).mean() - base.mean()) < base.std() / 48**0.5
    assert base.mean() < 0.7 * regret_share(policies.aupd, [1, 1, 1]).mean()
