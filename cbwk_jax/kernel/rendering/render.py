"""Rendering a plan's steps as loops in LLVM IR. A target supplies the layout and vector width."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from cbwk_jax.kernel.graph import Axis, Body, Node, Shape, literal, resized
from cbwk_jax.kernel.planning.fusion import Fused
from cbwk_jax.kernel.planning.plan import SMALL, Buffer, Plan
from cbwk_jax.kernel.rendering.ir import Value, Writer, constant, element_type, i64
from cbwk_jax.kernel.rendering.memory import Index, Memory, Registers, Term, computed, flat
from cbwk_jax.kernel.rendering.strided import Strided

# Elements that are computed together, so that they share loads and overlap their latencies.
Tile = tuple[tuple[Index, ...], ...]
StoredArray = Memory | Strided


def even_part(n: int, most: int) -> int:
    """A block size of at most `most`, which divides `n` if a size above `most`/2 does."""
    most = max(most, 1)
    return min(n, next((k for k in range(most, most // 2, -1) if n % k == 0), most))


def unrolled_runs(n: int, size: int) -> Iterator[list[Index]]:
    return ([*map(Index, range(n)[first : first + size])] for first in range(0, n, size))


class Renderer:
    """The base of all targets. With `lanes=0`, every value is a scalar.

    `accumulators` is the number of running totals that fit in the registers.
    """

    plain_tile = 4  # elements that are computed together where nothing is summed
    terms_read_together = 1  # a sum's terms per load in a large tile; more would spill registers
    fused_rows = 1  # rows in one pass of a fused loop
    longest_unrolled = 0  # axes up to this length are unrolled, so their indices are constants

    def __init__(self, plan: Plan, lanes: int, accumulators: int, writer: Writer) -> None:
        self.plan, self.lanes, self.accumulators, self.w = plan, lanes, accumulators, writer
        self.homes: dict[Node | Buffer, StoredArray | Registers] = {}

    # Storage

    def _allocate(self, x: Node) -> StoredArray:
        raise NotImplementedError

    def _table(self, base: Value, x: Node) -> StoredArray:
        raise NotImplementedError

    def _held(self, x: Node) -> Shape:
        """The stored shape of `x`. A fused loop's local array holds only one pass's rows."""
        loop = self.plan.fused.get(x)
        if loop and x in loop.local:
            return resized(x.shape, loop.axes[x], self._rows_together(loop))
        return x.shape

    def _place(self, x: Node, index: tuple[Index, ...]) -> Index:
        loop = self.plan.fused.get(x)
        if loop and x in loop.local:
            axis, first = loop.axes[x], self._first_row
            terms = tuple(term for term in index[axis].terms if term not in first.terms)
            index = *index[:axis], Index(index[axis].start - first.start, terms), *index[axis + 1 :]
        return flat(index, self._home(x).shape)

    def _memory(self, x: Node) -> StoredArray:
        home = self._home(x)
        assert not isinstance(home, Registers)
        return home

    def _home(self, x: Node) -> StoredArray | Registers:
        key = self.plan.buffers.get(x, x)
        if key not in self.homes:
            self.homes[key] = self._constant(x) if x.kind == "const" else self._allocate(x)
        return self.homes[key]

    def _constant(self, x: Node) -> StoredArray | Registers:
        if x.size <= SMALL:
            values = [constant(v, x.dtype) for v in np.frombuffer(x.detail, x.dtype)]
            return Registers(values, x.shape)
        name, data = f"@table{len(self.w.globals)}", "\\" + x.detail.hex("\\")
        table = f'{name} = private constant [{len(x.detail)} x i8] c"{data}", align 16'
        self.w.globals[table] = None
        return self._table(Value(name, "ptr"), x)

    # Steps

    def _run(self, body: Body) -> None:
        for x in self.plan.steps[body]:
            if x in self.plan.fused:
                if x is self.plan.fused[x].first:
                    self._run_fused(self.plan.fused[x])
            elif x.kind == "loop":
                self._loop(x)
            elif x not in self.plan.buffers:
                everywhere = itertools.product(*(map(Index, range(n)) for n in x.shape))
                self.homes[x] = Registers(self._compute(x, tuple(everywhere)), x.shape)
            elif x.kind == "update":
                self._update(x)
            elif x.kind == "concat":
                starts = itertools.accumulate((p.shape[x.detail] for p in x.args), initial=0)
                for piece, start in zip(x.args, starts, strict=False):
                    self._copy(piece, x, x.detail, start)
            elif x.detail == "copy" and x not in self.plan.masks:
                self._copy(x.args[0], x)
            else:
                self._fill(x, x, self._compute)
        for start, end in zip(body.starts, body.ends, strict=False):
            if end in self.plan.buffers:
                self._copy(end, start)

    def _rows_together(self, loop: Fused) -> int:
        return even_part(loop.first.shape[0], self.fused_rows)

    def _run_fused(self, loop: Fused) -> None:
        for rows in self._runs_in_a_loop(loop.first.shape[0], self._rows_together(loop), []):
            self._first_row = rows[0]
            for x, axis in loop.axes.items():
                for tile in self._tiles_of(x, resized(x.shape, axis, len(rows)), True):
                    tile = tuple(shifted(index, axis, rows[0]) for index in tile)
                    for index, value in zip(tile, self._compute(x, tile), strict=True):
                        self._memory(x).store(self.w, self._place(x, index), value)

    def _copy(self, source: Node, target: Node, axis: int = 0, start: int = 0) -> None:
        if self.plan.buffers.get(source) is not self.plan.buffers[target]:
            self._fill(source, target, self._read, axis, start)

    def _fill(
        self,
        source: Node,
        target: Node,
        elements: Callable[[Node, Tile], list[Value]],
        axis: int = 0,
        start: int = 0,
    ) -> None:
        memory = self._memory(target)
        is_computed = source is target or source not in self.plan.kept
        tiles = self._tiles_of(source, source.shape, is_computed)
        for tile in self._tiles(source.shape, 1) if memory.is_scattered else tiles:
            for index, value in zip(tile, elements(source, tile), strict=True):
                memory.store(self.w, self._place(target, shifted(index, axis, start)), value)

    def _tiles_of(self, x: Node, shape: Shape, is_computed: bool) -> Iterator[Tile]:
        """The tiles for a step, or for the rows of it that `shape` covers."""
        if folds := self.plan.folds[x] * is_computed:
            return self._independent_tiles(shape, self._room(x) // (1 + (folds > 1)))
        return self._independent_tiles(shape, self.plain_tile)

    def _room(self, x: Node) -> int:
        return self.accumulators // (2 if x.dtype.itemsize == 8 else 1)

    def _independent_tiles(self, shape: Shape, room: int) -> Iterator[Tile]:
        """Tiles for elements that may be computed in any order, and so in parallel."""
        return self._tiles(shape, room)

    def _tiles(self, shape: Shape, room: int, is_flat: bool = False) -> Iterator[Tile]:
        """Cover a shape in order, in tiles of up to `room` elements. It yields inside the loops."""
        sizes = [1] * len(shape)
        for axis in reversed(range(len(shape))):
            # A tile of a product loads least if it is square.
            has_rows = room > 4 and not is_flat and any(n > 1 for n in shape[:axis])
            sizes[axis] = even_part(shape[axis], math.isqrt(room) if has_rows else room)
            room = 1 if is_flat else room // sizes[axis]
        if shape:  # if there are few rows, the last axis gets the unused room
            sizes[-1] = max(sizes[-1], even_part(shape[-1], sizes[-1] * room))

        def cover(axis: int, runs: list[list[Index]]) -> Iterator[Tile]:
            if axis == len(shape):
                yield tuple(itertools.product(*runs))
                return
            for run in self._runs(shape[axis], sizes[axis], []):
                yield from cover(axis + 1, [*runs, run])

        return cover(0, [])

    def _runs(self, n: int, size: int, totals: list[Value]) -> Iterator[list[Index]]:
        """Cover `range(n)` with runs of `size`. The caller may change `totals` as it goes."""
        if n > self.longest_unrolled:
            return self._runs_in_a_loop(n, size, totals)
        return unrolled_runs(n, size)

    def _runs_in_a_loop(self, n: int, size: int, totals: list[Value]) -> Iterator[list[Index]]:
        passes = n // size
        if passes > 1:
            with self.w.count(i64(passes), totals) as loop:
                counter, *totals[:] = loop.values
                yield [Index(i, (Term(counter, passes - 1, size),)) for i in range(size)]
                loop.next = list(totals)
            totals[:] = loop.values[1:]
        else:
            yield [Index(i) for i in range(size)]
        if n % size:
            yield [Index(i) for i in range(passes * size, n)]

    def _update(self, x: Node) -> None:
        (old, new, mask, *offsets), (axes, op), w = x.args, x.detail, self.w
        self._copy(old, x)
        n_places = math.prod(new.shape[axis.follows] for axis in axes if axis.follows is not None)
        may_collide = n_places < new.size or any(offset.shape for offset in offsets)
        tiles = self._tiles if may_collide else self._independent_tiles
        memory = self._memory(x)
        for tile in tiles(new.shape, 4):
            places = self._positions(axes, offsets, tile)
            values, keeps = self._read(new, tile), self._read(mask, tile)
            for index, value, keep in zip(places, values, keeps, strict=True):
                place = self._place(x, index)
                if op == "add":
                    nothing = constant(-0.0 if x.dtype.kind == "f" else 0, x.dtype)
                    memory.add(w, place, value if literal(mask) else w.select(keep, value, nothing))
                    continue
                if op or not literal(mask):
                    (before,) = memory.load(w, [place])
                    value = w.apply(op, x.dtype.kind, before, value) if op else value
                    value = w.select(keep, value, before)
                memory.store(w, place, value)

    def _loop(self, x: Node) -> None:
        w, body = self.w, x.detail
        small = [i for i, first in enumerate(x.args) if 0 < first.size <= SMALL]

        def values_of(nodes: Sequence[Node]) -> list[Value]:
            return [
                w.spread(value, self.lanes * (body.starts[i] in self.plan.varying))
                for i in small
                for value in self.homes[nodes[i]].values  # type: ignore[union-attr]
            ]

        def hand_to(nodes: Sequence[Node | None], values: Sequence[Value]) -> None:
            rest = iter(values)
            for i in small:
                registers = Registers(list(itertools.islice(rest, x.args[i].size)), x.args[i].shape)
                if nodes[i]:
                    self.homes[nodes[i]] = registers  # type: ignore[index]

        firsts = values_of(x.args)
        with w.loop(firsts, enter=w.any(firsts[0])) as loop:
            hand_to(body.starts, loop.values)
            self._run(body)
            loop.next = values_of(body.ends)
            loop.again = w.any(loop.next[0])
        hand_to([self.plan.results.get((x, i)) for i in range(len(x.args))], loop.values)

    # Elements

    def _read(self, x: Node, tile: Tile) -> list[Value]:
        if tile[0] and not x.shape:
            return self._read(x, ((),)) * len(tile)
        home = self._home(x) if x in self.plan.kept else None
        if isinstance(home, Registers):
            return home.load(self.w, [flat(index, home.shape) for index in tile])
        known = self.w.blocks[-1].known
        if (x, tile) not in known:
            distinct = tuple(dict.fromkeys(tile))
            if home:
                values = home.load(self.w, [self._place(x, index) for index in distinct])
            else:
                values = self._compute(x, distinct)
            found = dict(zip(distinct, values, strict=True))
            known[x, tile] = [found[index] for index in tile]
        return known[x, tile]

    def _compute(self, x: Node, tile: Tile) -> list[Value]:
        if x.kind == "map":
            columns = [self._read(arg, tile) for arg in self.plan.args(x)]
            return [self._map(x, *args) for args in zip(*columns, strict=True)]
        if x.kind == "view":
            return self._read(x.args[0], self._positions(x.detail, x.args[1:], tile))
        if x.kind == "reshape":
            return self._read(x.args[0], tuple(self._unravel(x, index) for index in tile))
        if x.kind == "iota":
            return [index[0].value(self.w) for index in tile]
        return self._concat(x, tile) if x.kind == "concat" else self._fold(x, tile)

    def _map(self, x: Node, *args: Value) -> Value:
        if x.detail == "select" or x in self.plan.masks:
            return self.w.select(*args)
        if x.detail == "convert":
            return self.w.convert(args[0], x.args[0].dtype, x.dtype)
        if x.detail in ("bitcast", "copy"):
            return self.w.cast("bitcast", args[0], element_type(x.dtype))
        return self.w.apply(x.detail, x.args[0].dtype.kind, *args)

    def _positions(self, axes: Sequence[Axis], offsets: Sequence[Node], tile: Tile) -> Tile:
        columns, offsets_left = [], iter(offsets)
        for start, follows, step, reach in axes:
            column = [Index(start) if follows is None else i[follows] * step + start for i in tile]
            if reach is not None:
                values = self._read(next(offsets_left), tile)
                column = [
                    i + computed(self.w, v, reach) for i, v in zip(column, values, strict=True)
                ]
            columns.append(column)
        return tuple(zip(*columns, strict=True)) if axes else ((),) * len(tile)

    def _unravel(self, x: Node, index: tuple[Index, ...]) -> tuple[Index, ...]:
        """The index in a reshape's source. Common leading axes keep theirs, as fused loops need."""
        source = x.args[0].shape
        same = next(i for i, n in enumerate(source) if x.shape[i : i + 1] != (n,))
        rest, inner = flat(index[same:], x.shape[same:]), []
        for n in reversed(source[same + 1 :]):
            rest, position = rest.divmod(self.w, n)
            inner.append(position)
        return (*index[:same], rest, *reversed(inner))

    def _concat(self, x: Node, tile: Tile) -> list[Value]:
        w, axis, start = self.w, x.detail, 0
        found: dict[tuple[Index, ...], Value] = {}
        for piece in x.args:
            last, wanted = piece.shape[axis] - 1, {}
            for index in tile:
                position = index[axis] + -start
                low, high = position.bounds()
                if high < 0 or low > last:
                    continue
                if low < 0 or high > last:  # it may be in another piece, and must not overrun
                    clamped = w.apply("min", "u", position.value(w), constant(last, np.int32))
                    position = computed(w, clamped, last)
                wanted[index] = (*index[:axis], position, *index[axis + 1 :])
            values = self._read(piece, tuple(wanted.values())) if wanted else []
            for index, value in zip(wanted, values, strict=True):
                if index in found:
                    is_before = w.apply("lt", "i", index[axis].value(w), constant(start, np.int32))
                    value = w.select(is_before, found[index], value)
                found[index] = value
            start += last + 1
        return [found[index] for index in tile]

    def _fold(self, x: Node, tile: Tile) -> list[Value]:
        """One loop for the whole tile, with a running total in a register for each element."""
        (op, start), n, w = x.detail, x.args[0].shape[-1], self.w
        width = max([self.lanes * (x in self.plan.varying), *(i.width for i in tile[0])])
        totals = [w.spread(constant(start, x.dtype), width)] * len(tile)
        nested = self.plan.folds[x] > 1
        size = even_part(n, self._room(x) // len(tile) if nested else min(48 // len(tile), 8))
        together = size if nested or len(tile) < 4 else self.terms_read_together
        size = min(n, size + -size % self.terms_read_together)
        for run in self._runs(n, size, totals):
            for first in range(0, len(run), together):
                terms = tuple((*index, k) for k in run[first:][:together] for index in tile)
                columns = [self._read(arg, terms) for arg in x.args]
                for i, factors in enumerate(zip(*columns, strict=True)):
                    total, how = totals[i % len(tile)], op if len(factors) == 1 else "fma"
                    totals[i % len(tile)] = w.apply(how, x.dtype.kind, *factors, total)
        return totals


def shifted(index: tuple[Index, ...], axis: int, by: Index | int) -> tuple[Index, ...]:
    return tuple(i + by if a == axis else i for a, i in enumerate(index))
