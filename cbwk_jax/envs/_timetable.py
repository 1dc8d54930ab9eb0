"""Tables with ordered rows, demand that changes by round, or arms that are not always available.

A shuffle computes the row of round t from a key, so that no permutation is stored.
"""

from __future__ import annotations

import math

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from cbwk_jax.core.arrays import take
from cbwk_jax.core.draws import Draws
from cbwk_jax.core.protocols.environment import as_drawn
from cbwk_jax.envs._pool import Table
from cbwk_jax.types import Demand, State, component, static

_FEW_ROWS, _FEISTEL_STEPS = 4096, 4
_SWAPS = 24
ORDERS = ("random", "given", "shuffled")


def check_rows_last(order: str, n_rows: int, horizon: int) -> None:
    """Raise if an order that plays no row twice would run out of rows."""
    if order != "random" and horizon > n_rows:
        raise ValueError(
            f"order={order!r} plays no row twice, so horizon must be at most the table's "
            f"{n_rows} rows, got {horizon}"
        )


def _folded(word: Array) -> Array:
    return word ^ (word >> 16)


def _multiplied(word: Array) -> Array:
    word = word * np.uint32(0x85EBCA6B)
    return (word ^ (word >> 13)) * np.uint32(0xC2B2AE35)


def _mixed(word: Array) -> Array:
    """MurmurHash3's finaliser, in which each input bit affects all output bits."""
    return _folded(_multiplied(_folded(word)))


def _shuffled_row(t: Array, n: int, key: Array) -> Array:
    """Element t of a random permutation, by swap-or-not (Hoang, Morris and Rogaway 2012).

    Each step pairs up all places, and a coin flip for each pair decides whether it is swapped.
    """

    def swap(i: Array, place: Array) -> Array:
        own = _mixed(key + i.astype(jnp.uint32) * np.uint32(0x9E3779B9))
        pivot = own % np.uint32(n)
        partner = jnp.where(pivot >= place, pivot, pivot + np.uint32(n)) - place
        coin = _mixed(own ^ jnp.maximum(place, partner)) >> 31
        return jnp.where(coin == 1, partner, place)

    start = jnp.minimum(t, np.uint32(n - 1)) + 0 * key
    return lax.fori_loop(np.int32(0), np.int32(_SWAPS), swap, start).astype(jnp.int32)


def quickly_shuffled_row(t: Array, n: int, key: Array) -> Array:
    """Like `_shuffled_row` in a tenth of the steps, except for few rows, which it would mix poorly.

    A Feistel network permutes a grid just larger than n, and is applied again until the result is
    below n (Black and Rogaway 2002).
    """
    if n < _FEW_ROWS:
        return _shuffled_row(t, n, key)
    width = min(range(math.isqrt(n), math.isqrt(n) // 2, -1), key=lambda width: -n % width)
    sides = np.array([width, -(-n // width)], np.uint32)
    # A side is below 2¹⁶, so of `_mixed(key ^ cell)` only the key needs the first fold.
    keys = [_folded(_mixed(key + np.uint32(i))) for i in range(_FEISTEL_STEPS)]

    def permuted(place: Array) -> Array:
        cell = [place % sides[0], place // sides[0]]
        for i, own in enumerate(keys):
            side = sides[i % 2]
            moved = cell[i % 2] + ((_multiplied(own ^ cell[1 - i % 2]) >> 16) * side >> 16)
            cell[i % 2] = jnp.where(moved >= side, moved - side, moved)
        return cell[1] * sides[0] + cell[0]

    first = permuted(jnp.minimum(t, np.uint32(n - 1)))
    return lax.while_loop(lambda place: place >= n, permuted, first).astype(jnp.int32)


def _first_above(cutoffs: Array, t: Array, word: Array) -> Array:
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
        check_rows_last(self.order, len(self.pool), horizon)
        if self._is_by_round and horizon > (n := len(self.weights)):  # type: ignore[arg-type]
            raise ValueError(f"the table's weights cover {n} rounds, fewer than horizon={horizon}")

    def context(self, instance: State, draws: Draws) -> Array:
        if self.order == "given":
            return jnp.minimum(draws.round, len(self.pool) - 1).astype(jnp.int32)
        if self.order == "shuffled":
            return _shuffled_row(draws.round, len(self.pool), draws.at(0).bits("order"))
        if self.cutoffs is not None and self._is_by_round:
            t = jnp.minimum(draws.round, len(self.cutoffs) - 1).astype(jnp.int32)
            return _first_above(self.cutoffs, t, draws.bits("context") >> 1)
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
