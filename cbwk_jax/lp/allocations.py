"""The fluid program's optimal plans, for policies that follow them. Shapes are as in `solver`."""

from __future__ import annotations

from functools import partial

import jax.numpy as jnp
from jax import Array, lax

from cbwk_jax.core.float64 import in_float64
from cbwk_jax.lp.general import LinearProgram, for_programs, optimum
from cbwk_jax.lp.solver import best_arms, best_means, best_plan, exactly, search
from cbwk_jax.types import Spec

_MIX_GAP, _PLANNING_GAP, _EXACT_GAP = 1e-6, 1e-3, 1e-9


def best_mix(means: Array, rate: Array) -> Array:
    """Each arm's share of rounds, given one context's means `[A, 1 + K]`. The rest go unplayed."""

    def solve(means: Array, rate: Array) -> Array:
        plans = means.astype(jnp.float64) / jnp.append(1.0, rate.astype(jnp.float64))
        arms, k = jnp.arange(len(means)), len(rate)

        def respond(prices: Array) -> Array:
            arm = (plans[:, 0] - plans[:, 1:] @ prices).argmax()
            return jnp.append(plans[arm], arms == arm)

        return search(respond, jnp.zeros(1 + k + len(means)), k, _MIX_GAP)[0].plan[1 + k :]

    return in_float64(solve, means, rate)


def constrained_mix(spec: Spec, means: Array, rate: Array) -> Array:
    """`best_mix` under the spec's constraints. Every round is played."""

    def solve(means: Array, rate: Array, spec: Spec) -> Array:
        program, means = LinearProgram.of(spec, rate, 1.0), means.astype(jnp.float64)
        found = optimum(program, lambda worth: means[(means @ worth).argmax()], _MIX_GAP)
        arms = lax.map(lambda prices: (means @ program.worth(prices)).argmax(), found.prices)
        return found.shares @ (arms[:, None] == jnp.arange(len(means)))

    return in_float64(solve, means, rate, for_programs(spec))


def _rules(means: Array, weights: Array, rate: Array, gap: float) -> tuple[Array, Array, Array]:
    """The optimum as a mix of K + 1 rules, each of which plays argmax r − λ·c at its own λ.

    It returns the rules' shares of the rounds, their λ times the rate b, and the duals times b.
    """
    k = len(rate)

    def respond(prices: Array) -> Array:
        return jnp.concatenate([best_plan(means, weights, rate, prices), jnp.ones(1), prices])

    _, mix, duals = search(respond, jnp.zeros(2 * k + 2), k, gap)
    rules = mix.plans[mix.basis, 1 + k :]
    return mix.weights * rules[:, 0], rules[:, 1:], duals


def priced_plans(means: Array, weights: Array, rate: Array) -> Array:
    """A row for each rule: its share of rounds, then its λ. A last row has 0, then the duals."""

    def solve(means: Array, weights: Array, rate: Array) -> Array:
        weights, rate = exactly(weights, rate)
        shares, prices, duals = _rules(means, weights, rate, _PLANNING_GAP)
        return jnp.column_stack([jnp.append(shares, 0.0), jnp.vstack([prices, duals]) / rate])

    return in_float64(solve, means, weights, rate)


def constrained_plans(spec: Spec, means: Array, weights: Array, rate: Array, slack: Array) -> Array:
    """`priced_plans` under the spec's constraints, each loosened by its `slack` a round."""

    def solve(means: Array, weights: Array, rate: Array, slack: Array, spec: Spec) -> Array:
        weights, rate = exactly(weights, rate)
        program = LinearProgram.of(spec, rate, 1.0, slack)
        found = optimum(program, lambda worth: best_means(means, worth) @ weights, _PLANNING_GAP)
        prices = jnp.vstack([found.prices, found.duals])
        return jnp.column_stack([jnp.append(found.shares, 0.0), prices])

    return in_float64(solve, means, weights, rate, slack, for_programs(spec))


def dual_prices(means: Array, weights: Array, rate: Array) -> Array:
    """λ `[K]`, which minimises λ·b + [E_x max_a (r − λ·c)]⁺."""

    def solve(means: Array, weights: Array, rate: Array) -> Array:
        weights, rate = exactly(weights, rate)
        respond = partial(best_plan, means, weights, rate)
        bounds, _, prices = search(respond, jnp.zeros(1 + len(rate)), len(rate), _EXACT_GAP)
        return jnp.where(jnp.isnan(bounds.value), jnp.nan, prices / rate)

    return in_float64(solve, means, weights, rate)


def allocation(means: Array, weights: Array, rate: Array, available: Array) -> tuple[Array, Array]:
    """Each context's shares of the actions, `[X, A]` like `available`, and the program's duals.

    The rules' prices make arms nearly tie, so the arms must be chosen here, in float64.
    """

    def solve(means: Array, weights: Array, rate: Array) -> Array:
        weights, rate = exactly(weights, rate)
        shares, prices, duals = _rules(means, weights, rate, _EXACT_GAP)
        arms = lax.map(lambda own: best_arms(means, jnp.append(1.0, -own / rate)), prices)
        played = shares[:, None, None] * (arms[..., None] == jnp.arange(len(means)))
        return jnp.append(played.sum(axis=0), duals / rate)

    flat = in_float64(solve, means, weights, rate)
    shares = flat[: available.size].reshape(available.shape)
    is_stand_in = jnp.arange(len(means)) == available.argmax(axis=1)[:, None]
    stood_in = (shares * ~available).sum(axis=1, keepdims=True)
    return shares * available + is_stand_in * stood_in, flat[available.size :]
