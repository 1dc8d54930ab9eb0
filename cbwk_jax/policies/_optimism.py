"""How `auto` explores: by what is left to gain. Ranges have length 1, and arms come last."""

from __future__ import annotations

import jax.numpy as jnp
from jax import Array

from cbwk_jax.core.arrays import total
from cbwk_jax.types import component

BOLDNESS, BOLDNESS_BY_NOISE = 0.9, 1.3
COST_SHARE = 0.75  # of a cost's uncertainty that is explored
LOOKS = 10.0  # plays of an arm that it takes for a lesson to pay
LEAST_COST = 0.35  # of its mean, that a tried arm is hoped to cost


@component
class Beliefs:
    """Each target's `mean`, the `variance` of that belief and of its `noise`, as `[1 + K, A]`.

    `ranges` are `[1 + K, 2]`, and `plays` `[A]` counts how often each arm was chosen.
    """

    mean: Array
    variance: Array
    noise: Array
    ranges: Array
    plays: Array


def cost_less(beliefs: Beliefs, cut: Array) -> Array:
    """c̄ − cut. An untried arm may prove free, but one that was expensive will not."""
    low = beliefs.ranges[1:, :1]
    height = beliefs.mean[1:] - low
    lowered = low + jnp.maximum(
        height - cut, jnp.where(beliefs.plays > 0, LEAST_COST * height, 0.0)
    )
    return jnp.minimum(lowered, beliefs.mean[1:])


def plays_left(beliefs: Beliefs, remaining: Array, rounds_left: Array) -> Array:
    """n: how often time and the budgets allow each arm, if it is as cheap as it might be."""
    costs = cost_less(beliefs, 2 * jnp.sqrt(beliefs.variance[1:]))
    burn = costs * (rounds_left / jnp.maximum(remaining, 1e-30))[:, None]
    return rounds_left / jnp.maximum(burn.max(axis=0), 1.0)


def of_the_score(variances: Array, prices: Array) -> Array:
    """v = v_r + Σ (κλ)² v_c, for the score r − λ·c."""
    weights = (COST_SHARE * prices) ** 2
    return variances[0] + total(w * row for w, row in zip(weights, variances[1:], strict=True))


def radius(beliefs: Beliefs, variance: Array, noise: Array, n: Array, n_features: int) -> Array:
    """z = (0.9 + 1.3 s_r) √ln(1 + n v/(10 m² (s² + v))), with m = min(d, 1 + 2 · plays).

    m damps exploration among many features: varied contexts explore by themselves, and what is
    learned in one context helps in few others.
    """
    chances = n / (LOOKS * jnp.minimum(n_features, 1 + 2 * beliefs.plays) ** 2)
    boldness = BOLDNESS + BOLDNESS_BY_NOISE * jnp.sqrt(beliefs.noise[0])
    return boldness * jnp.sqrt(jnp.log1p(chances * variance / (noise + variance + 1e-30)))


def optimistic_point(
    beliefs: Beliefs, prices: Array, n: Array, n_features: int
) -> tuple[Array, Array]:
    """r̃ and c̃: the point of the belief's ellipsoid of radius z with the highest score.

    An untried arm's cost may be hoped down to 0 with radius to spare, so its reward gets all of z.
    """
    variance = of_the_score(beliefs.variance, prices)
    z = radius(beliefs, variance, of_the_score(beliefs.noise, prices), n, n_features)
    reach = z / jnp.sqrt(variance + 1e-30)
    gain = jnp.where(
        beliefs.plays > 0, reach * beliefs.variance[0], z * jnp.sqrt(beliefs.variance[0])
    )
    top = jnp.maximum(beliefs.ranges[0, 1], beliefs.mean[0])
    cut = reach * (COST_SHARE**2 * prices)[:, None] * beliefs.variance[1:]
    return jnp.minimum(beliefs.mean[0] + gain, top), cost_less(beliefs, cut)
