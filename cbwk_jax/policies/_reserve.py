"""What `auto` keeps to finish the horizon on the cheapest arm, where there is no null arm."""

from __future__ import annotations

import jax.numpy as jnp
from jax import Array

from cbwk_jax._arrays import first_largest, take, total
from cbwk_jax.policies._optimism import View
from cbwk_jax.policies._selection import among

CAUTION = 2.0  # standard deviations


def cheapest(view: View, rate: Array, available: Array | None) -> Array:
    """The arm with the least Σ (c̄ + σ)/b, so that an untried one does not pass for cheap."""
    costs = view.mean[1:] + jnp.sqrt(view.variance[1:])
    thrift = -total(row / b for row, b in zip(costs, rate, strict=True))
    return jnp.maximum(first_largest(among(available, thrift)), 0)


def fallback_round(view: View, arm: Array, rounds_left: Array) -> Array:
    """That arm's reward, and a bound on its mean costs over the rounds that are left."""
    mean, variance, noise = (take(x.T, arm) for x in (view.mean, view.variance, view.noise))
    margin = CAUTION * jnp.sqrt(variance + noise / rounds_left)
    return jnp.append(mean[0], (mean + margin)[1:])


def surcharge(
    view: View, hoped: Array, arm: Array, prices: Array, fallback: Array, spare: Array
) -> Array:
    """What each arm would forgo by taking from the reserve, beyond what the prices charge.

    `spare` `[K]` is what lies outside the reserve, and `arm` is the cheapest. The reserve earns
    r/(λ·c) on the `fallback`, so where that is below 1 it is not worth keeping.
    """
    feared = jnp.where(view.plays > 0, view.mean[1:] + CAUTION * jnp.sqrt(view.noise[1:]), hoped)
    extra = prices @ (feared - take(feared.T, arm)[:, None])
    taken = jnp.maximum(extra - jnp.maximum(total(prices * spare), 0.0), 0.0)
    premium = jnp.maximum(fallback[0] / jnp.maximum(total(prices * fallback[1:]), 1e-20) - 1, 0.0)
    return taken * premium
