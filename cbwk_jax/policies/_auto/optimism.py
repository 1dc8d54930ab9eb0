"""How `auto` explores: optimistic estimates, whose radius grows with the plays still possible."""

from __future__ import annotations

import jax.numpy as jnp
from jax import Array

from cbwk_jax.core.arrays import any_of, take, total
from cbwk_jax.policies._auto.prices import WINDOW
from cbwk_jax.types import Decision, Feedback, Spec, component

LOOKS = 20.0  # about how many plays of an arm must remain for exploring it to pay
LEAST_COST = 1 / 3  # a tried arm's optimistic cost is at least this share of its mean
THRIFT = 8.0  # an arm that would use up the budget in this many plays gets no optimism on cost


@component
class Beliefs:
    """The oracle's estimates in scaled units. The first three fields are `[1 + K, A]`.

    Attributes:
        deviation: σ, the standard deviation of the belief about the `mean`.
        noise: s, the standard deviation of an outcome around the true mean.
        correlation: Of the targets' errors, `[1 + K, 1 + K]`.
        ranges: The usual ranges `[1 + K, 2]`, of which the reward's may end at the best mean.
        top: The end of the reward's full range, which caps the optimistic reward.
        plays: How often each action was chosen, of which `rewards` have had their reward.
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
    """Update the discounted sum Σeeᵀ, where e is the targets' errors in standard deviations.

    Late errors enter in a later round, and are still paired if they arrive together.
    """
    arm, n = jnp.maximum(decision.arm, 0), beliefs.plays[: spec.n_arms].sum()
    size = jnp.hypot(take(beliefs.deviation.T, arm), take(beliefs.noise.T, arm))
    estimates = jnp.append(decision.reward_estimate, decision.cost_estimate)
    errors = (jnp.append(feedback.reward, feedback.cost) - estimates) / (spec.scales * size)
    errors = jnp.where(size > 0, errors, 0.0).clip(-1e6, 1e6)
    kept = jnp.where(arm < spec.n_arms, (n + 1) / (n + 1 + WINDOW), 1.0)
    return products * kept + errors * errors[:, None]


def correlation(products: Array) -> Array:
    """The correlation matrix from Σeeᵀ. A target with no error so far is uncorrelated."""
    own = jnp.eye(len(products), dtype=bool)
    size = jnp.sqrt((products * own).sum(axis=1) + 1e-20)
    return jnp.where(own, 1.0, products / (size * size[:, None]))


def score_variance(beliefs: Beliefs, deviations: Array, worth: Array) -> tuple[Array, Array]:
    """wᵀΣw, the variance of the score w·(r, c); and Σw, its covariance with each target."""
    parts = worth[:, None] * deviations
    mixed = total(row[:, None] * part for row, part in zip(beliefs.correlation, parts, strict=True))
    return jnp.maximum(total(parts * mixed), 1e-30), mixed * deviations


def untried_as_free(beliefs: Beliefs) -> Array:
    """c̄, or up to 2σ less for an untried arm, which with its own model may be far cheaper."""
    costs = beliefs.mean[1:]
    cut = jnp.clip(costs - beliefs.ranges[1:, :1], 0.0, 2 * beliefs.deviation[1:])
    return costs - (beliefs.plays == 0) * cut


def least_costs(beliefs: Beliefs, costs: Array, remaining: Array) -> Array:
    """The floor on c̃: 8c²/R, at most c, and at least c/3 for an arm that has been tried.

    The floor rises with c/R because each trial of the arm takes c out of the remaining budget.
    """
    least = LEAST_COST * (beliefs.plays > 0)
    share = jnp.clip(costs * (THRIFT / jnp.maximum(remaining, 1e-20))[:, None], least, 1.0)
    return costs - (1 - share) * jnp.maximum(costs - beliefs.ranges[1:, :1], 0.0)


def plays_left(costs: Array, remaining: Array, rounds_left: Array) -> Array:
    """n = min(rounds left, R/c): how often each arm could still be played, at these costs."""
    burn = costs * (rounds_left / jnp.maximum(remaining, 1e-20))[:, None]
    return rounds_left / jnp.maximum(burn.max(axis=0), 1.0)


def radius(beliefs: Beliefs, variance: Array, noise: Array, n: Array, n_features: int) -> Array:
    """z = (1 + s_r) √ln(1 + n v/(20 m² (s² + v))), with m = min(d, 1 + plays).

    v and s² are the variances of the belief about the score and of its noise, and s_r is the
    reward's noise. m damps exploration among many features: varied contexts explore by themselves,
    and what is learned in one context helps in few others.
    """
    looks = LOOKS * jnp.minimum(n_features, 1 + beliefs.rewards) ** 2
    return (1 + beliefs.noise[0]) * jnp.sqrt(jnp.log1p(n * variance / (looks * (noise + variance))))


def optimistic_point(
    beliefs: Beliefs, costs: Array, worth: Array, left: tuple[Array, Array], n_features: int
) -> tuple[Array, Array]:
    """r̃ and c̃: the best-scoring point within z deviations of the mean reward and these `costs`.

    An untried arm's cost may reach its floor well within z, so its reward is raised by the full z.
    """
    variance, covariance = score_variance(beliefs, beliefs.deviation, worth)
    noise, _ = score_variance(beliefs, beliefs.noise, worth)
    least = least_costs(beliefs, costs, left[0])
    n = plays_left(jnp.maximum(costs - 2 * beliefs.deviation[1:], least), *left)
    z, reward = radius(beliefs, variance, noise, n, n_features), beliefs.mean[0]
    move = covariance * (z / jnp.sqrt(variance))
    raised = reward + jnp.where(beliefs.rewards > 0, move[0], z * beliefs.deviation[0])
    low, high = beliefs.ranges[0, 0], beliefs.top
    raised = jnp.clip(raised, jnp.minimum(low, reward), jnp.maximum(high, reward))
    return raised, jnp.maximum(costs + move[1:], least)


def has_good_arm(beliefs: Beliefs, remaining: Array, rounds_left: Array) -> Array:
    """Whether some tried arm, played alone, would earn a quarter of the most that any arm could.

    If so, it does not pay to try an arm with a uniform reward and an even chance of ending the run.
    """
    reward, least = beliefs.mean[0], jnp.maximum(beliefs.ranges[0, 1], 1e-20) / 4
    runs_out = any_of(reward * remaining[:, None] < least * rounds_left * beliefs.mean[1:])
    return ((beliefs.rewards > 0) & (reward >= least) & ~runs_out).any()
