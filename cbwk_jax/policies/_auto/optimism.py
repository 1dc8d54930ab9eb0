"""How `auto` explores: by what is left to gain. Ranges have length 1, and arms come last."""

from __future__ import annotations

import jax.numpy as jnp
from jax import Array

from cbwk_jax.core.arrays import any_of, take, total
from cbwk_jax.policies._auto.prices import WINDOW
from cbwk_jax.types import Decision, Feedback, Spec, component

LOOKS = 20.0  # plays of an arm that it takes for a lesson to pay
LEAST_COST = 1 / 3  # of its mean, that a tried arm is hoped to cost
THRIFT = 8.0  # an arm that would use up the budget in so few plays is not hoped to be cheaper


@component
class Beliefs:
    """Each target's `mean`, the `deviation` of that belief and of its `noise`, as `[1 + K, A]`.

    `correlation` `[1 + K, 1 + K]` is that of the targets' errors, and `ranges` are `[1 + K, 2]`.
    Those are the usual ones, which may end at the best mean, so hopes go up to the reward's `top`.
    `plays` `[A]` counts how often each arm was chosen, and `rewards` how many of those have come.
    """

    mean: Array
    deviation: Array
    noise: Array
    correlation: Array
    ranges: Array
    top: Array
    plays: Array
    rewards: Array


def error_products(
    spec: Spec, products: Array, beliefs: Beliefs, decision: Decision, feedback: Feedback
) -> Array:
    """Σeeᵀ, for errors e in standard deviations, with the latest weighing most.

    Late errors come in a later round, and are still paired if they arrive together.
    """
    arm, n = jnp.maximum(decision.arm, 0), beliefs.plays[: spec.n_arms].sum()
    size = jnp.hypot(take(beliefs.deviation.T, arm), take(beliefs.noise.T, arm))
    estimates = jnp.append(decision.reward_estimate, decision.cost_estimate)
    errors = (jnp.append(feedback.reward, feedback.cost) - estimates) / (spec.scales * size)
    errors = jnp.where(size > 0, errors, 0.0).clip(-1e6, 1e6)
    kept = jnp.where(arm < spec.n_arms, (n + 1) / (n + 1 + WINDOW), 1.0)
    return products * kept + errors * errors[:, None]


def correlation(products: Array) -> Array:
    """From sums of products of errors. A target that has had no error stands alone."""
    own = jnp.eye(len(products), dtype=bool)
    size = jnp.sqrt((products * own).sum(axis=1) + 1e-20)
    return jnp.where(own, 1.0, products / (size * size[:, None]))


def of_the_score(beliefs: Beliefs, deviations: Array, worth: Array) -> tuple[Array, Array]:
    """wᵀΣw, the variance of the score w·(r, c); and Σw, its covariance with each target."""
    parts = worth[:, None] * deviations
    mixed = total(row[:, None] * part for row, part in zip(beliefs.correlation, parts, strict=True))
    return jnp.maximum(total(parts * mixed), 1e-30), mixed * deviations


def untried_as_free(beliefs: Beliefs) -> Array:
    """c̄, but an untried arm may be cheaper by orders, if nothing but its own plays can tell."""
    costs = beliefs.mean[1:]
    cut = jnp.clip(costs - beliefs.ranges[1:, :1], 0.0, 2 * beliefs.deviation[1:])
    return costs - (beliefs.plays == 0) * cut


def least_costs(beliefs: Beliefs, costs: Array, remaining: Array) -> Array:
    """8c²/R, or c/3: the least cost worth hoping for, since each look takes c from what remains."""
    least = LEAST_COST * (beliefs.plays > 0)
    share = jnp.clip(costs * (THRIFT / jnp.maximum(remaining, 1e-20))[:, None], least, 1.0)
    return costs - (1 - share) * jnp.maximum(costs - beliefs.ranges[1:, :1], 0.0)


def plays_left(costs: Array, remaining: Array, rounds_left: Array) -> Array:
    """n: how often time and the budgets allow each arm, at these costs."""
    burn = costs * (rounds_left / jnp.maximum(remaining, 1e-20))[:, None]
    return rounds_left / jnp.maximum(burn.max(axis=0), 1.0)


def radius(beliefs: Beliefs, variance: Array, noise: Array, n: Array, n_features: int) -> Array:
    """z = (1 + s_r) √ln(1 + n v/(20 m² (s² + v))), with m = min(d, 1 + plays).

    m damps exploration among many features: varied contexts explore by themselves, and what is
    learned in one context helps in few others.
    """
    looks = LOOKS * jnp.minimum(n_features, 1 + beliefs.rewards) ** 2
    return (1 + beliefs.noise[0]) * jnp.sqrt(jnp.log1p(n * variance / (looks * (noise + variance))))


def optimistic_point(
    beliefs: Beliefs, costs: Array, worth: Array, left: tuple[Array, Array], n_features: int
) -> tuple[Array, Array]:
    """r̃ and c̃: the point within z deviations of the means and these `costs` that scores best.

    An untried arm's cost may reach its least with radius to spare, so its reward gets all of z.
    """
    variance, covariance = of_the_score(beliefs, beliefs.deviation, worth)
    noise, _ = of_the_score(beliefs, beliefs.noise, worth)
    least = least_costs(beliefs, costs, left[0])
    n = plays_left(jnp.maximum(costs - 2 * beliefs.deviation[1:], least), *left)
    z, reward = radius(beliefs, variance, noise, n, n_features), beliefs.mean[0]
    move = covariance * (z / jnp.sqrt(variance))
    hoped = reward + jnp.where(beliefs.rewards > 0, move[0], z * beliefs.deviation[0])
    low, high = beliefs.ranges[0, 0], beliefs.top
    hoped = jnp.clip(hoped, jnp.minimum(low, reward), jnp.maximum(high, reward))
    return hoped, jnp.maximum(costs + move[1:], least)


def has_much_to_lose(beliefs: Beliefs, remaining: Array, rounds_left: Array) -> Array:
    """Whether a tried arm alone would earn a quarter of the most that any could.

    Above about that, a try that ends the run at even odds loses, if the new reward is uniform.
    """
    reward, least = beliefs.mean[0], jnp.maximum(beliefs.ranges[0, 1], 1e-20) / 4
    runs_out = any_of(reward * remaining[:, None] < least * rounds_left * beliefs.mean[1:])
    return ((beliefs.rewards > 0) & (reward >= least) & ~runs_out).any()
