"""Checking an environment's draws against its ranges, means and support, on which regret rests."""

from __future__ import annotations

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from cbwk_jax.core.draws import Draws
from cbwk_jax.core.labels import resource_labels
from cbwk_jax.core.protocols.environment import is_steady
from cbwk_jax.types import Environment, EnvironmentWrapper

_INSTANCES, _DRAWS, _MOST_NUMBERS = 4, 20_000, 2**22
_SIGMAS = 6.0
_ROUNDING = 1e-4  # as a share of a target's scale
_LOOSEST_SUPPORT = 0.2  # standard deviations, for a support that approximates a continuous law


def has_support(env: Environment) -> bool:
    if isinstance(env, EnvironmentWrapper) and type(env).support is EnvironmentWrapper.support:
        return type(env).context is EnvironmentWrapper.context and has_support(env.env)
    return type(env).support is not Environment.support


@partial(jax.jit, static_argnums=(2, 3))
def _drawn(env: Environment, trial: Array, n: int, horizon: int) -> Any:
    """Means and outcomes `[n, 1 + K, A]` in one instance; and the support's means and weights."""
    own, arms = Draws.for_trial(0, trial), jnp.arange(env.spec.n_arms, dtype=jnp.int32)
    instance = env.instance(own)

    def one(i: Array) -> tuple[Array, Array]:
        draws = Draws.for_trial(1 + i // horizon, trial).at(i % horizon)
        context = env.context(instance, draws)
        means = jax.vmap(env.mean, (None, None, 0), 1)(instance, context, arms)
        return means, jax.vmap(env.observe, (1, 0, None), 1)(means, arms, env.noise(draws))

    stated = None
    if has_support(env):
        pieces = env.demand_by_round(instance, own, 0, horizon)
        if is_steady(pieces) and not pieces[0].is_doubtful:
            stated = pieces[0].means(), pieces[0].weights
    return *lax.map(one, jnp.arange(n, dtype=jnp.uint32), batch_size=min(n, 100)), stated


def _place(env: Environment, target: int, arm: int) -> str:
    name = "reward" if target == 0 else f"cost in {resource_labels(env.spec)[target - 1]!r}"
    return f"arm {arm}'s {name}"


def _outside_the_ranges(env: Environment, means: np.ndarray, slack: np.ndarray) -> str:
    low, high = np.asarray(env.spec.ranges).T[..., None]
    for i, target, arm in np.argwhere(~((low - slack <= means) & (means <= high + slack)))[:1]:
        return (
            f"mean: {_place(env, target, arm)} is {means[i, target, arm]:g}, outside spec.ranges, "
            f"which run from {low[target, 0]:g} to {high[target, 0]:g}"
        )
    return ""


def _biased_outcomes(env: Environment, means: np.ndarray, seen: np.ndarray, slack: Any) -> str:
    """Low and high means are also tested separately, since clipping biases them oppositely."""
    low, high = np.quantile(means, [0.25, 0.75], axis=0)
    for where in (np.ones(means.shape, bool), means <= low, means >= high):
        stated, found = (x.mean(axis=0, where=where) for x in (means, seen))
        n, spread = where.sum(axis=0), (seen - means).std(axis=0, where=where)
        # A rare outcome may not have come up at all, and then shows no spread.
        rare = 3 * _SIGMAS * np.maximum(abs(seen).max(axis=0), slack / _ROUNDING) / n
        allowed = _SIGMAS * spread / np.sqrt(n) + np.minimum(rare, abs(stated)) + slack
        for target, arm in np.argwhere(~(abs(found - stated) <= allowed)):
            return (
                f"observe: {_place(env, target, arm)} averages {found[target, arm]:.4g} over "
                f"{n[target, arm]} draws whose mean() averages {stated[target, arm]:.4g}"
            )
    return ""


def _other_support(env: Environment, means: np.ndarray, stated: Any, slack: np.ndarray) -> str:
    """Compare what the fluid value rests on: averages, spreads, and each arm's gap to the best."""
    points, weights = (np.asarray(x, float) for x in stated)
    centre, n = means.mean(axis=0), len(means)
    is_continuous = len(np.unique(means.reshape(n, -1), axis=0)) > n / 2
    loose = is_continuous * min(4 * np.sqrt(weights @ weights), _LOOSEST_SUPPORT)
    for what, of in {
        "averages": lambda x: x,
        "has a mean deviation of": lambda x: abs(x - centre),
        "trails the greatest by": lambda x: x.max(axis=2, keepdims=True) - x,
    }.items():
        drawn, listed = of(means), of(points)
        found, expected = drawn.mean(axis=0), np.tensordot(weights, listed, 1)
        variance = np.maximum(drawn.var(axis=0), np.tensordot(weights, (listed - expected) ** 2, 1))
        allowed = (_SIGMAS / np.sqrt(n) + loose) * np.sqrt(variance) + slack
        for target, arm in np.argwhere(abs(found - expected) > allowed):
            return (
                f"support: {_place(env, target, arm)} {what} {expected[target, arm]:.4g} over it, "
                f"and {found[target, arm]:.4g} over {n} contexts that context() draws"
            )
    return ""


def check_laws(env: Environment, horizon: int) -> None:
    """Raise ValueError where draws contradict the ranges, the means or the support."""
    n = int(np.clip(_MOST_NUMBERS // (env.spec.n_arms * len(env.spec.ranges)), 1000, _DRAWS))
    slack = _ROUNDING * np.asarray(env.spec.scales)[:, None]
    for trial in np.arange(_INSTANCES, dtype=np.uint32):
        *drawn, stated = _drawn(env, trial, n, horizon)
        means, seen = (np.asarray(x, float) for x in drawn)
        fault = (
            _outside_the_ranges(env, means, slack)
            or _biased_outcomes(env, means, seen, slack)
            or (stated and _other_support(env, means, stated, slack))
        )
        if fault:
            raise ValueError(f"In trial {trial}, {type(env).__name__}.{fault}")
