"""The budget that `auto` reserves to finish on the cheapest arm, where there is no null arm."""

from __future__ import annotations

import jax.numpy as jnp
from jax import Array

from cbwk_jax.core.arrays import first_largest, take, total
from cbwk_jax.policies._auto.optimism import Beliefs
from cbwk_jax.policies._selection import among


def cheapest(beliefs: Beliefs, rate: Array, available: Array | None) -> Array:
    """The arm with the least Σ (c̄ + σ)/b. Adding σ keeps an untried arm from looking cheap."""
    costs = beliefs.mean[1:] + beliefs.deviation[1:]
    thrift = -total(row * (1 / b) for row, b in zip(costs, rate, strict=True))
    return jnp.maximum(first_largest(among(available, thrift)), 0)


def fallback_round(beliefs: Beliefs, arm: Array, rounds_left: Array) -> Array:
    """The arm's mean reward, and its mean costs plus two standard errors over the rounds left."""
    mean, noise = take(beliefs.mean.T, arm), take(beliefs.noise.T, arm)
    return jnp.append(mean[0], (mean + 2 * noise / jnp.sqrt(rounds_left))[1:])


def margin_for_requests(least: Array, round: Array, rounds_left: Array, rate: Array) -> Array:
    """An extra reserve of 3√n c + b min(10, 0.003 T), for requests that state greatest costs.

    c is the cheapest arm's stated cost. The first term covers the chance in how many of the n
    remaining requests draw on each budget. The second covers a late request that states far more.
    """
    for_the_last = rate * jnp.minimum(10.0, 0.003 * (round + rounds_left))
    return jnp.where(jnp.isfinite(least), 3 * jnp.sqrt(rounds_left) * least + for_the_last, 0.0)


def reserve_penalty(
    costs: Array, arm: Array, prices: Array, fallback: Array, spare: Array
) -> Array:
    """The reward that each arm would lose by spending from the reserve, beyond what λ charges.

    `spare` `[K]` is the budget outside the reserve, and `arm` is the cheapest. On the `fallback`, a
    unit of the reserve earns r/(λ·c), so there is no penalty where that is below 1.
    """
    charges = total(price * row for price, row in zip(prices, costs, strict=True))
    taken = jnp.maximum(charges - take(charges, arm) - jnp.maximum(total(prices * spare), 0.0), 0.0)
    premium = jnp.maximum(fallback[0] / jnp.maximum(total(prices * fallback[1:]), 1e-20) - 1, 0.0)
    return taken * premium
