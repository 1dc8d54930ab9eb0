"""Recomputing the row that a program picks from a computed array, such as the chosen arm's.

A fused loop then need not store all rows until the pick is known. The row goes through the same
operations in the same order, so its bits are the same.
"""

from __future__ import annotations

from dataclasses import replace

from cbwk_jax.kernel import graph as g
from cbwk_jax.kernel.graph import Axis, Body, Graph, Node
from cbwk_jax.kernel.lowering.indexing import direct_view
from cbwk_jax.kernel.lowering.maths import clamp
from cbwk_jax.kernel.planning.fusion import axis_in

_FEWEST_ROWS = 4  # with fewer rows, storing them is cheaper
_DEEPEST = 60  # the longest chain of operations to recompute, since that is recursive


def with_picks_recomputed(graph: Graph) -> Graph:
    """A rewritten copy of the graph. The original is still needed for the other targets."""
    new, nodes = Graph(), dict[Node, Node]()
    bodies = {graph.main: new.main}
    with new.building():
        for x in graph.nodes:
            body = bodies.setdefault(x.body, Body(x.body.depth))
            detail = bodies[x.detail] if x.kind == "loop" else x.detail
            twin = replace(x, args=tuple(nodes[arg] for arg in x.args), detail=detail, body=body)
            nodes[x] = _from_its_row(twin) if _is_a_pick(twin) else twin
            new.nodes.append(nodes[x])
    for old, body in bodies.items():
        body.starts, body.ends = [nodes[x] for x in old.starts], [nodes[x] for x in old.ends]
    return new


def _is_a_pick(x: Node) -> bool:
    """Whether `x` reads one row, at a computed position, of an array made in the same loop."""
    if x.kind != "view" or len(x.args) != 2 or x.args[1].shape or x.args[0].body is not x.body:
        return False
    lengths = zip(x.args[0].shape, x.detail, strict=True)
    return any(n >= _FEWEST_ROWS and axis.reach == n - 1 for n, axis in lengths)


def _from_its_row(pick: Node) -> Node:
    source, at = pick.args
    axis = next(i for i, own in enumerate(pick.detail) if own.reach is not None)
    axes = tuple(Axis() if i == axis else own for i, own in enumerate(pick.detail))
    return replace(pick, args=(_RowBuilder(pick.body).of(source, axis, at, 0),), detail=axes)


class _RowBuilder:
    """Builds the slice of an array at position `at` from the matching slices of its arguments.

    An array from outside the loop `body` is computed only once, so it is read and not recomputed.
    """

    def __init__(self, body: Body) -> None:
        self._body, self._made = body, dict[tuple[Node, int, Node], Node]()

    def of(self, x: Node, axis: int, at: Node, depth: int) -> Node:
        if (x, axis, at) not in self._made:
            may_repeat = x.body is self._body and depth < _DEEPEST and _goes_by_rows(x, axis)
            found = self._computed(x, axis, at, depth + 1) if may_repeat else _read(x, axis, at)
            self._made[x, axis, at] = found
        return self._made[x, axis, at]

    def _computed(self, x: Node, axis: int, at: Node, depth: int) -> Node:
        if x.kind == "concat" and x.detail == axis:
            return self._from_its_piece(x, axis, at, depth)
        axes = (axis_in(x, i, axis) for i in range(len(x.args)))
        pairs = zip(x.args, axes, strict=True)
        args = [arg if own is None else self.of(arg, own, at, depth) for arg, own in pairs]
        shape = g.resized(x.shape, axis, 1)
        if x.kind == "reshape":
            return g.reshape(args[0], shape)
        return g.node(x.kind, shape, x.dtype, args, x.detail)

    def _from_its_piece(self, x: Node, axis: int, at: Node, depth: int) -> Node:
        found, start = None, 0
        for piece in x.args:
            own = self.of(piece, axis, clamp(0, at - start, piece.shape[axis] - 1), depth)
            found = own if found is None else g.where(at < start, found, own)
            start += piece.shape[axis]
        assert found is not None
        return found


def _goes_by_rows(x: Node, axis: int) -> bool:
    """Whether each row of `x` needs only the matching row of each argument, or a shared part."""
    if x.kind == "view" and all(own.follows != axis for own in x.detail):
        return True
    if x.kind in ("view", "reshape"):
        return axis_in(x, 0, axis) is not None
    return x.kind in ("map", "fold", "concat") and x.detail != "copy"


def _read(x: Node, axis: int, at: Node) -> Node:
    reach = x.shape[axis] - 1
    axes = [Axis(0, i, 1, reach if i == axis else None) for i in range(len(x.shape))]
    return g.view(direct_view(x) or x, g.resized(x.shape, axis, 1), axes, [at])
