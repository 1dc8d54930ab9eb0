"""A table whose rows come in an order, whose demand changes by round, or whose arms come and go."""

from __future__ import annotations

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from cbwk_jax.core.arrays import take
from cbwk_jax.core.draws import Draws
from cbwk_jax.core.environment import as_drawn
from cbwk_jax.envs._pool import Table
from cbwk_jax.types import Demand, State, component, static

ORDERS = ("random", "given", "shuffled")
_SWAPS = 24


def _mixed(word: Array) -> Array:
    """MurmurHash3's finaliser, in which each bit moves all others."""
    word = (word ^ (word >> 16)) * np.uint32(0x85EBCA6B)
    word = (word ^ (word >> 13)) * np.uint32(0xC2B2AE35)
    return word ^ (word >> 16)


def shuffled_row(t: Array, n: int, key: Array) -> Array:
    """Place t of a random order of n rows, by swap-or-not (Hoang, Morris and Rogaway 2012).

    Each step pairs all places off, and a coin for each pair swaps it. No order has to be stored.
    """

    def swap(i: Array, place: Array) -> Array:
        own = _mixed(key + i.astype(jnp.uint32) * np.uint32(0x9E3779B9))
        pivot = own % np.uint32(n)
        partner = jnp.where(pivot >= place, pivot, pivot + np.uint32(n)) - place
        coin = _mixed(own ^ jnp.maximum(place, partner)) >> 31
        return jnp.where(coin == 1, partner, place)

    start = jnp.minimum(t, np.uint32(n - 1)) + 0 * key
    return lax.fori_loop(np.int32(0), np.int32(_SWAPS), swap, start).astype(jnp.int32)


def first_above(cutoffs: Array, t: Array, word: Array) -> Array:
    """`searchsorted` in row t, without copying the row out."""
    n, low = cutoffs.shape[1], jnp.int32(0)
    for bit in reversed(range((n - 1).bit_length())):
        tried = jnp.minimum(low + (1 << bit), n)
        low = jnp.where(take(cutoffs, t, tried - 1) <= word, tried, low)
    return low


@component
class Timetable(Table):
    """`weights` and `cutoffs` may be `[T, X]`, and `mask` is `[X, A]`."""

    order: str = static()
    mask: Array | None

    @property
    def _is_by_round(self) -> bool:
        return self.weights is not None and self.weights.ndim == 2

    def check_horizon(self, horizon: int) -> None:
        if self.order != "random" and horizon > len(self.pool):
            raise ValueError(
                f"order={self.order!r} plays no row twice, so horizon must be at most the table's "
                f"{len(self.pool)} rows, got {horizon}"
            )
        if self._is_by_round and horizon > (n := len(self.weights)):  # type: ignore[arg-type]
            raise ValueError(f"the table's weights cover {n} rounds, fewer than horizon={horizon}")

    def context(self, instance: State, draws: Draws) -> Array:
        if self.order == "given":
            return jnp.minimum(draws.round, len(self.pool) - 1).astype(jnp.int32)
        if self.order == "shuffled":
            return shuffled_row(draws.round, len(self.pool), draws.at(0).bits("order"))
        if self.cutoffs is not None and self._is_by_round:
            t = jnp.minimum(draws.round, len(self.cutoffs) - 1).astype(jnp.int32)
            return first_above(self.cutoffs, t, draws.bits("context") >> 1)
        return super().context(instance, draws)

    def available_arms(self, instance: State, context: Array) -> Array:
        assert self.mask is not None
        return take(self.mask, context)

    def support(self, instance: State) -> tuple[Array, Array]:
        rows, weights = super().support(instance)
        return rows, weights.mean(axis=0) if self._is_by_round else weights

    def demand_by_round(self, instance: State, draws: Draws, start: int, end: int) -> list[Demand]:
        if self.order == "given":
            return [as_drawn(self, instance, draws, start, end)]
        rows, weights = super().support(instance)
        weights = weights[start:end] if self._is_by_round else weights
        return [Demand(start, end, self, instance, rows, weights)]
