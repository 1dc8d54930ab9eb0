"""Instances, and plain float64 versions of the algorithms that share no code with the package."""

from fractions import Fraction
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from scipy import optimize, sparse

import cbwk_jax as cb
from cbwk_jax.types import Observation, Sample, Task

TEXTBOOK = {"units": "raw", "prior": 0}


def arms(rewards, costs, **options):
    return cb.envs.table(None, [rewards], [[[cost] for cost in costs]], **options)


def linear_arrays(seed=0, x=30, a=4, d=3, k=2):
    random = np.random.default_rng(seed)
    features = random.dirichlet([0.5] * d, (x, a))
    means = features @ random.uniform(size=(d, 1 + k))
    return features, means[..., 0], means[..., 1:]


def linear_table(seed=0, noise=0.1, null_arm=True, weights=None, **shape):
    options = {"reward_range": (0, 1), "cost_range": (0, 1), "weights": weights}
    return cb.envs.table(*linear_arrays(seed, **shape), noise=noise, null_arm=null_arm, **options)


def shared_arrays(x=30, a=3, d=2):
    """Each arm has its own linear means, which lie from 0 to 1."""
    random = np.random.default_rng(0)
    features = random.dirichlet(np.ones(d), x)
    means = np.einsum("xd,dam->xam", features, random.uniform(size=(d, a, 2)))
    return features, means[..., 0], means[..., 1:]


def shared_table(**options):
    return cb.envs.table(*shared_arrays(), **options)


def one_context(rewards, costs, **options):
    """Arms with one-hot features and one resource."""
    costs = np.reshape(costs, (1, len(rewards), -1))
    return cb.envs.table(np.eye(len(rewards))[None], [rewards], costs, **options)


def one_run(trials, budget=0, trial=0):
    return jax.tree.map(lambda x: np.asarray(x)[budget, trial], trials.trace)


def ridge_bounds(features, trace, beta, reg, null_arm):
    """For each paid round, r̂ [A] and č [A, K], solved afresh from the rounds before it."""
    d, k = features.shape[2], trace.cost_seen.shape[1]
    gram, moments = reg * np.eye(d), np.zeros((d, 1 + k))
    for t in range((trace.action >= 0).sum()):
        x = features[trace.context[t]]
        means = x @ np.linalg.solve(gram, moments)
        width = beta * np.sqrt(np.einsum("ad,da->a", x, np.linalg.solve(gram, x.T)))
        upper, lower = (means[:, 0] + width).clip(0, 1), (means[:, 1:] - width[:, None]).clip(0, 1)
        yield np.pad(upper, (0, null_arm)), np.pad(lower, ((0, null_arm), (0, 0)))
        if trace.action[t] < len(x):
            gram += np.outer(x[trace.action[t]], x[trace.action[t]])
            moments += np.outer(x[trace.action[t]], [trace.reward_seen[t], *trace.cost_seen[t]])


def highs(rewards, costs, rate, allow_stop, weights=None):
    """ν from the primal program, over π(x, a) and the share f of rounds played."""
    (x, a), k = rewards.shape, costs.shape[2]
    p = np.full(x, 1 / x) if weights is None else weights / weights.sum()
    spending = (p[:, None, None] * costs).reshape(-1, k).T / np.reshape(rate, (-1, 1))
    gains, size = (p[:, None] * rewards).ravel(), 1.0
    # HiGHS's tolerances are absolute, so measure each π in the amount that could be afforded,
    # and gains in the value that a first attempt finds.
    unit = 1 / np.maximum(spending.max(axis=0), 1)
    shares = sparse.kron(sparse.eye(x), np.ones((1, a))) @ sparse.diags(unit)
    f_unit = unit.reshape(x, a).max(axis=1).min()
    for _ in range(2):
        solved = optimize.linprog(
            np.append(-gains * unit / size, 0),
            A_ub=np.pad(spending * unit, ((0, 0), (0, 1))),
            b_ub=np.ones(k),
            A_eq=sparse.hstack([shares / f_unit, -np.ones((x, 1))]),
            b_eq=np.zeros(x),
            bounds=[(0, None)] * (x * a) + [(0 if allow_stop else 1 / f_unit, 1 / f_unit)],
            method="highs",
            options={"primal_feasibility_tolerance": 1e-10, "dual_feasibility_tolerance": 1e-10},
        )
        assert solved.status in (0, 2)
        if solved.status == 2:
            return np.nan
        value = -solved.fun * size
        size = abs(value) or size
    return value


def exact_fluid_rate(rewards, costs, rate):
    """ν with stopping, for equally likely contexts, by the simplex method in rational numbers."""
    (x, a), k = rewards.shape, costs.shape[2]
    exact = np.vectorize(Fraction, otypes=[object])
    # Variables: π, f and a slack per row. Rows: the budgets, f ≤ 1, and Σπ = f for each context.
    top = np.column_stack([costs.reshape(-1, k).T, np.zeros(k)])
    shares = np.column_stack([np.kron(np.eye(x), np.ones(a)), -np.ones(x)])
    rows = np.vstack([top, np.eye(1, x * a + 1, x * a), shares])
    limits = np.concatenate([x * exact(rate), [1], [0] * x])
    table = np.column_stack([exact(rows), exact(np.eye(len(rows), k + 1)), exact(limits)])
    table = np.vstack([table, exact(np.pad(rewards.ravel(), (0, k + 3)))])

    def pivot(row, column):
        scaled = table[row] / table[row, column]
        table[:] -= np.outer(table[:, column], scaled)
        table[row] = scaled

    for context in range(x):
        pivot(k + 1 + context, context * a)
    while table[-1, column := table[-1, :-1].argmax()] > 0:
        limiting = np.flatnonzero(table[:-1, column] > 0)
        pivot(min(limiting, key=lambda i: list(table[i, ::-1] / table[i, column])), column)
    return float(-table[-1, -1] / x)


def teach(oracle, x, y, probe, ranges=(0.0, 1.0), weights=None):
    """An oracle's estimate at `probe` after the examples, with its refits on schedule."""
    x, y, probe = (np.asarray(a, np.float32) for a in (x, np.reshape(y, (len(x), -1)), probe))
    weights = np.ones(len(x), np.float32) if weights is None else np.asarray(weights, np.float32)
    limits = jnp.asarray(np.tile(np.float32(ranges), (y.shape[1], 1)))
    task = Task(limits, len(probe), x.shape[1], len(x) + 1)
    refits = oracle.refit_rounds(task.horizon)

    def step(x, y, weights, t, state):
        state = oracle.update(task, state, Sample(x[t], t % len(probe), y[t], weights[t], t))
        if not refits:
            return state
        due = jnp.isin(t + 1, jnp.array(refits))
        return jax.lax.cond(due, lambda s: oracle.refit(task, s, t + 1), lambda s: s, state)

    @jax.jit
    def taught(x, y, weights):
        first = oracle.init(task, cb.Draws.for_trial(0, 0))
        state = jax.lax.fori_loop(0, len(x), partial(step, x, y, weights), first)
        return oracle.predict(
            task, state, Observation(jnp.asarray(probe), jnp.int32(len(x)), jnp.ones(1))
        )

    with jax.default_matmul_precision("highest"):
        return taught(x, y, weights)
