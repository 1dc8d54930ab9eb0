"""Random draws that depend on (seed, trial, round, stream) alone.

Word i of a stream is the first output word of Threefry-2x32-20 (Salmon et al. 2011) with
key (seed, trial) and counter (round, crc32(stream name) + i). The cipher is written out
here so that no JAX version or setting can change a released stream, and so that it fuses
into one kernel on a CPU. Being counter-based, it gives the same values singly or in bulk.
"""

from __future__ import annotations

import math
import zlib

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from cbwk_jax.core.component import component

STREAM_VERSION = 1
_BEFORE_PLAY = np.uint32(2**32 - 1)
_ROTATIONS = ((13, 15, 26, 6), (17, 29, 16, 24))


@jax.jit
def threefry(key0: Array, key1: Array, counter0: Array, counter1: Array) -> Array:
    """The first output word of Threefry-2x32 with 20 rounds."""
    keys = (key0, key1, key0 ^ key1 ^ np.uint32(0x1BD11BDA))
    left, right = counter0 + key0, counter1 + key1
    for group in range(5):
        for shift in _ROTATIONS[group % 2]:
            left = left + right
            right = ((right << shift) | (right >> (32 - shift))) ^ left
        left = left + keys[(group + 1) % 3]
        right = right + keys[(group + 2) % 3] + np.uint32(group + 1)
    return left


@component
class Draws:
    """The random numbers of one round of one trial.

    Name a stream for each use. The same name gives the same numbers, so two uses in one
    round need two names.
    """

    seed: Array
    trial: Array
    round: Array

    @staticmethod
    def for_trial(seed: Array | int, trial: Array | int) -> Draws:
        """The trial's draws before round 0, from which the instance and first states are made."""
        return Draws(*(jnp.asarray(x, jnp.uint32) for x in (seed, trial, _BEFORE_PLAY)))

    def at(self, round: Array | int) -> Draws:
        """The same trial's draws in another round."""
        return Draws(self.seed, self.trial, jnp.asarray(round, jnp.uint32))

    def bits(self, stream: str, shape: tuple[int, ...] = ()) -> Array:
        """Uniform 32-bit words."""
        index = jnp.arange(math.prod(shape), dtype=jnp.uint32).reshape(shape)
        offset = np.uint32(zlib.crc32(stream.encode()))
        return threefry(self.seed, self.trial, self.round, index + offset)

    def key(self, stream: str) -> Array:
        """A key for `jax.random`. What is drawn from it may change with JAX's version."""
        return jax.random.wrap_key_data(self.bits(stream, (2,)), impl="threefry2x32")

    def uniform(self, stream: str, shape: tuple[int, ...] = ()) -> Array:
        """Uniform on (0, 1), in steps of 2⁻²³."""
        return ((self.bits(stream, shape) >> 9).astype(jnp.int32).astype(float) + 0.5) * 2.0**-23

    def normal(self, stream: str, shape: tuple[int, ...] = ()) -> Array:
        """Standard normal, by inverting `uniform`; the tails end at ±5.3."""
        return math.sqrt(2) * lax.erf_inv(2 * self.uniform(stream, shape) - 1)

    def integers(self, stream: str, n: Array | int, shape: tuple[int, ...] = ()) -> Array:
        """Uniform on 0, ..., n − 1. Each probability has a relative error of at most n/2³²."""
        return (self.bits(stream, shape) % jnp.asarray(n, jnp.uint32)).astype(jnp.int32)
