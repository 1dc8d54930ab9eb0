"""How `auto` moves its prices. Ranges have length 1, and b is the `rate`."""

from __future__ import annotations

import jax.numpy as jnp
from jax import Array

from cbwk_jax.core.arrays import total
from cbwk_jax.policies._paced import HIGHEST_PRICE, charge_ratio
from cbwk_jax.types import Problem

STEP = 0.2  # also the reward a round that all the budgets are first thought to be worth
WINDOW = 4.0  # running means cover about the last quarter of the rounds


def draws_on(problem: Problem) -> Array | bool:
    """`[K]`, the budgets that an agent's request may spend from, such as its own team's."""
    return True if problem.greatest_cost is None else (problem.greatest_cost > 0).any(axis=1)


def are_joint(problem: Problem) -> Array | bool:
    """Whether the request draws on all budgets. If not, one that runs out ends no other's run."""
    return True if problem.greatest_cost is None else jnp.all(draws_on(problem))


def first_prices(rate: Array) -> Array:
    return jnp.minimum(STEP / (len(rate) * rate), HIGHEST_PRICE)


def price_step(prices: Array, rate: Array, is_joint: Array | bool) -> Array:
    """η: each price moves with its own size, and with what all the joint budgets are worth."""
    worth = jnp.where(is_joint, total(prices * rate), prices * rate)
    return STEP * (prices + STEP * (worth + STEP**2) / rate)


def running_mean(mean: Array, value: Array, round: Array) -> Array:
    """It gives round t the weight 4/(t + 4)."""
    return mean + (value - mean) * (WINDOW / (round + WINDOW))


def recent_squares(squares: Array, excess: Array, round: Array) -> Array:
    """Σg², weighted as in a running mean, so that one early shock fades."""
    return jnp.maximum(squares * (round + 2) / (round + 1 + WINDOW) + WINDOW * excess**2, 1e-30)


def spending_target(prices: Array, usual: Array, remaining: Array, even: Array) -> Array:
    """Where rounds do not pay, the run will end early, so R is spread over those that it lasts."""
    burn = total(prices * usual[1:]) / jnp.maximum(total(prices * remaining), 1e-20)
    early = remaining * jnp.minimum(burn, 1.0)
    return jnp.where(charge_ratio(prices, usual) >= 1, jnp.maximum(even, early), even)
