"""How the fluid program's optimum plays, for policies that follow it. Shapes are the solver's."""

from __future__ import annotations

import jax.numpy as jnp
from jax import Array

from cbwk_jax._float64 import in_float64
from cbwk_jax.benchmarks.solver import best_plan, exactly, maximise, search

_MIX_GAP, _PLANNING_GAP = 1e-6, 1e-3


def best_mix(means: Array, rate: Array) -> Array:
    """With one context `[A, 1 + K]`: each arm's share of rounds. The rest go unplayed."""

    def solve(means: Array, rate: Array) -> Array:
        plans = means.astype(jnp.float64) / jnp.append(1.0, rate.astype(jnp.float64))
        arms, k = jnp.arange(len(means)), len(rate)

        def respond(prices: Array) -> Array:
            arm = (plans[:, 0] - plans[:, 1:] @ prices).argmax()
            return jnp.append(plans[arm], arms == arm)

        return maximise(respond, jnp.zeros(1 + k + len(means)), k, _MIX_GAP).plan[1 + k :]

    return in_float64(solve, means, rate)


def priced_plans(means: Array, weights: Array, rate: Array) -> Array:
    """The optimum as a mix of K + 1 rules, each of which plays argmax r − λ·c at its own λ.

    A row holds a rule's share of rounds, then its λ. The last row is 0, then the program's duals.
    """

    def solve(means: Array, weights: Array, rate: Array) -> Array:
        (weights, rate), k = exactly(weights, rate), len(rate)

        def respond(prices: Array) -> Array:
            plan = best_plan(means, weights, rate, prices)
            return jnp.concatenate([plan, jnp.ones(1), prices / rate])

        _, mix, duals = search(respond, jnp.zeros(2 * k + 2), k, _PLANNING_GAP)
        rules = mix.plans[mix.basis, 1 + k :]
        rows = jnp.column_stack([mix.weights * rules[:, 0], rules[:, 1:]])
        return jnp.vstack([rows, jnp.append(0.0, duals / rate)])

    return in_float64(solve, means, weights, rate)
