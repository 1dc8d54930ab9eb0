"""The target for a CPU, where each element of a node is a vector of lanes.

The function is `work(addresses, n, scratch)`. The plan's input i is, for lane j, at
`addresses[i·n + j]`.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple

from cbwk_jax.kernel.graph import Node, Shape
from cbwk_jax.kernel.planning.plan import SMALL, Buffer, Plan, lifetimes, overlaid, rounded_up
from cbwk_jax.kernel.rendering.ir import Value, Writer, i64
from cbwk_jax.kernel.rendering.memory import Memory, item_size, lane_mover, padded
from cbwk_jax.kernel.rendering.render import Renderer, Tile

CACHE_LINE = 64  # bytes


class Vectors(NamedTuple):
    """A processor's float32 `lanes` in a vector, and its number of vector `registers`.

    With `gathers`, one gather instruction is faster than a load for each lane. With `masks`,
    comparisons have registers of their own.
    """

    lanes: int
    registers: int
    gathers: bool = False
    masks: bool = False

    @property
    def accumulators(self) -> int:
        """The registers for running totals. The rest hold their factors."""
        return 3 * self.registers // 4


class InLanes(Renderer):
    fused_rows = 5  # they make one tile of a product

    def __init__(self, plan: Plan, vectors: Vectors) -> None:
        super().__init__(plan, vectors.lanes, vectors.accumulators, Writer(not vectors.masks))
        self._gathers = vectors.gathers
        self._inputs = {plan.buffers[x]: x for x in plan.inputs}
        # Buffers reuse each other's memory, which keeps them in the cache.
        lives = lifetimes(plan)
        sizes = {buffer: self._bytes(buffer.holder) for buffer in lives if self._is_staged(buffer)}
        self.starts, self.scratch_bytes = overlaid(sizes, lives)

    def module(self) -> str:
        w = self.w
        with w.count(Value("%n", "i64"), step=self.lanes) as vectors:
            inputs = enumerate(self.plan.inputs)
            staged = {x: self._open_input(x, i, vectors.values[0]) for i, x in inputs}
            self._run(self.plan.main)
            for x in self.plan.written:
                if table := staged[x]:
                    self._move_lanes(x, table, inwards=False)
        return w.function("@work", "ptr %addresses, i64 %n, ptr noalias %scratch")

    def _is_staged(self, buffer: Buffer) -> bool:
        """Whether it is in scratch memory. An input is only if it varies and is small or busy."""
        x = self._inputs.get(buffer)
        if x is None:
            return True
        is_worth_it = x.size <= 16 * SMALL or buffer.traffic > 4 * x.size
        # A staged table of counts can be incremented with one gather and one scatter.
        is_worth_it |= self._gathers and x.dtype.kind == "i" and x.size <= 128 * SMALL
        return x in self.plan.varying and x.size > 0 and is_worth_it

    def _held(self, x: Node) -> Shape:
        return padded(super()._held(x))

    def _tiles_of(self, x: Node, shape: Shape, is_computed: bool) -> Iterator[Tile]:
        """A table's rows are read one cache line at a time."""
        if is_computed and x.kind == "reshape" and x.dtype.itemsize == 4:
            return self._tiles(shape, self.lanes, is_flat=True)
        return super()._tiles_of(x, shape, is_computed)

    def _bytes(self, x: Node) -> int:
        varying = x in self.plan.varying
        each = item_size(x.dtype, varying) * (self.lanes if varying else 1)
        return rounded_up(math.prod(self._held(x)) * each, CACHE_LINE)

    def _allocate(self, x: Node) -> Memory:
        start = self.starts[self.plan.buffers[x]]
        base = self.w.do(f"getelementptr i8, ptr %scratch, i64 {start}", "ptr", level=0)
        is_varying = x in self.plan.varying
        return Memory([base], x.dtype, self.lanes, self._held(x), is_varying, self._gathers)

    def _table(self, base: Value, x: Node) -> Memory:
        return Memory([base], x.dtype, self.lanes, x.shape, gathers=self._gathers)

    def _open_input(self, x: Node, position: int, first_lane: Value) -> Value | None:
        """Locate an input, or copy it to scratch and return the table of its lanes' addresses."""
        w, buffer = self.w, self.plan.buffers[x]
        row = w.apply("mul", "i", Value("%n", "i64"), i64(position))
        table = w.pure(f"getelementptr ptr, ptr %addresses, {row}", "ptr", 0, row)
        if x not in self.plan.varying:
            self.homes[buffer] = self._table(w.do(f"load ptr, {table}", "ptr", level=0), x)
            return None
        table = w.do(f"getelementptr ptr, {table}, {first_lane}", "ptr")
        if self._is_staged(buffer):
            if self.plan.uses[x]:
                self._move_lanes(x, table, inwards=True)
            return table
        entries = (w.do(f"getelementptr ptr, {table}, i64 {i}", "ptr") for i in range(self.lanes))
        bases = [w.do(f"load ptr, {entry}", "ptr") for entry in entries]
        self.homes[buffer] = Memory(bases, x.dtype, self.lanes, x.shape)
        return None

    def _move_lanes(self, x: Node, table: Value, inwards: bool) -> None:
        name = f"@{'in' if inwards else 'out'}.{x.dtype}"
        self.w.globals[lane_mover(name, x.dtype, self.lanes, inwards)] = None
        memory, n = self._memory(x), math.prod(x.shape[-1:])
        assert isinstance(memory, Memory)
        sizes = ", ".join(str(i64(k)) for k in (x.size // n, n, math.prod(memory.shape[-1:])))
        self.w.do(f"call void {name}({memory.bases[0]}, {table}, {sizes})")
