"""How `auto` moves its prices p. b is the `rate`, and g is a round's cost less its target."""

from __future__ import annotations

import jax.numpy as jnp
from jax import Array

from cbwk_jax.core.arrays import total
from cbwk_jax.policies._paced import HIGHEST_PRICE, charge_ratio
from cbwk_jax.types import Problem

STEP = 0.2  # the relative step size, and also the first value of p·b
WINDOW = 4.0  # running means cover about the last quarter of the rounds


def draws_on(problem: Problem) -> Array | bool:
    """`[K]`: the budgets that an agent's current request may spend from, such as its team's."""
    return True if problem.greatest_cost is None else (problem.greatest_cost > 0).any(axis=1)


def are_joint(problem: Problem) -> Array | bool:
    """Whether the request may spend from all budgets. If not, each budget is paced separately."""
    return True if problem.greatest_cost is None else jnp.all(draws_on(problem))


def first_prices(rate: Array) -> Array:
    """p = 0.2/(K b)."""
    return jnp.minimum(STEP / (len(rate) * rate), HIGHEST_PRICE)


def price_step(prices: Array, rate: Array, is_joint: Array | bool) -> Array:
    """η = 0.2 (p + 0.2 (p·b + 0.2²)/b). A separate budget uses only its own term of p·b."""
    worth = jnp.where(is_joint, total(prices * rate), prices * rate)
    return STEP * (prices + STEP * (worth + STEP**2) / rate)


def running_mean(mean: Array, value: Array, round: Array) -> Array:
    """Update a mean in which round t gets the weight 4/(t + 4)."""
    return mean + (value - mean) * (WINDOW / (round + WINDOW))


def recent_squares(squares: Array, excess: Array, round: Array) -> Array:
    """G: t times the running mean of g², so that one early shock fades."""
    return jnp.maximum(squares * (round + 2) / (round + 1 + WINDOW) + WINDOW * excess**2, 1e-30)


def spending_target(prices: Array, usual: Array, remaining: Array, even: Array) -> Array:
    """The `even` target, or R (λ·c°)/(λ·R) if that is more and λ·c° ≥ r°.

    A usual round then earns less than it is charged, so the run should end early, and R is spread
    over the rounds that it will last.
    """
    burn = total(prices * usual[1:]) / jnp.maximum(total(prices * remaining), 1e-20)
    early = remaining * jnp.minimum(burn, 1.0)
    return jnp.where(charge_ratio(prices, usual) >= 1, jnp.maximum(even, early), even)
