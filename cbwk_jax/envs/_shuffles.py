"""Place t of a random order of n rows, worked out from a key so that no order is stored."""

from __future__ import annotations

import math

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

_FEW_ROWS, _FEISTEL_STEPS = 4096, 4
_SWAPS = 24


def _folded(word: Array) -> Array:
    return word ^ (word >> 16)


def _multiplied(word: Array) -> Array:
    word = word * np.uint32(0x85EBCA6B)
    return (word ^ (word >> 13)) * np.uint32(0xC2B2AE35)


def _mixed(word: Array) -> Array:
    """MurmurHash3's finaliser, in which each bit moves all others."""
    return _folded(_multiplied(_folded(word)))


def shuffled_row(t: Array, n: int, key: Array) -> Array:
    """By swap-or-not (Hoang, Morris and Rogaway 2012).

    Each step pairs all places off, and a coin for each pair swaps it.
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
    """By a Feistel network on a grid just larger than n, again until the place is a row (Black and
    Rogaway 2002). That takes a tenth of the steps, but mixes too little among few rows."""
    if n < _FEW_ROWS:
        return shuffled_row(t, n, key)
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
