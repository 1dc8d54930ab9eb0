"""The compiler's intermediate form: a graph of array nodes for one lane, independent of the target.

Equal expressions share one node, and a node belongs to the innermost loop that it depends on.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

Shape = tuple[int, ...]
BOOL, INT = np.dtype(bool), np.dtype(np.int32)
_COMPARISONS = ("eq", "ne", "lt", "le")
# Integer operations on literals are folded, so that a constant index stays constant.
_FOLDED: dict[str, Any] = {
    "add": np.add, "sub": np.subtract, "max": np.maximum, "min": np.minimum,
    "eq": np.equal, "ne": np.not_equal, "lt": np.less, "le": np.less_equal,
    "and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor,
}  # fmt: skip


class Unsupported(ValueError):
    """The compiler cannot compile this program. The message says why."""


class Refused(Unsupported):
    """The program has an operation or a type that the compiler lacks."""


class KernelFault(Unsupported):
    """The compiler failed on a program that it should support."""


@dataclass(eq=False)
class Body:
    """The program, or one pass of a loop: `ends[i]` replaces `starts[i]`."""

    depth: int
    starts: list[Node] = field(default_factory=list)
    ends: list[Node] = field(default_factory=list)


class Axis(NamedTuple):
    """A position on one axis of an array: start + step · (index on `follows`) + an offset.

    The offset, if any, is an argument of the node, and is known to lie from 0 to `reach`.
    """

    start: int = 0
    follows: int | None = None
    step: int = 1
    reach: int | None = None


@dataclass(eq=False, repr=False)
class Node:
    """An array.

    | kind | args | detail |
    |---|---|---|
    | input, const, iota | | the position; the values; nothing |
    | map | arrays of this shape, or scalars | the operation |
    | view | the source, then offsets | an `Axis` for each axis of the source |
    | reshape, concat | the sources | nothing; the axis |
    | fold | an array, or two to multiply; the last axis is folded | the operation and its start |
    | update | the array, values, a mask, then offsets | as in view, and the combining operation |
    | loop | the first values | its `Body`, whose first value says whether to go on |
    | carry, result | nothing; the loop | the position |
    """

    kind: str
    shape: Shape
    dtype: np.dtype
    args: tuple[Node, ...]
    detail: Any
    body: Body

    __array_ufunc__ = None

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def __add__(self, other: Any) -> Node:
        return apply("add", self, other)

    def __sub__(self, other: Any) -> Node:
        return apply("sub", self, other)

    def __rsub__(self, other: Any) -> Node:
        return apply("sub", other, self)

    def __mul__(self, other: Any) -> Node:
        return apply("mul", self, other)

    def __truediv__(self, other: Any) -> Node:
        return apply("div", self, other)

    def __rtruediv__(self, other: Any) -> Node:
        return apply("div", other, self)

    def __neg__(self) -> Node:
        return apply("neg", self) if self.dtype.kind == "f" else 0 - self

    def __abs__(self) -> Node:
        return apply("abs", self) if self.dtype.kind == "f" else where(self < 0, -self, self)

    def __lt__(self, other: Any) -> Node:
        return apply("lt", self, other)

    def __le__(self, other: Any) -> Node:
        return apply("le", self, other)

    def __gt__(self, other: Any) -> Node:
        return apply("lt", other, self)

    def __ge__(self, other: Any) -> Node:
        return apply("le", other, self)

    def __and__(self, other: Any) -> Node:
        return apply("and", self, other)

    def __or__(self, other: Any) -> Node:
        return apply("or", self, other)

    def __xor__(self, other: Any) -> Node:
        return apply("xor", self, other)

    def __invert__(self) -> Node:
        return self ^ ~np.zeros((), self.dtype)

    __radd__, __rmul__ = __add__, __mul__


class Graph:
    """The `nodes` in program order. Inside `building()`, the functions below add to this graph."""

    def __init__(self) -> None:
        self.nodes: list[Node] = []
        self.known: dict[Any, Node] = {}
        self.main = self.current = Body(0)

    @contextlib.contextmanager
    def building(self) -> Iterator[None]:
        token = _GRAPH.set(self)
        try:
            yield
        finally:
            _GRAPH.reset(token)


_GRAPH: ContextVar[Graph] = ContextVar("graph")


def pinned(kind: str, shape: Shape, dtype: Any, args: Sequence[Node], detail: Any) -> Node:
    """A new node that is never shared with an equal one, nor hoisted out of the current loop."""
    graph = _GRAPH.get()
    graph.nodes.append(Node(kind, shape, np.dtype(dtype), tuple(args), detail, graph.current))
    return graph.nodes[-1]


def node(kind: str, shape: Shape, dtype: Any, args: Sequence[Node], detail: Any = None) -> Node:
    graph, shape = _GRAPH.get(), tuple(map(int, shape))
    if 0 in shape and kind != "const":
        return const(np.zeros(shape, dtype))
    key = (kind, shape, np.dtype(dtype), tuple(args), detail)
    if key not in graph.known:
        made = graph.known[key] = pinned(*key)
        made.body = max((arg.body for arg in args), key=lambda b: b.depth, default=graph.main)
    return graph.known[key]


def const(value: Any, dtype: Any = None) -> Node:
    array = np.asarray(value, dtype)
    return node("const", array.shape, array.dtype, (), array.tobytes())


def literal(x: Node) -> Any:
    """The value of a scalar constant, or None for any other node."""
    return np.frombuffer(x.detail, x.dtype)[0] if x.kind == "const" and not x.shape else None


def full(shape: Shape, value: Any, dtype: Any) -> Node:
    return broadcast(const(value, dtype), shape)


def iota(shape: Shape, axis: int) -> Node:
    return view(node("iota", (shape[axis],), INT, ()), shape, [Axis(follows=axis)])


def _alike(*values: Any) -> list[Node]:
    """The values as nodes. Plain numbers take the dtype of the first node among them."""
    dtype = next(x.dtype for x in values if isinstance(x, Node))
    return [x if isinstance(x, Node) else const(x, dtype) for x in values]


def check_arithmetic(op: str | None, *dtypes: np.dtype) -> None:
    if any(dtype.kind == "c" for dtype in dtypes) and op not in (None, "add", "select", "bitcast"):
        raise Unsupported("it can only move and add complex numbers")


def _map(op: str, dtype: Any, args: Sequence[Node]) -> Node:
    check_arithmetic(op, np.dtype(dtype), args[0].dtype)
    if len(shapes := {x.shape for x in args if x.shape}) < 2:
        return node("map", max(shapes, default=()), dtype, args, op)
    shape = np.broadcast_shapes(*shapes)
    return node("map", shape, dtype, [broadcast(x, shape) if x.shape else x for x in args], op)


def apply(op: str, *values: Any) -> Node:
    """An elementwise operation, with NumPy's broadcasting."""
    args = _alike(*values)
    if op in _FOLDED and args[0].dtype.kind in "biu":
        numbers = [literal(x) for x in args]
        if None not in numbers:
            with np.errstate(over="ignore"):
                return const(_FOLDED[op](*numbers))
    return _map(op, BOOL if op in _COMPARISONS else args[0].dtype, args)


