"""What `auto` keeps to finish the horizon on the cheapest arm, where there is no null arm."""

from __future__ import annotations

import jax.numpy as jnp
from jax import Array

from cbwk_jax.core.arrays import first_largest, take, total
from cbwk_jax.policies._auto.optimism import Beliefs
from cbwk_jax.policies._selection import among


def cheapest(beliefs: Beliefs, rate: Array, available: Array | None) -> Array:
    """The arm with the least Σ (c̄ + σ)/b, so that an untried one does not pass for cheap."""
    costs = beliefs.mean[1:] + beliefs.deviation[1:]
    thrift = -total(row * (1 / b) for row, b in zip(costs, rate, strict=True))
    return jnp.maximum(first_largest(among(available, thrift)), 0)


def fallback_round(beliefs: Beliefs, arm: Array, rounds_left: Array) -> Array:
    """That arm's reward, and its mean costs over the rounds left, plus two standard errors."""
    mean, noise = take(beliefs.mean.T, arm), take(beliefs.noise.T, arm)
    return jnp.append(mean[0], (mean + 2 * noise / jnp.sqrt(rounds_left))[1:])


def margin_for_requests(least: Array, round: Array, rounds_left: Array, rate: Array) -> Array:
    """3√n c + b min(10, 0.003 T), if the request stated the cheapest arm's greatest cost c.

    Chance decides how many of the n requests to come draw on each budget, and a late one may state
    far more than this one.
    """
    for_the_last = rate * jnp.minimum(10.0, 0.003 * (round + rounds_left))
    return jnp.where(jnp.isfinite(least), 3 * jnp.sqrt(rounds_left) * least + for_the_last, 0.0)


def reserve_penalty(
    costs: Array, arm: Array, prices: Array, fallback: Array, spare: Array
) -> Array:
    """What each arm would forgo by taking from the reserve, beyond what the prices charge.

    `spare` `[K]` is what lies outside the reserve, and `arm` is the cheapest. The reserve earns
    r/(λ·c) on the `fallback`, so where that is below 1 it is not worth keeping.
    """
    bills = total(price * row for price, row in zip(prices, costs, strict=True))
    taken = jnp.maximum(bills - take(bills, arm) - jnp.maximum(total(prices * spare), 0.0), 0.0)
    premium = jnp.maximum(fallback[0] / jnp.maximum(total(prices * fallback[1:]), 1e-20) - 1, 0.0)
    return taken * premium
