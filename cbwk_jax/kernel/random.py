"""`jax.random`'s default generator, Threefry. A key is one uint64, with its first word below.

Only the cipher is here. Seeding, splitting and the distributions are JAX's own code, traced.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from cbwk_jax.kernel import arrays
from cbwk_jax.kernel import graph as g
from cbwk_jax.kernel.graph import Node, Shape

KEY = "key<fry>"
_ROTATIONS = ((13, 15, 26, 6), (17, 29, 16, 24))


def wrap(words: Node, *, impl: Any = None) -> Node:
    low, high = arrays.unstack(g.convert(words, np.uint64), axis=len(words.shape) - 1)
    return low | g.apply("shl", high, 32)


def unwrap(key: Node) -> Node:
    halves = (g.convert(half, np.uint32) for half in (key, g.apply("lshr", key, 32)))
    return arrays.stack(*halves, axis=len(key.shape))


def counters(*, shape: Shape) -> list[Node]:
    """The high and the low word of each element's place."""
    places = g.reshape(g.iota((math.prod(shape),), 0), shape)
    return [g.full(shape, 0, np.uint32), g.convert(places, np.uint32)]


def threefry(key0: Node, key1: Node, left: Node, right: Node) -> list[Node]:
    """Threefry-2x32 with 20 rounds (Salmon et al. 2011)."""
    keys = key0, key1, key0 ^ key1 ^ 0x1BD11BDA
    left, right = left + key0, right + key1
    for group in range(5):
        for shift in _ROTATIONS[group % 2]:
            left = left + right
            right = (g.apply("shl", right, shift) | g.apply("lshr", right, 32 - shift)) ^ left
        left, right = left + keys[(group + 1) % 3], right + keys[(group + 2) % 3] + (group + 1)
    return [left, right]
