"""The horizon in P periods, each with an even share of the budgets."""

from __future__ import annotations

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from cbwk_jax.core.float64 import in_float64

MOST_PERIODS = 10**6  # so that float32 places a round to within one period


def period_starts(horizon: int, periods: int | None) -> np.ndarray:
    """⌊iT/P⌋ for i from 0 to P, so the last is the horizon."""
    periods = periods or 1
    return (np.arange(periods + 1, dtype=np.int64) * horizon // periods).astype(np.int32)


def period_of(round: Array, horizon: int, periods: int) -> tuple[Array, Array, Array]:
    """The number, start and end of the round's period. (t + 1)P would overflow 32 bits."""
    starts = jnp.asarray(period_starts(horizon, periods))
    near = jnp.clip(((round + 0.5) * (periods / horizon)).astype(jnp.int32), 0, periods - 1)
    number = jnp.minimum(near + (round >= starts[near + 1]) - (round < starts[near]), periods - 1)
    return number, starts[number], starts[number + 1]


def released(budgets: Array, shares: Array | int, periods: int) -> Array:
    """So many periods' worth, B·n/P."""

    def part(budgets: Array, shares: Array) -> Array:
        # XLA would multiply by 1/P, and a GPU divides loosely: 41 seats over 41 periods must be 1.
        wide = budgets.astype(jnp.float64)
        return wide * shares / lax.optimization_barrier(0 * wide + periods)

    return jnp.where(shares == periods, budgets, in_float64(part, budgets, jnp.asarray(shares)))
