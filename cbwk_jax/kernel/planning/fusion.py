"""Fusing steps into one loop over rows, so that a large array between them is never stored whole.

A round's features are such an array: a few arms' rows stay in the cache for all their products.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass

from cbwk_jax.kernel.graph import Axis, Node

_FEWEST_ROWS, _SMALLEST = 8, 256  # the least rows and elements of an array that is worth fusing


@dataclass(eq=False)
class Fused:
    """A fused loop. `axes` gives each step's row axis. No step outside reads the `local` ones."""

    axes: dict[Node, int]
    local: set[Node]

    @property
    def first(self) -> Node:
        """The step whose rows the loop runs over."""
        return next(iter(self.axes))


def axis_in(x: Node, position: int, axis: int | None) -> int | None:
    """The axis of an argument that has the same index as this axis of `x`, or None."""
    arg = x.args[position]
    if axis is None or not arg.shape:
        return None
    if x.kind == "view" and not position:
        same = [i for i, own in enumerate(x.detail) if own == Axis(follows=axis)]
        return same[0] if same and arg.shape[same[0]] == x.shape[axis] else None
    if x.kind == "reshape":
        return axis if arg.shape[: axis + 1] == x.shape[: axis + 1] else None
    return None if x.kind == "concat" and x.detail == axis else axis


def _reads(x: Node, axis: int | None, kept: Collection[Node]) -> set[tuple[Node, int | None]]:
    """The stored arrays that a step reads, each with its axis that matches the step's `axis`."""
    seen, waiting = set(), [(x, axis)]
    while waiting:
        node, own = waiting.pop()
        for position, arg in enumerate(node.args):
            if (read := (arg, axis_in(node, position, own))) not in seen:
                seen.add(read)
                waiting += [read] * (arg not in kept)
    return {read for read in seen if read[0] in kept}


def _is_computed(x: Node) -> bool:
    """Whether the step overwrites no array. Steps are never moved across one that may."""
    return x.kind not in ("update", "loop") and x.detail != "copy"


def _joining(steps: list[Node], kept: Collection[Node]) -> tuple[dict[Node, int], list[Node]]:
    """The steps that can run row by row with the first, and the steps that need none of those."""
    axes, apart, waiting, n = {steps[0]: 0}, [], set[Node](), steps[0].shape[0]

    def row_axes(x: Node) -> Iterator[int]:
        for axis in (i for i, size in enumerate(x.shape) if size == n):
            is_split = x.kind == "concat" and x.detail == axis
            if not is_split and all(axes.get(y, own) == own for y, own in _reads(x, axis, kept)):
                yield axis

    for x in steps[1:]:
        if not _is_computed(x):
            break
        read = {y for y, _ in _reads(x, None, kept)}
        if read.isdisjoint(axes) and read.isdisjoint(waiting):
            apart.append(x)
        elif read.isdisjoint(waiting) and (axis := next(row_axes(x), None)) is not None:
            axes[x] = axis
        else:
            waiting.add(x)
    return axes, apart


def fuse(
    steps: list[Node], kept: Collection[Node], users: Mapping[Node, set[Node]]
) -> dict[Node, Fused]:
    """Reorder a body's steps so that fused ones are adjacent, and return each fused step's loop."""
    loops: dict[Node, Fused] = {}
    i = -1
    while (i := i + 1) < len(steps):
        x = steps[i]
        is_large = len(x.shape) > 1 and x.shape[0] >= _FEWEST_ROWS and x.size >= _SMALLEST
        if not is_large or not _is_computed(x) or x.kind == "concat":
            continue
        axes, apart = _joining(steps[i:], kept)
        if users[x] <= {*axes}:
            loop = Fused(axes, {y for y in axes if users[y] <= {*axes}})
            end = steps.index([*axes][-1]) + 1
            rank = dict.fromkeys(apart, 0) | dict.fromkeys(axes, 1)
            steps[i:end] = sorted(steps[i:end], key=lambda y: rank.get(y, 2))
            loops |= dict.fromkeys(axes, loop)
            i = steps.index([*axes][-1])
    return loops
