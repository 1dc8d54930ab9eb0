"""The CPU target for one run at a time, which works on the caller's arrays in place.

A vector holds neighbouring elements of a result. Each is computed as it would be in a lane, so the
bits are the same. The function is `work(addresses, n, scratch)`, as in `lanes.py`.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from cbwk_jax.kernel.cpu.lanes import CACHE_LINE, Vectors
from cbwk_jax.kernel.graph import Node, Shape, resized
from cbwk_jax.kernel.planning.plan import Plan, lifetimes, overlaid, rounded_up
from cbwk_jax.kernel.rendering.ir import Value, Writer, i64, vector_type
from cbwk_jax.kernel.rendering.memory import Index, Memory, side_by_side
from cbwk_jax.kernel.rendering.render import Renderer, Tile
from cbwk_jax.kernel.rendering.strided import Strided

_SHORTEST_VECTOR = 4


@dataclass
class Plain(Strided):
    """An array in NumPy's layout, which can also be accessed at a vector of indices."""

    def _first(self, place: Index) -> Index | None:
        """The first index of a vector of consecutive indices, or None for any other vector."""
        first, across = place.split()
        return first if across == side_by_side(place.width) else None

    def _apart(self, width: int) -> Memory:
        return Memory([self.base], self.dtype, width, self.shape)

    def load(self, w: Writer, places: Sequence[Index]) -> list[Value]:
        found: dict[Index, Value] = {}
        for place in places:
            if not place.width:
                (found[place],) = super().load(w, [place])
            elif (first := self._first(place)) is not None:
                text = f"load {vector_type(self.element, place.width)}, {self._at(w, first)}"
                found[place] = self._as_value(w, w.do(text, self.element, place.width))
        if rest := [place for place in places if place not in found]:
            found.update(zip(rest, self._apart(rest[0].width).load(w, rest), strict=True))
        return [found[place] for place in places]

    def store(self, w: Writer, place: Index, value: Value) -> None:
        first = self._first(place) if place.width else place
        if first is None:
            return self._apart(place.width).store(w, place, value)
        return super().store(w, first, w.spread(value, place.width))


class Alone(Renderer):
    terms_read_together = 4  # so that rows can be read in chunks, and transposed

    def __init__(self, plan: Plan, vectors: Vectors) -> None:
        super().__init__(plan, 0, vectors.accumulators, Writer())
        self.width = vectors.lanes
        lives, inputs = lifetimes(plan), {plan.buffers[x] for x in plan.inputs}
        sizes = {
            buffer: rounded_up(buffer.holder.size * buffer.holder.dtype.itemsize, CACHE_LINE)
            for buffer in lives
            if buffer not in inputs
        }
        self.starts, self.scratch_bytes = overlaid(sizes, lives)

    def module(self) -> str:
        """The module's IR. An inner function takes the arrays, so that they can be `noalias`."""
        names = [f"%array{i}" for i in range(len(self.plan.inputs))]
        for x, name in zip(self.plan.inputs, names, strict=True):
            self.homes[self.plan.buffers[x]] = self._table(Value(name, "ptr"), x)
        self._run(self.plan.main)
        one = self.w.function("@alone", ", ".join(f"ptr noalias {x}" for x in [*names, "%scratch"]))
        w, n = Writer(), Value("%n", "i64")
        with w.count(n) as runs:
            rows = (w.apply("mul", "i", n, i64(i)) for i in range(len(names)))
            places = (w.apply("add", "i", row, runs.values[0]) for row in rows)
            entries = (w.do(f"getelementptr ptr, ptr %addresses, {i}", "ptr") for i in places)
            arrays = "".join(f"{w.do(f'load ptr, {entry}', 'ptr')}, " for entry in entries)
            w.do(f"call void @alone({arrays}ptr %scratch)")
        return f"{one}\n{w.function('@work', 'ptr %addresses, i64 %n, ptr %scratch')}"

    def _allocate(self, x: Node) -> Plain:
        start = self.starts[self.plan.buffers[x]]
        base = self.w.do(f"getelementptr i8, ptr %scratch, i64 {start}", "ptr", level=0)
        return self._table(base, x)

    def _table(self, base: Value, x: Node) -> Plain:
        return Plain(base, x.dtype, x.shape, x.dtype.itemsize, x.dtype.itemsize)

    def _independent_tiles(self, shape: Shape, room: int) -> Iterator[Tile]:
        """Vectorise the last axis that is long enough, with a narrower vector for its remainder."""
        long = [axis for axis, n in enumerate(shape) if n >= _SHORTEST_VECTOR]
        if not long:
            yield from self._tiles(shape, room)
            return
        axis, (whole, rest) = long[-1], divmod(shape[long[-1]], self.width)
        for start, n, width in (0, whole, self.width), (whole * self.width, 1, rest):
            across = (side_by_side(width) if width > 1 else Index()) + start
            for tile in self._tiles(resized(shape, axis, n), room) if n * width else ():
                yield tuple((*i[:axis], i[axis] * width + across, *i[axis + 1 :]) for i in tile)
