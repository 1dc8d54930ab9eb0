"""Reading and writing at computed positions. Every position is clamped before it is used."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from cbwk_jax.kernel import graph as g
from cbwk_jax.kernel.graph import INT, Axis, Node, Shape, Unsupported
from cbwk_jax.kernel.lowering.maths import clamp

# For one axis of an array: the result's axis that runs along it, and the window's start.
Window = tuple[int | None, Node | None]


def _place(x: Node, shape: Shape, windows: Sequence[Window]) -> tuple[list[Axis], list[Node], Node]:
    """Axes and offsets that are clamped to lie inside `x`, and a mask of where they already did."""
    axes, offsets, inside = [], [], g.const(True)
    for n, (follows, start) in zip(x.shape, windows, strict=True):
        if start is None:
            axes.append(Axis(follows=follows))
            continue
        reach = n - (1 if follows is None else shape[follows])
        start = g.convert(start, INT) if start.dtype.itemsize < 4 else start
        offset = clamp(0, start, reach)
        inside &= g.apply("eq", offset, start)
        if (known := g.literal(offset)) is not None or not reach:
            axes.append(Axis(int(known or 0), follows))
        else:
            axes.append(Axis(0, follows, 1, reach))
            offsets.append(g.convert(offset, INT))
    return axes, offsets, inside


def direct_view(x: Node) -> Node | None:
    """A duplicate of a view of an input, which reads the input itself and not a copy; or None."""
    if x.kind == "input":
        return x
    source = direct_view(x.args[0]) if x.kind in ("view", "reshape") else None
    if source is None:
        return None
    if source.kind == "input":  # an identity view, so that the views of it are new nodes
        source = g.node("view", source.shape, source.dtype, (source,), g.same_axes(source))
    return g.node(x.kind, x.shape, x.dtype, (source, *x.args[1:]), x.detail)


def read(x: Node, shape: Shape, windows: Sequence[Window], fill: Any = None) -> Node:
    if not x.size:
        return g.full(shape, fill or 0, x.dtype)
    axes, offsets, inside = _place(x, shape, windows)
    # Part of a table's row is contiguous in the table, but strided in the lanes' copy of the row.
    if offsets and 2 * np.prod(shape) <= x.size:
        x = direct_view(x) or x
    found = g.view(x, shape, axes, offsets)
    return found if fill is None else g.where(inside, found, fill)


def write(x: Node, values: Node, windows: Sequence[Window], op: str | None, drop: bool) -> Node:
    g.check_arithmetic(op, x.dtype)
    if not values.size or not x.size:
        return x
    axes, offsets, inside = _place(x, values.shape, windows)
    args = (x, values, inside if drop else g.const(True), *offsets)
    return g.node("update", x.shape, x.dtype, args, (tuple(axes), op))


def row(x: Node, i: Node) -> Node:
    """x[i]."""
    return read(x, x.shape[1:], [(None, i), *((a, None) for a in range(len(x.shape) - 1))])


def set_row(x: Node, i: Node, values: Node) -> Node:
    windows = [(None, i), *((a, None) for a in range(len(values.shape)))]
    return write(x, values, windows, None, drop=False)


def dynamic_slice(x: Node, *starts: Node, slice_sizes: Shape) -> Node:
    return read(x, slice_sizes, list(enumerate(starts)))


def dynamic_update_slice(x: Node, values: Node, *starts: Node) -> Node:
    return write(x, values, list(enumerate(starts)), None, drop=False)


def _windows(
    x: Node, indices: Node, shape: Shape, numbers: Sequence[Sequence[int]]
) -> list[Window]:
    """The windows for XLA's dimension numbers, which have the same form for gather and scatter."""
    window_axes, collapsed, indexed, batched, batched_indices = map(list, numbers)
    batch_axes = [i for i in range(len(shape)) if i not in window_axes]
    starts = {
        axis: g.view(indices, shape, [*(Axis(follows=i) for i in batch_axes), Axis(column)])
        for column, axis in enumerate(indexed)
    }
    sliced = [axis for axis in range(len(x.shape)) if axis not in collapsed + batched]
    follows = dict(zip(sliced, window_axes, strict=True))
    follows |= {axis: batch_axes[i] for axis, i in zip(batched, batched_indices, strict=True)}
    return [(follows.get(axis), starts.get(axis)) for axis in range(len(x.shape))]


def _mode(mode: Any) -> str:
    if mode.name not in ("CLIP", "FILL_OR_DROP", "PROMISE_IN_BOUNDS"):
        raise Unsupported(f"mode={mode.name}")
    return mode.name


def gather(
    x: Node,
    indices: Node,
    *,
    dimension_numbers: Any,
    slice_sizes: Shape,
    mode: Any,
    fill_value: Any,
) -> Node:
    window_axes, collapsed, _, batched, _ = dimension_numbers
    sizes = (n for axis, n in enumerate(slice_sizes) if axis not in (*collapsed, *batched))
    batch, rank = iter(indices.shape), len(window_axes) + len(indices.shape) - 1
    shape = tuple(next(sizes if i in window_axes else batch) for i in range(rank))
    fill = fill_value if _mode(mode) == "FILL_OR_DROP" else None
    return read(x, shape, _windows(x, indices, shape, dimension_numbers), fill)


def scatter(
    op: str | None,
    *args: Node,
    dimension_numbers: Any,
    mode: Any,
    update_jaxpr: Any,
    update_consts: Any,
) -> Node:
    x, indices, values = args
    if op is None and update_jaxpr and update_jaxpr.outvars[0] is not update_jaxpr.invars[1]:
        raise Unsupported("it does not apply a function at indices")
    op = "or" if op == "add" and x.dtype == bool else op
    windows = _windows(x, indices, values.shape, dimension_numbers)
    return write(x, values, windows, op, drop=_mode(mode) != "CLIP")