def where(test: Node, if_true: Any, if_false: Any) -> Node:
    a, b = _alike(if_true, if_false)
    if (known := literal(test)) is not None:
        return broadcast(a if known else b, np.broadcast_shapes(a.shape, b.shape))
    return _map("select", a.dtype, (test, a, b))


def convert(x: Node, dtype: Any) -> Node:
    if x.dtype == dtype:
        return x
    if np.dtype(dtype) == BOOL:
        return apply("ne", x, 0)
    if x.dtype.kind in "biu" and (known := literal(x)) is not None:
        return const(known.astype(dtype))
    return _map("convert", dtype, (x,))


def bitcast(x: Node, dtype: Any) -> Node:
    return _map("bitcast", dtype, (x,))


def same_axes(x: Node) -> tuple[Axis, ...]:
    return tuple(Axis(follows=i) for i in range(len(x.shape)))


def view(x: Node, shape: Shape, axes: Sequence[Axis], offsets: Sequence[Node] = ()) -> Node:
    if x.shape == tuple(shape) and tuple(axes) == same_axes(x):
        return x
    return node("view", shape, x.dtype, (x, *offsets), tuple(axes))


def broadcast(x: Node, shape: Shape, places: Sequence[int] | None = None) -> Node:
    """Broadcast `x` to a shape. `places` gives the position of each axis; by default the last."""
    places = range(len(shape) - len(x.shape), len(shape)) if places is None else places
    pairs = zip(x.shape, places, strict=True)
    return view(x, shape, [Axis(follows=i if n == shape[i] else None) for n, i in pairs])


