"""`jax.random`'s default generator, Threefry. A key is a uint64, whose low half is word 0.

Only the cipher is written here. Seeding, splitting and the distributions are traced from JAX's
code.
"""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import jax
import numpy as np
from jax.extend.core.primitives import random_bits_p, random_gamma_p
from jax.extend.random import threefry_prng_impl as generator

from cbwk_jax.kernel import graph as g
from cbwk_jax.kernel.graph import Node, Shape
from cbwk_jax.kernel.lowering import whole_arrays

KEY = "key<fry>"
_ROTATIONS = ((13, 15, 26, 6), (17, 29, 16, 24))


def wrap(words: Node, *, impl: Any = None) -> Node:
    low, high = whole_arrays.unstack(g.convert(words, np.uint64), axis=len(words.shape) - 1)
    return low | g.apply("shl", high, 32)


def unwrap(key: Node) -> Node:
    halves = (g.convert(half, np.uint32) for half in (key, g.apply("lshr", key, 32)))
    return whole_arrays.stack(*halves, axis=len(key.shape))


def counters(*, shape: Shape) -> list[Node]:
    """The high and the low word of each element's flat index."""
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


def rules(traced: Callable[..., Any]) -> dict[str, Any]:
    """`traced(function, *nodes, batch=n)` applies a JAX function, mapped over n leading axes."""

    def seed(seeds: Node, *, impl: Any) -> Node:
        return wrap(traced(generator.seed, seeds, batch=len(seeds.shape)))

    def split(key: Node, *, shape: Shape) -> Node:
        return wrap(traced(lambda x: generator.split(x, shape), unwrap(key), batch=len(key.shape)))

    def fold_in(*args: Node) -> Node:
        shape = np.broadcast_shapes(*(x.shape for x in args))
        key, data = (g.broadcast(x, shape) for x in args)
        return wrap(traced(generator.fold_in, unwrap(key), data, batch=len(shape)))

    def bits(key: Node, *, bit_width: int, shape: Shape, num_streams: int = 0) -> Any:
        newer = {"num_streams": num_streams, "out_sharding": None} if num_streams else {}

        def draw(words: Any) -> Any:  # JAX's own class of keys cannot hold traced words
            keys = SimpleNamespace(_impl=generator, _base_array=words, ndim=len(key.shape))
            return random_bits_p.impl(keys, bit_width=bit_width, shape=shape, **newer)

        return traced(draw, unwrap(key), is_wide=bit_width == 64)

    def gamma(key: Node, shapes: Node, *, log_space: bool) -> Node:
        # From jax 0.12, `impl` only calls the primitive.
        home = inspect.getmodule(jax.random.gamma)
        sampler = getattr(home, "_gamma_impl_local", random_gamma_p.impl)

        def draw(words: Any, shapes: Any) -> Any:
            key = jax.random.wrap_key_data(words, impl="threefry2x32")
            return sampler(key, shapes, log_space=log_space)

        return traced(draw, unwrap(key), shapes)

    return {
        **{f"random_{f.__name__}": f for f in (seed, split, fold_in, bits, gamma, wrap, unwrap)},
        "random_clone": lambda key: key,
        "threefry2x32": threefry,
        "iota_2x32_shape": counters,
    }
