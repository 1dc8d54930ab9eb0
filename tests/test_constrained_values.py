"""The benchmarks with constraints, and with budgets of 0 and infinity, against HiGHS."""

import math
import re
from itertools import pairwise

import jax
import numpy as np
import pytest
from scipy.optimize import linprog

import cbwk_jax as cb
from tests.helpers import arms

T, X, A, NAMES = 12, 12, 3, ["reward", "usd", "hours"]


def row_of(constraint):
    """g = row·y − rate."""
    row, sign = np.eye(3)[NAMES.index(constraint.outcome)], -1 if constraint.is_floor else 1
    if constraint.per is None:
        return sign * row, sign * constraint.bound
    return sign * (row - constraint.bound * np.eye(3)[NAMES.index(constraint.per)]), 0


def highs(means, visits, budgets, constraints, minimize, may_stop, periods=1, carry_over=False):
    """Over each round's shares π[t, x, a], and the chance f[t] that it is played."""
    n, cells = visits.size * means.shape[1], np.eye(visits.size)
    totals = np.zeros((T, 3, n + T))
    for t in range(T):
        totals[t, :, :n] = np.einsum("t,x,xam->mtxa", np.eye(T)[t], visits[t], means).reshape(3, n)
    rows = [(np.eye(3)[1 + k], b / T) for k, b in enumerate(budgets) if b < math.inf]
    rows, edges = rows + list(map(row_of, constraints)), range(0, T + 1, T // periods)
    left, right = [], []
    for start, end in pairwise(edges):
        first = 0 if carry_over else start
        left += [row @ totals[first:end].sum(axis=0) for row, _ in rows]
        right += [rate * (end - first) for _, rate in rows]
        left += list(np.diff(np.eye(n + T)[n + start : n + end], axis=0))
        right += [0] * (end - start - 1)
    whole = np.c_[cells.repeat(means.shape[1], axis=1), -np.eye(T).repeat(X, axis=0)]
    sign, objective = (1, NAMES.index(minimize)) if minimize else (-1, 0)
    bounds = [(0, None)] * n + [(0 if may_stop else 1, 1)] * T
    found = linprog(
        sign * totals[:, objective].sum(axis=0), left, right, whole, np.zeros(len(whole)), bounds
    )
    return sign * found.fun if found.status == 0 else None


def random_problem(seed, order, null_arm):
    random = np.random.default_rng(seed)
    means = random.uniform(size=(X, A, 3)).astype(np.float32).astype(float)
    means[:, 0, 2] = 0  # so that a budget of 0 leaves something to do
    means[..., 1] *= (dollars := 10.0 ** random.integers(-4, 3))
    options = {"order": order, "null_arm": null_arm, "resource_names": NAMES[1:]}
    env = cb.envs.table(None, means[..., 0], means[..., 1:], **options)
    budgets = [random.choice([dollars * T * random.uniform(0.2, 0.6), math.inf])]
    budgets.append(random.choice([0, T * random.uniform(0.05, 0.4), math.inf]))
    constraints = [
        cb.at_least("reward", random.uniform(0.2, 0.8)),
        cb.at_most("usd", dollars * random.uniform(0.4, 1.1), per="reward"),
    ]
    return env, np.pad(means, ((0, 0), (0, int(null_arm)), (0, 0))), budgets, constraints


CASES = {
    "fluid": (cb.fluid_value, "random", False, "usd", {}),
    "hindsight": (cb.hindsight_value, "given", False, None, {}),
    "periods": (cb.hindsight_value, "given", True, "usd", {"periods": 3}),
    "carry-over": (cb.fluid_value, "given", False, None, {"periods": 3, "carry_over": True}),
    "steady periods": (cb.fluid_value, "random", True, None, {"periods": 3}),
    "scan": (cb.hindsight_value, "given", False, "hours", {}),
}


@pytest.mark.parametrize("case", CASES)
@pytest.mark.thorough(case=["scan", "steady periods", "periods", "hindsight", "carry-over"])
def test_the_benchmarks_match_highs_and_refuse_what_it_finds_infeasible(case, request):
    value, order, null_arm, minimize, periods = CASES[case]
    n_refused, n = 0, 120 if request.config.option.thorough else 16
    for seed in range(n):
        env, means, budgets, constraints = random_problem(seed, order, null_arm)
        visits = np.eye(X) if order == "given" else np.full((T, X), 1 / X)
        may_stop = min(budgets) < math.inf
        expected = highs(means, visits, budgets, constraints, minimize, may_stop, **periods)
        options = periods | {"constraints": constraints, "minimize": minimize}
        options["engine"] = "scan" if case == "scan" else "auto"
        if expected is not None:
            found = value(env, T, [budgets], **options).item()
            assert found == pytest.approx(expected, rel=1e-4, abs=1e-8), seed
        elif (n_refused := n_refused + 1) < 3 or request.config.option.thorough:
            with pytest.raises(ValueError, match="no policy can meet"):
                value(env, T, [budgets], **options)
    assert n / 8 <= n_refused <= n * 7 / 8


ENV = arms([0.5, 0.9], [1, 3], resource_names=["usd"])


@pytest.mark.parametrize(
    ("budget", "constraints", "ending"),
    [
        (math.inf, [cb.at_least("reward", 0.95)], "the most attainable is 0.9"),
        (20, [cb.at_least("reward", 0.8)], "at budget 20: the most attainable is 0.7"),
        (math.inf, [cb.at_most("usd", 1.5, per="reward")], "the least attainable is 2"),
        (
            math.inf,
            [cb.at_least("reward", 0.7), cb.at_most("usd", 1.5)],
            "together with reward >= 0.7: the least attainable is 2",
        ),
    ],
)
@pytest.mark.thorough(ending=["the least attainable is 2"])
def test_the_error_gives_the_best_attainable_bound(budget, constraints, ending):
    with pytest.raises(ValueError, match=re.escape(ending) + "$"):
        cb.fluid_value(ENV, 10, [budget], constraints=constraints)


@pytest.mark.thorough
def test_under_jit_what_cannot_be_met_is_nan():
    def least(floor):
        stated = {"constraints": [cb.at_least("reward", floor)], "minimize": "usd"}
        return cb.fluid_value(ENV, 10, [math.inf], **stated)[0, 0]

    found = jax.jit(jax.vmap(least))(np.array([0.7, 0.95]))
    np.testing.assert_allclose(found, [20, np.nan], rtol=1e-5)


@pytest.mark.parametrize(("last_cost", "at_zero"), [(-1, 2 * 0.9 + 6 * 0.1), (1e-9, 8 * 0.05)])
def test_budgets_of_zero_and_infinity_need_no_constraints(last_cost, at_zero):
    env = arms([0.05, 0.9, 0.1], [0, 3, last_cost])
    found = cb.fluid_value(env, 8, [0, math.inf]).ravel()
    np.testing.assert_allclose(found, [at_zero, 8 * 0.9], rtol=1e-4)
