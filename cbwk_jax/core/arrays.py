"""Small array operations, in the forms that XLA runs fastest once batched."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Iterable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from cbwk_jax.core.component import component

# In the scan, an unrolled loop beats a reduction up to the first length, and a matrix product up to
# the second.
_SHORT, _THIN = 32, 4


def by_compiler(kernel: Callable[[], Any], xla: Callable[[], Any]) -> Any:
    """Compute one value with the code that suits the compiler: the kernel's, or XLA."""
    return jax.lax.platform_dependent(cbwk_kernel=kernel, default=xla)


def take(table: Array, *index: Array | int) -> Array:
    """`table[index]`, for indices known to be in range. Bounds checks cost more than the read."""
    return jnp.asarray(table).at[index].get(mode="promise_in_bounds", wrap_negative_indices=False)


def counted(counts: Array, index: Array, is_counted: Array) -> Array:
    """Add 1 at this index, if it `is_counted`. In a long array, only that entry is touched."""
    if len(counts) <= 2 * _SHORT:
        return counts + (jnp.arange(len(counts)) == jnp.where(is_counted, index, -1))
    one = is_counted.astype(counts.dtype)  # masking the index instead would stall later reads
    return counts.at[index].add(one, mode="clip", wrap_negative_indices=False)


def total(terms: Iterable[Array]) -> Array:
    """The sum of a few arrays, written out so that it fuses."""
    return functools.reduce(operator.add, terms)


def any_of(flags: Array) -> Array:
    """`flags.any()` over a short vector, written out so that it fuses."""
    return functools.reduce(operator.or_, list(flags))


def first_largest(values: Array) -> Array:
    """`argmax`, but -1 if any value is NaN."""
    if len(values) > _SHORT:
        return jnp.where(jnp.isnan(values.max()), -1, values.argmax()).astype(jnp.int32)
    # Written out, this runs across a batch without branches; `argmax` mispredicts them.
    place, best = jnp.int32(0), values[0]
    for candidate in range(1, len(values)):
        place = jnp.where(values[candidate] > best, candidate, place)
        best = jnp.maximum(best, values[candidate])
    # Ending in a reduction stops XLA from copying the whole loop into each of its users.
    return (jnp.where(jnp.isnan(best), -1, place) - jnp.arange(2, dtype=jnp.int32)).max()


def inner_products(few: Array, many: Array) -> Array:
    """`few @ many.T`."""
    if not 0 < len(few) <= _THIN:
        return few @ many.T
    return by_compiler(lambda: few @ many.T, xla=lambda: jnp.stack([many @ row for row in few]))


def vector_matrix(x: Array, matrix: Array) -> Array:
    """`x @ matrix`. With few columns it is written out, so that it fuses."""
    return (x[..., None] * matrix).sum(axis=-2) if matrix.shape[1] <= _THIN else x @ matrix


def matrix_vector(matrix: Array, x: Array) -> Array:
    """`matrix @ x`. With few columns it is written out, so that it fuses."""
    return (matrix * x).sum(axis=1) if len(x) <= _THIN else matrix @ x


def n_bytes(tree: Any) -> int:
    """The size of a pytree of arrays or shapes."""
    return sum(math.prod(x.shape) * x.dtype.itemsize for x in jax.tree.leaves(tree))


def abstract(tree: Any, axes_dropped: int = 0) -> Any:
    """Shapes and dtypes, without the first `axes_dropped` axes, in the working precision."""
    return jax.tree.map(
        lambda x: jax.ShapeDtypeStruct(jnp.shape(x)[axes_dropped:], jnp.result_type(x)), tree
    )


def select(condition: Array, if_true: Any, if_false: Any) -> Any:
    """`where`, over two pytrees."""
    return jax.tree.map(lambda a, b: jnp.where(condition, a, b), if_true, if_false)


def cast_like(tree: Any, like: Any) -> Any:
    """The leaves of `tree`, in the dtypes of the matching leaves of `like`."""
    return jax.tree.map(lambda x, old: jnp.asarray(x, old.dtype), tree, like)


def if_played(played: Array | bool, new: Any, old: Any) -> Any:
    """`select`, but free of cost if `played` is Python's True, as in a run that never skips."""
    return new if played is True else select(jnp.asarray(played), new, old)


def if_due(work: Callable[[Any], Any], state: Any, round: Array, own: Any, shared: Any) -> Any:
    """Apply `work` if the round is one of `own`. The caller calls this in every `shared` round."""
    if not own:
        return state
    if set(own) == set(shared):
        return work(state)
    return jax.lax.cond(jnp.isin(round, jnp.asarray(sorted(own))), work, lambda x: x, state)


@component
class Sum:
    """A running sum: its rounded `value`, and the `error` that rounding left out."""

    value: Array
    error: Array

    def __add__(self, term: Array) -> Sum:
        """Knuth's two-sum, renormalised, so `value` stays the nearest float to the true sum."""
        rough = self.value + term
        part = rough - self.value
        error = self.error + ((self.value - (rough - part)) + (term - part))
        value = rough + error
        return Sum(value, error - (value - rough))
