"""Bounds on each bid's chance of winning, from wins and losses alone.

The chance rises with the bid. So the bids up to a level together bound its chance from below, and
those from that level on bound it from above.
"""

from __future__ import annotations

import math

import jax.numpy as jnp
from jax import Array, lax

from cbwk_jax.types import component


def wilson_lower(successes: Array, trials: Array, z: float) -> Array:
    """The lower end of Wilson's score interval of z deviations. It is 0 without trials."""
    variance = jnp.maximum(successes * (trials - successes), 0.0) / jnp.maximum(trials, 1e-9)
    margin = z * jnp.sqrt(variance + z**2 / 4)
    return jnp.maximum(successes + z**2 / 2 - margin, 0.0) / (trials + z**2)


def rising_lower_bound(successes: Array, trials: Array) -> Array:
    """For a chance that never falls, from windows of 1, 2, 4 and more levels that end at each."""
    z = 1.5 + 0.22 * math.log(len(trials))  # so that the best of many bounds still holds in 95%
    best, width = wilson_lower(successes, trials, z), 1
    while width < len(trials):
        successes, trials = (x + jnp.pad(x, (width, 0))[:-width] for x in (successes, trials))
        best, width = jnp.maximum(best, wilson_lower(successes, trials, z)), 2 * width
    return lax.cummax(best)


@component
class WinRates:
    """For each level, its `bids` and their `wins`, and the bounds that follow."""

    bids: Array
    wins: Array
    lower: Array
    upper: Array

    @staticmethod
    def unknown(n_levels: int) -> WinRates:
        zeros = jnp.zeros(n_levels)
        return WinRates(zeros, zeros, zeros, zeros + 1)

    def after(self, arm: Array, has_won: Array, weight: Array) -> WinRates:
        added = weight * (jnp.arange(len(self.bids)) == arm)
        bids, wins = self.bids + added, self.wins + added * has_won
        lower = rising_lower_bound(wins, bids)
        upper = 1 - rising_lower_bound((bids - wins)[::-1], bids[::-1])[::-1]
        return WinRates(bids, wins, jnp.minimum(lower, upper), jnp.maximum(lower, upper))
