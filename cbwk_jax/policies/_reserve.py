"""What `auto` keeps to finish the horizon on a cheaper arm, where there is no null arm."""

from __future__ import annotations

import jax.numpy as jnp
from jax import Array

from cbwk_jax.core.arrays import any_of, first_largest, take, total
from cbwk_jax.policies._optimism import Beliefs
from cbwk_jax.policies._selection import among

CAUTION = 2.0  # standard deviations
ERRATIC = 5.0  # times the noise in the most played arm's costs


def cheapest(beliefs: Beliefs, rate: Array, available: Array | None) -> Array:
    """The arm with the least Σ (c̄ + σ)/b, so that an untried one does not pass for cheap."""
    costs = beliefs.mean[1:] + jnp.sqrt(beliefs.variance[1:])
    thrift = -total(row / b for row, b in zip(costs, rate, strict=True))
    return jnp.maximum(first_largest(among(available, thrift)), 0)


def fallback_round(beliefs: Beliefs, arm: Array, rounds_left: Array) -> Array:
    """That arm's reward, and a bound on its mean costs over the rounds that are left."""
    mean, variance, noise = (
        take(x.T, arm) for x in (beliefs.mean, beliefs.variance, beliefs.noise)
    )
    margin = CAUTION * jnp.sqrt(variance + noise / rounds_left)
    return jnp.append(mean[0], (mean + margin)[1:])


def reserve_penalty(
    beliefs: Beliefs, hoped: Array, arm: Array, prices: Array, fallback: Array, spare: Array
) -> Array:
    """What each arm would forgo by taking from the reserve, beyond what the prices charge.

    `spare` `[K]` is what lies outside the reserve, and `arm` is the cheapest. The reserve earns
    r/(λ·c) on the `fallback`, so where that is below 1 it is not worth keeping.
    """
    feared = jnp.where(
        beliefs.plays > 0, beliefs.mean[1:] + CAUTION * jnp.sqrt(beliefs.noise[1:]), hoped
    )
    extra = prices @ (feared - take(feared.T, arm)[:, None])
    taken = jnp.maximum(extra - jnp.maximum(total(prices * spare), 0.0), 0.0)
    premium = jnp.maximum(fallback[0] / jnp.maximum(total(prices * fallback[1:]), 1e-20) - 1, 0.0)
    return taken * premium


def volatility_penalty(
    beliefs: Beliefs, hoped: Array, most_played: Array, prices: Array, step: Array, spare: Array
) -> Array:
    """The same penalty, for a reserve to finish on the `most_played` arm.

    That arm lies a `step` above the cheapest. Prices alone keep steady arms out of this reserve, so
    only arms with erratic costs are charged.
    """
    noise = beliefs.noise[1:]
    is_erratic = any_of(noise > ERRATIC**2 * take(noise.T, most_played)[:, None]) & (
        beliefs.plays > 0
    )
    is_kept = is_erratic & (total(prices * step[1:]) > 0)
    return jnp.where(
        is_kept, reserve_penalty(beliefs, hoped, most_played, prices, step, spare), 0.0
    )
