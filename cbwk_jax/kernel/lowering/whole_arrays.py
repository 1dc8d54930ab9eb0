"""Operations on whole arrays: shapes, reductions, products, running totals and sorting."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from cbwk_jax.kernel import graph as g
from cbwk_jax.kernel.graph import INT, Axis, Node, Shape
from cbwk_jax.kernel.lowering.indexing import read, row, set_row
from cbwk_jax.kernel.lowering.maths import is_nan, total_order

# A longer sum is computed in blocks, which loses fewer digits.
_LONGEST_SUM = 256


def strided(x: Node, *, start_indices: Shape, limit_indices: Shape, strides: Shape | None) -> Node:
    bounds = zip(start_indices, limit_indices, strides or [1] * len(x.shape), strict=True)
    runs = [range(*run) for run in bounds]
    axes = [Axis(run.start, i, run.step) for i, run in enumerate(runs)]
    return g.view(x, tuple(map(len, runs)), axes)


def squeeze(x: Node, *, dimensions: Sequence[int]) -> Node:
    return g.reshape(x, tuple(n for i, n in enumerate(x.shape) if i not in dimensions))


def reverse(x: Node, *, dimensions: Sequence[int]) -> Node:
    for axis in dimensions:
        x = g.part(x, axis, x.shape[axis] - 1, x.shape[axis], -1)
    return x


def split(x: Node, *, sizes: Sequence[int], axis: int) -> list[Node]:
    return [g.part(x, axis, int(sum(sizes[:i])), n) for i, n in enumerate(sizes)]


def unstack(x: Node, *, axis: int) -> list[Node]:
    slices = split(x, sizes=[1] * x.shape[axis], axis=axis)
    return [squeeze(one, dimensions=[axis]) for one in slices]


def _with_axis(x: Node, axis: int) -> Node:
    return g.reshape(x, (*x.shape[:axis], 1, *x.shape[axis:]))


def stack(*pieces: Node, axis: int) -> Node:
    return g.concat([_with_axis(x, axis) for x in pieces], axis)


def tile(x: Node, *, reps: Shape) -> Node:
    pairs = list(zip(reps, x.shape, strict=True))
    spread = g.broadcast(x, sum(pairs, ()), range(1, 2 * len(pairs), 2))
    return g.reshape(spread, tuple(map(math.prod, pairs)))


def pad(x: Node, value: Node, *, padding_config: Sequence[tuple[int, int, int]]) -> Node:
    def filler(beside: Node, axis: int, n: int) -> Node:
        return g.broadcast(value, g.resized(beside.shape, axis, max(n, 0)))

    for axis, (before, after, between) in enumerate(padding_config):
        if between and x.shape[axis]:
            spaced, n = _with_axis(x, axis + 1), x.shape[axis] * (between + 1)
            spaced = g.concat([spaced, filler(spaced, axis + 1, between)], axis + 1)
            x = g.part(g.reshape(spaced, g.resized(x.shape, axis, n)), axis, 0, n - between)
        n = before + x.shape[axis] + after
        x = g.concat([filler(x, axis, before), x, filler(x, axis, after)], axis)
        x = g.part(x, axis, max(-before, 0), n)
    return x


def as_last_axis(x: Node, axes: Sequence[int]) -> Node:
    """`x` with these axes merged into one, which comes last."""
    kept = [i for i in range(len(x.shape)) if i not in axes]
    shape = (*(x.shape[i] for i in kept), math.prod(x.shape[i] for i in axes))
    return g.reshape(g.transpose(x, [*kept, *axes]), shape)


def _add_up(*factors: Node) -> Node:
    *rest, n = factors[0].shape
    if n <= _LONGEST_SUM:
        return g.fold("add", 0, *factors)
    width = _LONGEST_SUM // 4
    whole = n - n % width
    blocks = (
        g.reshape(g.part(x, len(rest), 0, whole), (*rest, n // width, width)) for x in factors
    )
    left_over = (g.part(x, len(rest), whole, n - whole) for x in factors)
    return _add_up(_add_up(*blocks)) + _add_up(*left_over)


def neutral(op: str, dtype: np.dtype) -> Any:
    """The identity element of `op`."""
    if dtype.kind in "fc":
        low, high = -math.inf, math.inf
    else:
        low, high = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    return {"mul": 1, "max": low, "min": high, "and": -1 if low else high}.get(op, 0)


def reduce(op: str, x: Node, *, axes: Sequence[int]) -> Node:
    if not axes:
        return x
    if op != "add" or x.dtype.kind != "f":
        return g.fold(op, neutral(op, x.dtype), as_last_axis(x, axes))
    factors = x.args if (x.kind, x.detail) == ("map", "mul") else (x,)
    return _add_up(*(as_last_axis(g.broadcast(factor, x.shape), axes) for factor in factors))


def arg_extreme(op: str, x: Node, *, axes: Sequence[int], index_dtype: Any) -> Node:
    """The index of the first NaN, or else of the first extreme value."""
    x = as_last_axis(x, axes)
    last = len(x.shape) - 1
    extreme = g.broadcast(reduce(op, x, axes=[last]), x.shape, range(last))
    found = g.apply("eq", x, extreme) | is_nan(x)
    places = g.where(found, g.iota(x.shape, last), x.shape[last] - 1)
    return g.convert(reduce("min", places, axes=[last]), index_dtype)


def dot_general(
    x: Node, y: Node, *, dimension_numbers: Any, precision: Any, preferred_element_type: Any
) -> Node:
    if not isinstance(precision, tuple | None):
        raise g.Unsupported(f"it multiplies in the arrays' own precision, not in {precision}")
    summed, batch = dimension_numbers
    free = [
        [i for i in range(len(z.shape)) if i not in (*summed[side], *batch[side])]
        for side, z in enumerate((x, y))
    ]
    # The product's axes: the batch, each side's free ones, then those to sum over.
    groups = [(x, batch[0]), (x, free[0]), (y, free[1]), (x, summed[0])]
    shape = tuple(z.shape[i] for z, axes in groups for i in axes)
    n_batch, first_summed = len(batch[0]), len(shape) - len(summed[0])

    def spread(z: Node, side: int, first_free: int) -> Node:
        runs = [(batch[side], 0), (free[side], first_free), (summed[side], first_summed)]
        places = {axis: first + i for axes, first in runs for i, axis in enumerate(axes)}
        z = g.convert(z, preferred_element_type or x.dtype)
        return g.broadcast(z, shape, [places[axis] for axis in range(len(z.shape))])

    left, right = spread(x, 0, n_batch), spread(y, 1, n_batch + len(free[0]))
    op, product = ("or", left & right) if left.dtype.kind == "b" else ("add", left * right)
    return reduce(op, product, axes=range(first_summed, len(shape)))


def scan(
    step: Callable[..., Sequence[Node]],
    carry: Sequence[Node],
    rows: Sequence[Node],
    stacks: Sequence[Node],
    length: int,
    backwards: bool = False,
) -> list[Node]:
    """`step(*carry, *row)` gives the next carry, then a row for each of `stacks`."""

    def one_pass(count: Node, *values: Node) -> list[Node]:
        i, n = length - 1 - count if backwards else count, len(carry)
        made = step(*values[:n], *(row(x, i) for x in rows))
        filled = (set_row(x, i, new) for x, new in zip(values[n:], made[n:], strict=True))
        return [count + 1 < length, count + 1, *made[:n], *filled]

    return g.loop(one_pass, g.const(length > 0), [g.const(0, INT), *carry, *stacks])[1:]


def cumulative(combine: Callable[..., Node], x: Node, *, axis: int, reverse: bool) -> Node:
    if x.shape[axis] < 2:
        return x
    order = [axis, *(i for i in range(len(x.shape)) if i != axis)]
    rows, n = g.transpose(x, order), x.shape[axis] - 1
    first, rest = g.part(rows, 0, n * reverse, 1), g.part(rows, 0, 1 - reverse, n)
    start, empty = squeeze(first, dimensions=[0]), g.full(rest.shape, 0, x.dtype)
    _, totals = scan(lambda a, b: [combine(a, b)] * 2, [start], [rest], [empty], n, reverse)
    joined = g.concat([totals, first] if reverse else [first, totals], 0)
    return g.transpose(joined, np.argsort(order).tolist())


def _along(x: Node, axis: int, places: Node) -> Node:
    windows = [(None, places) if i == axis else (i, None) for i in range(len(x.shape))]
    return read(x, places.shape, windows)


def _ranking(keys: Sequence[Node], axis: int) -> Node:
    """A stable argsort by a bitonic network, so that all lanes compare the same positions."""
    shape, n = keys[0].shape, keys[0].shape[axis]
    here = g.iota(shape, axis)
    levels = range(1, (n - 1).bit_length() + 1)
    masks = [m for k in levels for m in (2**k - 1, *(2**j for j in reversed(range(k - 1))))]

    def exchange(*values: Node) -> list[Node]:
        *mine, mask = values
        other = g.where((here ^ mask) < n, here ^ mask, here)
        theirs = [_along(x, axis, other) for x in mine]
        ahead = g.const(False)
        for a, b in zip(reversed(mine), reversed(theirs), strict=True):
            ahead = (b < a) | (g.apply("eq", a, b) & ahead)
        return [g.where(ahead ^ (other < here), b, a) for a, b in zip(mine, theirs, strict=True)]

    return scan(exchange, [*keys, here], [g.const(masks, INT)], [], len(masks))[-1]


def sort(*arrays: Node, dimension: int, num_keys: int, is_stable: bool) -> list[Node]:
    def key(x: Node) -> Node:
        if x.dtype.kind != "f":
            return x
        return total_order(g.where(is_nan(x), math.nan, g.where(g.apply("eq", x, 0), 0, x)))

    order = _ranking([key(x) for x in arrays[:num_keys]], dimension)
    return [_along(x, dimension, order) for x in arrays]


def top_k(x: Node, *, k: int, axis: int, is_stable: bool = True) -> list[Node]:
    order = g.part(_ranking([~total_order(x)], axis), axis, 0, k)
    return [_along(x, axis, order), order]
