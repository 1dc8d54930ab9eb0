"""The target for a GPU: scalar code for one thread, which plays one run.

The function is `thread(block, thread, near, *pointers)`. It uses nothing that only a GPU has, so
the tests also run it on a CPU. A block is one warp. Its threads share no data and never wait for
each other; their arrays are interleaved, so that an access by all of them touches one line.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from cbwk_jax.kernel.graph import Node
from cbwk_jax.kernel.ir import Value, Writer, element_type, i64
from cbwk_jax.kernel.memory import Index, Registers, Store
from cbwk_jax.kernel.plan import SMALL, Buffer, Plan, lifetimes, overlaid
from cbwk_jax.kernel.render import Renderer

WARP = 32
_SLOT = 4  # bytes, a bank's width
MOST_NEAR_BYTES = 99 * 1024  # for a block, which every card from Ampere on allows
_ALIGNMENT = 16  # of XLA's arrays, and of the widest load
_ACCUMULATORS = 96  # of a thread's 255 registers


@dataclass
class Strided:
    """A thread's array, with elements `stride` bytes apart."""

    base: Value
    dtype: np.dtype
    shape: tuple[int, ...]
    stride: int
    alignment: int
    is_constant: bool = False
    is_scattered = False

    @property
    def element(self) -> str:
        return "i8" if self.dtype.kind == "b" else element_type(self.dtype)

    def _at(self, w: Writer, place: Index) -> str:
        """Where the alignment shows that it may, LLVM joins neighbouring loads into one."""
        pointer = self.base
        steps = [(t.value, t.factor) for t in sorted(place.terms, key=lambda t: t.value.level)]
        for count, factor in [*steps, (i64(1), place.start)]:
            if factor:
                by = w.apply("mul", "i", count, i64(factor * self.stride))
                pointer = w.pure(f"getelementptr i8, {pointer}, {by}", "ptr", 0, pointer, by)
        factors = (self.stride * n for n in (place.start, *(factor for _, factor in steps)))
        return f"{pointer}, align {math.gcd(self.alignment, *factors)}"

    def load(self, w: Writer, places: Sequence[Index]) -> list[Value]:
        note = ", !invariant.load !{}" * self.is_constant
        found = [w.do(f"load {self.element}, {self._at(w, i)}{note}", self.element) for i in places]
        return [self._as_value(w, x) for x in found]

    def _as_value(self, w: Writer, stored: Value) -> Value:
        return w.apply("ne", "u", stored, Value("0", "i8")) if self.dtype.kind == "b" else stored

    def store(self, w: Writer, place: Index, value: Value) -> None:
        w.do(f"store {w.cast('zext', value, self.element)}, {self._at(w, place)}")

    def add(self, w: Writer, place: Index, value: Value) -> None:
        self.store(w, place, w.apply("add", self.dtype.kind, *self.load(w, [place]), value))


class _ThreadWriter(Writer):
    def _extreme(self, op: str, kind: str, a: Value, b: Value) -> Value:
        """A GPU has one instruction that lets a NaN win."""
        if (kind, a.element) != ("f", "float"):
            return super()._extreme(op, kind, a, b)
        return self.call(f"llvm.{op}imum.f32", "float", 0, a, b)


def _is_worth_a_copy(plan: Plan, x: Node) -> bool:
    """Inputs lie a run to a row, so there each thread's access touches a line of its own."""
    return x in plan.varying and plan.buffers[x].traffic > 4 * x.size > 4 * SMALL


def places_near(plan: Plan, n_slots: int) -> dict[Buffer, int]:
    """First slots in shared memory, for the busiest buffers. Those never alive together overlap."""
    inputs = {plan.buffers[x]: x for x in plan.inputs}
    lives, placed = lifetimes(plan), dict[Buffer, int]()
    wanted = [
        buffer
        for buffer in lives
        if 0 < buffer.holder.size <= n_slots
        and buffer.holder.dtype.itemsize <= _SLOT
        and (buffer not in inputs or _is_worth_a_copy(plan, inputs[buffer]))
    ]

    def fits(chosen: list[Buffer]) -> dict[Buffer, int] | None:
        starts = overlaid({buffer: buffer.holder.size for buffer in chosen}, lives)
        return starts if all(starts[b] + b.holder.size <= n_slots for b in chosen) else None

    if (everything := fits(wanted)) is not None:
        return everything
    for buffer in sorted(wanted, key=lambda b: -b.traffic / b.holder.size):
        placed = fits([*placed, buffer]) or placed
    return placed


