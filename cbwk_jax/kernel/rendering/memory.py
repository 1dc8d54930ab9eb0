"""Symbolic indices, and the layouts of arrays in registers and in memory."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from cbwk_jax.kernel.rendering.ir import Value, Writer, constant, element_type, i64, vector_type

_CHUNK = 16  # bytes within which every target shuffles cheaply


class Term(NamedTuple):
    """factor · value, where 0 ≤ value ≤ reach. The value is an i64, or an i32 for each lane."""

    value: Value
    reach: int
    factor: int = 1


@dataclass(frozen=True)
class Index:
    """A symbolic sum of terms, so that neighbours share a base address and bounds are known."""

    start: int = 0
    terms: tuple[Term, ...] = ()

    def __add__(self, other: Index | int) -> Index:
        if isinstance(other, Index):
            return Index(self.start + other.start, self.terms + other.terms)
        return Index(self.start + other, self.terms)

    def __mul__(self, n: int) -> Index:
        return Index(self.start * n, tuple(Term(v, r, f * n) for v, r, f in self.terms))

    @property
    def width(self) -> int:
        """The number of positions if the index is a vector, and 0 if it is a scalar."""
        return max((term.value.width for term in self.terms), default=0)

    def split(self) -> tuple[Index, Index]:
        """The scalar part and the vector part."""
        scalars, vectors = ([t for t in self.terms if bool(t.value.width) == k] for k in (0, 1))
        return Index(self.start, tuple(scalars)), Index(0, tuple(vectors))

    def bounds(self) -> tuple[int, int]:
        ends = [term.reach * term.factor for term in self.terms]
        return self.start + sum(min(x, 0) for x in ends), self.start + sum(max(x, 0) for x in ends)

    def value(self, w: Writer) -> Value:
        """The index computed as an i32."""
        total = constant(self.start, np.int32)
        for value, _, factor in self.terms:
            term = w.apply("mul", "i", w.cast("trunc", value, "i32"), constant(factor, np.int32))
            total = w.apply("add", "i", total, term)
        return total

    def divmod(self, w: Writer, n: int) -> tuple[Index, Index]:
        whole = tuple(Term(v, r, f // n) for v, r, f in self.terms if f % n == 0)
        rest = Index(self.start % n, tuple(term for term in self.terms if term.factor % n))
        low, high = rest.bounds()
        if low >= 0 and high < n:
            return Index(self.start // n, whole), rest
        value, by = self.value(w), constant(n, np.int32)
        quotient = computed(w, w.apply("div", "u", value, by), self.bounds()[1] // n)
        return quotient, computed(w, w.apply("rem", "u", value, by), n - 1)


def computed(w: Writer, value: Value, reach: int) -> Index:
    """An index from an i32 that is known to lie from 0 to `reach`."""
    return Index(0, (Term(value if value.width else w.cast("zext", value, "i64"), reach),))


def side_by_side(width: int) -> Index:
    """The vector of indices 0, 1, 2 and so on."""
    counting = Value(f"<{', '.join(f'i32 {i}' for i in range(width))}>", "i32", width)
    return Index(0, (Term(counting, width - 1),))


def flat(index: Sequence[Index], shape: Sequence[int]) -> Index:
    total = Index()
    for i, n in zip(index, shape, strict=True):
        total = total * n + i
    return total


@dataclass
class Registers:
    values: Sequence[Value]
    shape: tuple[int, ...]

    def load(self, w: Writer, places: Sequence[Index]) -> list[Value]:
        found = []
        for place in places:
            low, high = place.bounds()
            value = self.values[low := max(low, 0)]
            for i in range(low + 1, min(high + 1, len(self.values))):
                is_here = w.apply("eq", "i", place.value(w), constant(i, np.int32))
                value = w.select(is_here, self.values[i], value)
            found.append(value)
        return found


@dataclass
class Memory:
    """An array on a CPU. It is shared by all lanes, `interleaved`, or has a base for each lane."""

    bases: Sequence[Value]
    dtype: np.dtype
    lanes: int
    shape: tuple[int, ...]
    interleaved: bool = False
    gathers: bool = False

    @property
    def is_scattered(self) -> bool:
        """Whether each access takes an instruction for each lane."""
        return len(self.bases) > 1

    @property
    def element(self) -> str:
        """The stored type. Interleaved booleans are the i32 masks that comparisons produce."""
        return f"i{8 * self.item_size}" if self.dtype.kind == "b" else element_type(self.dtype)

    @property
    def item_size(self) -> int:
        return item_size(self.dtype, self.interleaved)

    def _advance(self, w: Writer, pointer: Value, by: Value, stride: int) -> Value:
        if by.name == "0":
            return pointer
        text = f"getelementptr [{stride} x {self.element}], {pointer}, {by}"
        return w.pure(text, "ptr", 0, pointer, by)

    def _pointers(self, w: Writer, place: Index) -> list[Value]:
        """One pointer if the lanes' elements are adjacent or shared, and else one for each lane."""
        stride, pointers = self.lanes if self.interleaved else 1, list(self.bases)
        shared, own = place.split()
        if own.terms:
            offsets, pointers = own.value(w), pointers * (self.lanes // len(pointers))
            for i, pointer in enumerate(pointers):
                pointer = self._advance(w, pointer, i64(i * self.interleaved), 1)
                how = "zext" if all(term.factor > 0 for term in own.terms) else "sext"
                by = w.cast(how, w.lane(offsets, i), "i64")
                pointers[i] = self._advance(w, pointer, by, stride)
        offset = None
        for value, _, factor in sorted(shared.terms, key=lambda term: term.value.level):
            term = w.apply("mul", "i", value, i64(factor))
            offset = w.apply("add", "i", offset, term) if offset else term
        for by in (offset or i64(0), i64(place.start)):
            pointers = [self._advance(w, pointer, by, stride) for pointer in pointers]
        return pointers

    def _read(self, w: Writer, pointer: Value, width: int) -> Value:
        text = f"load {vector_type(self.element, width)}, {pointer}, align {self.item_size}"
        return w.do(text, self.element, width)

    def _run_from(self, place: Index, wanted: set[Index]) -> int:
        """How many consecutive wanted elements each lane can read in one load."""
        run = _CHUNK // self.item_size
        if self.interleaved or not run <= 4 <= self.lanes or self.lanes.bit_count() > 1:
            return 1
        lengths = [2 * run, run] if self.lanes == 4 * run else [run]
        lengths += [1] if self._may_gather else [2, 1]
        return next(n for n in lengths if all(place + i in wanted for i in range(n)))

    @property
    def _may_gather(self) -> bool:
        is_near = math.prod(self.shape) * self.lanes < 2**31
        return self.gathers and not self.is_scattered and self.item_size >= 4 and is_near

    def _spread_out(self, w: Writer, place: Index) -> tuple[Value, Value, int]:
        """The arguments of a gather or scatter: a base, each lane's offset, and the alignment."""
        shared, own = place.split()
        offsets = own * self.lanes + side_by_side(self.lanes) if self.interleaved else own
        (base,) = self._pointers(w, shared)
        return base, offsets.value(w), self.item_size

    def load(self, w: Writer, places: Sequence[Index]) -> list[Value]:
        found: dict[Index, Value] = {}
        wanted = set(places)
        for place in sorted(dict.fromkeys(places), key=lambda place: place.start):
            if place in found:
                continue
            if not place.width and not self.is_scattered:
                (pointer,) = self._pointers(w, place)
                found[place] = self._read(w, pointer, self.lanes * self.interleaved)
            elif (run := self._run_from(place, wanted)) > 1:
                chunks = [self._read(w, pointer, run) for pointer in self._pointers(w, place)]
                columns = _transposed(w, chunks, min(run, _CHUNK // self.item_size))
                found.update((place + i, column) for i, column in enumerate(columns))
            elif self._may_gather:
                found[place] = w.gather(self.element, *self._spread_out(w, place))
            else:
                found[place] = w.pack([self._read(w, p, 0) for p in self._pointers(w, place)])
        if self.dtype.kind == "b":
            test, zero = "lt" if self.interleaved else "ne", Value("0", self.element)
            return [w.apply(test, "i", found[place], zero) for place in places]
        return [found[place] for place in places]

    def store(self, w: Writer, place: Index, value: Value) -> None:
        pointers = self._pointers(w, place)
        value = w.cast("sext" if self.interleaved else "zext", value, self.element)
        if len(pointers) == 1:
            parts = [w.spread(value, self.lanes * self.interleaved)]
        else:
            parts = [w.lane(value, i) for i in range(self.lanes)]
        for part, pointer in zip(parts, pointers, strict=True):
            # Volatile, or LLVM turns a select of old and new into a masked store, slow on AMD.
            w.do(f"store volatile {part}, {pointer}, align {self.item_size}")

    def add(self, w: Writer, place: Index, value: Value) -> None:
        pointers, kind = self._pointers(w, place), self.dtype.kind
        if len(pointers) == 1 or not self.interleaved:  # here two lanes may be the same run
            return self.store(w, place, w.apply("add", kind, *self.load(w, [place]), value))
        if self._may_gather:
            total = w.apply("add", kind, *self.load(w, [place]), value)
            return w.scatter(total, *self._spread_out(w, place))
        for i, pointer in enumerate(pointers):
            total = w.apply("add", kind, self._read(w, pointer, 0), w.lane(value, i))
            w.do(f"store {total}, {pointer}, align {self.item_size}")


def padded(shape: tuple[int, ...]) -> tuple[int, ...]:
    """Pad the rows, since with a stride of 32n a column would fall into a few cache sets."""
    return (*shape[:-1], shape[-1] + 2) if len(shape) > 1 and shape[-1] % 32 == 0 else shape


def item_size(dtype: np.dtype, interleaved: bool) -> int:
    return 4 if interleaved and dtype.kind == "b" else dtype.itemsize


def _transposed(w: Writer, chunks: list[Value], run: int) -> list[Value]:
    """Transpose each lane's one or two runs of elements into a vector of lanes for each element."""
    lanes, n_runs = len(chunks), chunks[0].width // run

    def joined(pieces: list[Value]) -> Value:
        if len(pieces) == 1:
            return pieces[0]
        left, right = joined(pieces[: len(pieces) // 2]), joined(pieces[len(pieces) // 2 :])
        return w.shuffle(left, right, range(2 * left.width))

    def zipped(a: Value, b: Value, half: int) -> Value:
        picks = (
            i - i % run + half * run // 2 + i % run // 2 + lanes * (i % 2) for i in range(lanes)
        )
        return w.shuffle(a, b, list(picks))

    def row(i: int, which: int) -> Value:
        own = chunks[i::run]
        if n_runs == 1:
            return joined(own)
        picks = [run * (2 * (j // run) + which) + j % run for j in range(lanes)]
        return w.shuffle(joined(own[:2]), joined(own[2:]), picks)

    columns = []
    for which in range(n_runs):
        rows, half = [row(i, which) for i in range(run)], run // 2
        for _ in range(half):
            rows = [zipped(rows[i], rows[i + half], side) for i in range(half) for side in (0, 1)]
        columns += rows
    return columns


def lane_mover(name: str, dtype: np.dtype, lanes: int, inwards: bool) -> str:
    """The IR of a function that copies between the lanes' own arrays and an interleaved one."""
    w, own, joint = Writer(), f"i{8 * dtype.itemsize}", f"i{8 * item_size(dtype, True)}"
    with w.count(Value("%rows", "i64")) as each_row, w.count(i64(lanes)) as each_lane:
        row, lane = each_row.values[0], each_lane.values[0]
        base = w.do(f"load ptr, {w.do(f'getelementptr ptr, ptr %table, {lane}', 'ptr')}", "ptr")
        with w.count(Value("%n", "i64")) as each_element:
            starts = (w.apply("mul", "i", row, Value(n, "i64")) for n in ("%n", "%pitch"))
            i, j = (w.apply("add", "i", start, each_element.values[0]) for start in starts)
            apart = w.do(f"getelementptr {own}, {base}, {i}", "ptr")
            together = w.do(f"getelementptr [{lanes} x {joint}], ptr %all, {j}, {lane}", "ptr")
            source, target = (apart, together) if inwards else (together, apart)
            old, new = (own, joint) if inwards else (joint, own)
            value = w.do(f"load {old}, {source}", old)
            if dtype.kind == "b":
                value = w.cast("sext" if inwards else "zext", w.cast("trunc", value, "i1"), new)
            w.do(f"store {value}, {target}")
    return w.function(name, "ptr %all, ptr %table, i64 %rows, i64 %n, i64 %pitch")
