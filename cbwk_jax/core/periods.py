"""Splitting the horizon into P periods, each with an equal share of the budgets."""

from __future__ import annotations

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from cbwk_jax.core.float64 import in_float64

MOST_PERIODS = 10**6  # so that float32 finds a round's period to within one


def period_start(number: Any, horizon: int, periods: int) -> Any:
    """⌊iT/P⌋."""
    return number * horizon // periods


def period_starts(horizon: int, periods: int | None) -> np.ndarray:
    """The first round of each period, followed by the horizon."""
    periods = periods or 1
    return period_start(np.arange(periods + 1, dtype=np.int64), horizon, periods).astype(np.int32)


def period_of(round: Array, horizon: int, periods: int) -> tuple[Array, Array, Array]:
    """The number, start and end of the round's period. Exact (t + 1)P would overflow 32 bits."""
    starts = jnp.asarray(period_starts(horizon, periods))
    near = jnp.clip(((round + 0.5) * (periods / horizon)).astype(jnp.int32), 0, periods - 1)
    number = jnp.minimum(near + (round >= starts[near + 1]) - (round < starts[near]), periods - 1)
    return number, starts[number], starts[number + 1]


def released(budgets: Array, shares: Array | int, periods: int) -> Array:
    """The budgets of n = `shares` periods, B·n/P."""

    def part(budgets: Array, shares: Array) -> Array:
        # 41/41 must be exactly 1, but XLA would multiply by 1/P, and a GPU divides inexactly.
        wide = budgets.astype(jnp.float64)
        return wide * shares / lax.optimization_barrier(0 * wide + periods)

    return jnp.where(shares == periods, budgets, in_float64(part, budgets, jnp.asarray(shares)))
