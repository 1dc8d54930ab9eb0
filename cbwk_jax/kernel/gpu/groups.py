"""The GPU layout with a group of threads for each run, for state that is too large for registers.

The threads divide the elements of each array step among them, between two barriers. One thread
computes each element, so a sum keeps its order. Every thread computes the small steps, so all
threads of a group take the same branches.
"""

from __future__ import annotations

import contextlib
import itertools
import math
from collections.abc import Iterator

import numpy as np

from cbwk_jax.kernel.gpu.warps import NEAR, THREAD, WARP, WIDEST_LOAD, WORD, InWarps
from cbwk_jax.kernel.graph import Node, Shape
from cbwk_jax.kernel.planning.plan import Buffer, Plan, overlaid, rounded_up
from cbwk_jax.kernel.rendering.ir import Value, constant, i64
from cbwk_jax.kernel.rendering.memory import Index, Term, flat
from cbwk_jax.kernel.rendering.render import StoredArray, Tile
from cbwk_jax.kernel.rendering.strided import Strided

_ACCUMULATORS = 32


def _with_odd_rows(shape: Shape) -> Shape:
    """Pad rows to an odd length, so that a column's elements lie in different memory banks."""
    return (*shape[:-1], shape[-1] | 1) if len(shape) > 1 else shape


def _padded_bytes(x: Node) -> int:
    return rounded_up(math.prod(_with_odd_rows(x.shape)) * x.dtype.itemsize, WORD)


def _tile_shape(shape: Shape, room: int, n_threads: int) -> Shape:
    """Among the tiles that divide the shape, the one that gives the busiest thread least work."""

    def work(tile: Shape) -> int:
        n_tiles, loads = math.prod(shape) // math.prod(tile), sum(tile)
        return -(-n_tiles // n_threads) * (math.prod(tile) + 2 * loads + 1)

    divisors = ([k for k in range(1, room + 1) if n % k == 0] for n in shape)
    return min((t for t in itertools.product(*divisors) if math.prod(t) <= room), key=work)


class InGroups(InWarps):
    def __init__(self, plan: Plan, group: int) -> None:
        super().__init__(plan, group, _ACCUMULATORS)
        self._member = self.w.apply("rem", "u", THREAD, i64(group))
        self._fill_near(self._busy)

    # Memory

    @property
    def busy_bytes(self) -> int:
        """The shared memory that a warp would need for all its busy arrays."""
        return self._near_layout(self._busy)[1]

    def _near_layout(self, buffers: list[Buffer]) -> tuple[dict[Buffer, int], int]:
        """Each buffer's offset within a run's part, and the bytes of all the warp's parts.

        Neighbouring runs start `group` banks apart, which avoids most bank conflicts.
        """
        starts, size = overlaid({b: _padded_bytes(b.holder) for b in buffers}, self._lives)
        pitch = size + (self.group * WORD - size) % (WARP * WORD)
        return starts, pitch * (WARP // self.group)

    def _allocate(self, x: Node) -> Strided:
        buffer, item = self.plan.buffers[x], x.dtype.itemsize
        if buffer in self._near:
            pitch = self.near_bytes // (WARP // self.group)
            base = self._moved(NEAR, self._place_in_warp, pitch, self._near[buffer])
            return Strided(base, x.dtype, _with_odd_rows(x.shape), item, item)
        each = rounded_up(x.size * item, WIDEST_LOAD)
        base = self._moved(self._far(each * (WARP // self.group)), self._place_in_warp, each)
        return Strided(base, x.dtype, x.shape, item, item)

    def _is_copied(self, buffer: Buffer) -> bool:
        return buffer in self._near

    def _move(self, x: Node, source: StoredArray, target: StoredArray) -> None:
        for tile in self._independent_tiles(x.shape, 4):
            values = source.load(self.w, [flat(index, source.shape) for index in tile])
            for index, value in zip(tile, values, strict=True):
                target.store(self.w, flat(index, target.shape), value)

    # Sharing a step

    def _barrier(self) -> None:
        """Synchronise only this group, since the warp's other runs may be in other branches."""
        w, first = self.w, self.w.apply("sub", "i", THREAD, self._member)
        members = i64(2**self.group - 1)
        members = members if self.group == WARP else w.apply("shl", "u", members, first)
        w.do(f"call void @gpu.barrier({w.cast('trunc', members, 'i32')})")

    @contextlib.contextmanager
    def _between_barriers(self) -> Iterator[None]:
        self._barrier()  # no thread still reads what this step overwrites
        yield
        self._barrier()  # every thread sees what it wrote

    def _tiles(self, shape: Shape, room: int, is_flat: bool = False) -> Iterator[Tile]:
        with self._between_barriers(), self._own_share(1):  # one thread keeps them in order
            yield from super()._tiles(shape, room, is_flat)

    def _independent_tiles(self, shape: Shape, room: int) -> Iterator[Tile]:
        sizes = _tile_shape(shape, room, self.group)
        counts = tuple(n // size for n, size in zip(shape, sizes, strict=True))
        with self._between_barriers(), self._own_share(math.prod(counts)) as number:
            yield self._tile(number, counts, sizes)

    @contextlib.contextmanager
    def _own_share(self, n: int) -> Iterator[Value]:
        """Loop over this thread's share of the numbers below `n`."""
        w, has_any = self.w, self.w.apply("lt", "u", self._member, i64(n))
        if n <= self.group:
            with w.only_if(has_any):
                yield self._member
            return
        with w.loop([self._member], enter=has_any) as loop:
            yield loop.values[0]
            loop.next = [w.apply("add", "i", loop.values[0], i64(self.group))]
            loop.again = w.apply("lt", "u", loop.next[0], i64(n))

    def _tile(self, number: Value, counts: Shape, sizes: Shape) -> Tile:
        """A tile whose elements are `counts` apart, so that adjacent threads read adjacent ones."""
        w, rest, axes = self.w, self.w.cast("trunc", number, "i32"), list[list[Index]]()
        for count, size in zip(reversed(counts), reversed(sizes), strict=True):
            first = w.cast("zext", w.apply("rem", "u", rest, constant(count, np.int32)), "i64")
            rest = w.apply("div", "u", rest, constant(count, np.int32))
            terms = (Term(first, count - 1),) if count > 1 else ()
            axes.insert(0, [Index(i * count, terms) for i in range(size)])
        return tuple(itertools.product(*axes))
