"""The GPU layout with one thread for each run, which keeps what it can in registers.

Short loops are unrolled, so that an array's indices are constants and LLVM can give each element a
register. Other arrays are interleaved across the warp, so that an access by all its threads touches
one cache line. The threads share no memory, and never wait for each other.
"""

from __future__ import annotations

import math
from collections.abc import Collection
from dataclasses import dataclass

from cbwk_jax.kernel.gpu.warps import NEAR, THREAD, WARP, WIDEST_LOAD, WORD, InWarps
from cbwk_jax.kernel.graph import Node
from cbwk_jax.kernel.planning.plan import Buffer, Plan, overlaid, rounded_up
from cbwk_jax.kernel.rendering.ir import Writer
from cbwk_jax.kernel.rendering.memory import Index
from cbwk_jax.kernel.rendering.render import StoredArray, unrolled_runs
from cbwk_jax.kernel.rendering.strided import Strided

_ACCUMULATORS, _STATE_REGISTERS = 96, 112  # of a thread's 255
_LARGEST_UNROLLED = 256  # elements of an array


@dataclass
class InChunks(Strided):
    """An array with constant indices, interleaved in 16-byte chunks that one load can read."""

    def _at(self, w: Writer, place: Index) -> str:
        assert not place.terms
        each = WIDEST_LOAD // self.stride
        chunk, within = divmod(place.start, each)
        return super()._at(w, Index(chunk * each * WARP + within))


class InThreads(InWarps):
    """The `unrolled` buffers are those whose every index is a constant."""

    fused_rows, longest_unrolled = 2, 16

    def __init__(self, plan: Plan, unrolled: Collection[Buffer] = ()) -> None:
        super().__init__(plan, 1, _ACCUMULATORS)
        self._unrolled, self._indexed = unrolled, set[Buffer]()
        self._in_registers = self._choose_registers()
        self._fill_near([buffer for buffer in self._busy if buffer not in self._in_registers])

    @classmethod
    def for_plan(cls, plan: Plan) -> InThreads:
        """Render a draft first, to find the buffers whose indices are all constants."""
        (draft := cls(plan)).render()
        fixed = (buffer for buffer in draft._busy if buffer not in draft._indexed)
        return cls(plan, {b for b in fixed if draft._size(b) <= _LARGEST_UNROLLED})

    @property
    def busy_bytes(self) -> int:
        """The peak size of one run's busy arrays, wherever they are stored."""
        return overlaid({buffer: self._bytes(buffer) for buffer in self._busy}, self._lives)[1]

    def _size(self, buffer: Buffer) -> int:
        return math.prod(self._held(buffer.holder))

    def _slot_bytes(self, buffer: Buffer) -> int:
        """The unit of interleaving: the bytes of one thread before those of the next."""
        return WIDEST_LOAD if buffer in self._unrolled else max(buffer.holder.dtype.itemsize, WORD)

    def _bytes(self, buffer: Buffer) -> int:
        if buffer in self._unrolled:
            return rounded_up(self._size(buffer) * buffer.holder.dtype.itemsize, WIDEST_LOAD)
        return self._size(buffer) * self._slot_bytes(buffer)

    def _choose_registers(self) -> set[Buffer]:
        """Every unrolled temporary, and as much of the busiest unrolled loop state as fits."""
        plan, chosen, left = self.plan, set(), _STATE_REGISTERS
        state = {
            buffer
            for x, buffer in plan.buffers.items()
            if x.kind == "carry" or (x.body is plan.main and x in plan.varying)
        }
        for buffer in (buffer for buffer in self._busy if buffer in self._unrolled):
            each = max(buffer.holder.dtype.itemsize // WORD, 1)
            needed = self._size(buffer) * each if buffer in state else 0
            if needed <= left:
                chosen.add(buffer)
                left -= needed
        return chosen

    def _near_layout(self, buffers: list[Buffer]) -> tuple[dict[Buffer, int], int]:
        """Only buffers with the same slot size may overlap.

        Otherwise one thread's bytes would overlap another's, and threads can be at different steps.
        """
        starts, total = dict[Buffer, int](), 0
        for slot in sorted({*map(self._slot_bytes, buffers)}, reverse=True):
            sizes = {b: self._bytes(b) for b in buffers if self._slot_bytes(b) == slot}
            own, size = overlaid(sizes, self._lives)
            starts |= {buffer: total + WARP * start for buffer, start in own.items()}
            total += WARP * size
        return starts, total

    def _allocate(self, x: Node) -> Strided:
        buffer, shape, item = self.plan.buffers[x], self._held(x), x.dtype.itemsize
        if buffer in self._in_registers:
            base = self.w.do(f"alloca [{self._bytes(buffer)} x i8], align {item}", "ptr", level=0)
            return Strided(base, x.dtype, shape, item, item)
        slot = self._slot_bytes(buffer)
        if buffer in self._near:
            base = self._moved(NEAR, THREAD, slot, self._near[buffer])
        else:
            base = self._moved(self._far(WARP * self._bytes(buffer)), THREAD, slot)
        if buffer in self._unrolled:
            return InChunks(base, x.dtype, shape, item, slot)
        return Strided(base, x.dtype, shape, WARP * slot, slot)

    def _place(self, x: Node, index: tuple[Index, ...]) -> Index:
        place = super()._place(x, index)
        if place.terms and x in self.plan.buffers:
            self._indexed.add(self.plan.buffers[x])
        return place

    def _is_copied(self, buffer: Buffer) -> bool:
        """Copy every busy input: with a row for each run, each thread reads another cache line."""
        return buffer in self._busy

    def _move(self, x: Node, source: StoredArray, target: StoredArray) -> None:
        n, size = x.size, self.plain_tile
        for places in unrolled_runs(n, size) if n <= _LARGEST_UNROLLED else self._runs(n, size, []):
            for place, value in zip(places, source.load(self.w, places), strict=True):
                target.store(self.w, place, value)