def transpose(x: Node, order: Sequence[int]) -> Node:
    return broadcast(x, tuple(x.shape[i] for i in order), np.argsort(order).tolist())


def reshape(x: Node, shape: Shape) -> Node:
    if x.shape == tuple(shape):
        return x
    if [n for n in x.shape if n != 1] == [n for n in shape if n != 1]:
        places = (i for i, n in enumerate(shape) if n != 1)
        return view(x, shape, [Axis(follows=None if n == 1 else next(places)) for n in x.shape])
    return node("reshape", shape, x.dtype, (x,))


def resized(shape: Shape, axis: int, n: int) -> Shape:
    return (*shape[:axis], n, *shape[axis + 1 :])


def part(x: Node, axis: int, start: int, n: int, step: int = 1) -> Node:
    """A slice of `n` elements along one axis."""
    axes = [Axis(start, i, step) if i == axis else Axis(follows=i) for i in range(len(x.shape))]
    return view(x, resized(x.shape, axis, n), axes)


def concat(pieces: Sequence[Node], axis: int) -> Node:
    shape = resized(pieces[0].shape, axis, sum(x.shape[axis] for x in pieces))
    kept = [x for x in pieces if x.shape[axis]]
    return kept[0] if len(kept) == 1 else node("concat", shape, pieces[0].dtype, kept, axis)


def fold(op: str, start: Any, *factors: Node) -> Node:
    """Combine the elements of the last axis in order. With two factors, add their products."""
    x = factors[0]
    check_arithmetic(op, x.dtype)
    if not x.shape[-1]:
        return full(x.shape[:-1], start, x.dtype)
    return node("fold", x.shape[:-1], x.dtype, factors, (op, start))


def copy(x: Node) -> Node:
    return pinned("map", x.shape, x.dtype, (x,), "copy")


def finish(body: Body, ends: Sequence[Node]) -> None:
    """Set a body's results. Small ones come first, so that large arrays can be updated in place."""
    made = {i: copy(ends[i]) for i in sorted(range(len(ends)), key=lambda i: ends[i].size)}
    body.ends = [made[i] for i in range(len(ends))]


def loop(step: Callable[..., Sequence[Node]], go: Node, values: Sequence[Node]) -> list[Node]:
    """The values after `while go: go, *values = step(*values)`."""
    graph, firsts = _GRAPH.get(), [copy(x) for x in (go, *values)]
    outer = graph.current
    body = graph.current = Body(outer.depth + 1)
    body.starts = [pinned("carry", x.shape, x.dtype, (), i) for i, x in enumerate(firsts)]
    finish(body, step(*body.starts[1:]))
    graph.current = outer
    whole = pinned("loop", (), BOOL, firsts, body)
    return [pinned("result", x.shape, x.dtype, (whole,), i) for i, x in enumerate(firsts)][1:]