class InThreads(Renderer):
    """What does not fit in shared memory, `near`, goes to the card's own memory, `far`.

    The pointers are to the number of runs, to each of `reads`, to each of `writes`, and to `far`.
    """

    plain_tile = 16

    def __init__(self, plan: Plan, room: int) -> None:
        super().__init__(plan, 0, _ACCUMULATORS, _ThreadWriter())
        used = [x for x in plan.inputs if x.size]
        self.reads = [x for x in used if x not in plan.written]
        self.writes = [x for x in used if x in plan.written]
        self._near, self.far_bytes = places_near(plan, room // (_SLOT * WARP)), 0
        ends = (start + buffer.holder.size for buffer, start in self._near.items())
        self.near_bytes = max(ends, default=0) * _SLOT * WARP

    def module(self) -> str:
        w, arrays = self.w, [*self.reads, *self.writes]
        block, thread = (Value(f"%{name}", "i64") for name in ("block", "thread"))
        run = w.apply("add", "i", w.apply("mul", "i", block, i64(WARP)), thread)
        n_runs = w.cast("zext", w.do("load i32, ptr %n_runs", "i32"), "i64")
        with w.loop([], enter=w.apply("lt", "i", run, n_runs)) as once:
            rows = {x: self._open(x, Value(f"%array{i}", "ptr"), run) for i, x in enumerate(arrays)}
            self._run(self.plan.main)
            for x in self.writes:
                self._move(self._memory(x), rows[x])
            once.again = Value("false", "i1")
        pointers = ["n_runs", *(f"array{i}" for i in range(len(arrays))), "far"]
        arguments = ", ".join(f"ptr %{name}" for name in ["near", *pointers])
        text = w.function("@thread", f"i64 %block, i64 %thread, {arguments}", "alwaysinline")
        return text.replace("%far_bytes", str(self.far_bytes))

    def _moved_by(self, pointer: Value, count: Value, size: Value) -> Value:
        by = self.w.apply("mul", "i", count, size)
        return self.w.pure(f"getelementptr i8, {pointer}, {by}", "ptr", 0, pointer, by)

    def _allocate(self, x: Node) -> Strided:
        slot, buffer = max(x.dtype.itemsize, _SLOT), self.plan.buffers.get(x)
        if buffer in self._near:
            area, start = Value("%near", "ptr"), self._near[buffer] * _SLOT * WARP  # type: ignore[index]
        else:  # `far_bytes` is a block's, and is known only at the end
            start = self.far_bytes
            self.far_bytes += x.size * slot * WARP
            area = self._moved_by(
                Value("%far", "ptr"), Value("%block", "i64"), Value("%far_bytes", "i64")
            )
        own = self._moved_by(area, Value("%thread", "i64"), i64(slot))
        return Strided(self._moved_by(own, i64(1), i64(start)), x.dtype, x.shape, slot * WARP, slot)

    def _table(self, base: Value, x: Node) -> Strided:
        return Strided(base, x.dtype, x.shape, x.dtype.itemsize, _ALIGNMENT, is_constant=True)

    def _open(self, x: Node, array: Value, run: Value) -> Strided:
        """The run's row of an input. It is worked on where it lies, or in a copy."""
        row, buffer, n_bytes = (
            self._table(array, x),
            self.plan.buffers[x],
            x.size * x.dtype.itemsize,
        )
        if x in self.plan.varying:
            row.base = self._moved_by(array, run, i64(n_bytes))
            row.alignment = math.gcd(_ALIGNMENT, n_bytes)
        row.is_constant = x not in self.plan.written
        if _is_worth_a_copy(self.plan, x):
            self._move(row, self._memory(x))
        elif row.is_constant and x.size <= SMALL:
            self.homes[buffer] = Registers(row.load(self.w, [*map(Index, range(x.size))]), x.shape)
        else:
            self.homes[buffer] = row
        return row

    def _move(self, source: Store, target: Store) -> None:
        if source is not target:
            for tile in self._tiles((math.prod(source.shape),), self.plain_tile):
                places = [place for (place,) in tile]
                for place, value in zip(places, source.load(self.w, places), strict=True):
                    target.store(self.w, place, value)
