"""Instances, and plain float64 versions of the algorithms that share no code with the package."""

import jax
import jax.numpy as jnp
import numpy as np
from scipy import optimize, sparse

import cbwk_jax as cb
from cbwk_jax.types import Observation, Sample, Task


def linear_arrays(seed=0, x=30, a=4, d=3, k=2):
    random = np.random.default_rng(seed)
    features = random.dirichlet([0.5] * d, (x, a))
    means = features @ random.uniform(size=(d, 1 + k))
    return features, means[..., 0], means[..., 1:]


def linear_table(seed=0, noise=0.1, null_arm=True, weights=None, **shape):
    options = {"reward_range": (0, 1), "cost_range": (0, 1), "weights": weights}
    return cb.envs.table(*linear_arrays(seed, **shape), noise=noise, null_arm=null_arm, **options)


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
    solved = optimize.linprog(
        np.append(-(p[:, None] * rewards), 0),
        A_ub=np.pad(spending, ((0, 0), (0, 1))),
        b_ub=np.ones(k),
        A_eq=sparse.hstack([sparse.kron(sparse.eye(x), np.ones((1, a))), -np.ones((x, 1))]),
        b_eq=np.zeros(x),
        bounds=[(0, None)] * (x * a) + [(0 if allow_stop else 1, 1)],
        method="highs",
    )
    assert solved.status in (0, 2)
    return -solved.fun if solved.status == 0 else np.nan


def teach(oracle, x, y, probe, ranges=(0.0, 1.0), weights=None):
    """An oracle's estimate at `probe` after the examples, with its refits on schedule."""
    x, y, probe = (
        jnp.asarray(x, float),
        jnp.asarray(y, float).reshape(len(x), -1),
        jnp.asarray(probe, float),
    )
    weights = jnp.ones(len(x)) if weights is None else jnp.asarray(weights, float)
    task = Task(jnp.tile(jnp.array(ranges), (y.shape[1], 1)), len(probe), x.shape[1], len(x) + 1)
    refits = oracle.refit_rounds(task.horizon)

    def step(t, state):
        state = oracle.update(task, state, Sample(x[t], t % len(probe), y[t], weights[t], t))
        if not refits:
            return state
        due = jnp.isin(t + 1, jnp.array(refits))
        return jax.lax.cond(due, lambda s: oracle.refit(task, s, t + 1), lambda s: s, state)

    with jax.default_matmul_precision("highest"):
        state = jax.lax.fori_loop(0, len(x), step, oracle.init(task, cb.Draws.for_trial(0, 0)))
        return oracle.predict(task, state, Observation(probe, jnp.int32(len(x)), jnp.ones(1)))
