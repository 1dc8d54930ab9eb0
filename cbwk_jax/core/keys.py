"""`jax.random`'s keys as arrays of 32-bit words, since NumPy and the kernel have no key type."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from cbwk_jax.core.component import component, static


@component
class KeyWords:
    words: Array
    generator: Any = static()


def is_key(x: Any) -> bool:
    dtype = getattr(x, "dtype", None)
    return dtype is not None and jnp.issubdtype(dtype, jax.dtypes.prng_key)


def _words(key: Any) -> KeyWords:
    if isinstance(key, jax.ShapeDtypeStruct):
        return jax.eval_shape(_words, key)
    return KeyWords(jax.random.key_data(key), jax.random.key_impl(key))


def keys_as_words(tree: Any) -> Any:
    """Replace each key in a pytree of arrays or shapes by its `KeyWords`."""
    return jax.tree.map(lambda x: _words(x) if is_key(x) else x, tree)


def words_as_keys(tree: Any) -> Any:
    def is_words(x: Any) -> bool:
        return isinstance(x, KeyWords)

    def key(x: Any) -> Any:
        return jax.random.wrap_key_data(x.words, impl=x.generator) if is_words(x) else x

    return jax.tree.map(key, tree, is_leaf=is_words)
