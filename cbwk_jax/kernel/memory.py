"""Positions in arrays, and the ways that an array's elements are laid out."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from cbwk_jax.kernel.ir import Value, Writer, constant, element_type, i64, vector_type

_CHUNK = 16  # bytes within which every target shuffles cheaply


class Term(NamedTuple):
    """factor · value, where 0 ≤ value ≤ reach. The value is an i64, or an i32 for each lane."""

    value: Value
    reach: int
    factor: int = 1


@dataclass(frozen=True)
class Index:
    """A sum that stays symbolic, so that neighbours share an address and bounds are known."""

    start: int = 0
    terms: tuple[Term, ...] = ()

    def __add__(self, other: Index | int) -> Index:
        if isinstance(other, Index):
            return Index(self.start + other.start, self.terms + other.terms)
        return Index(self.start + other, self.terms)

    def __mul__(self, n: int) -> Index:
        return Index(self.start * n, tuple(Term(v, r, f * n) for v, r, f in self.terms))

    def bounds(self) -> tuple[int, int]:
        ends = [term.reach * term.factor for term in self.terms]
        return self.start + sum(min(x, 0) for x in ends), self.start + sum(max(x, 0) for x in ends)

    def value(self, w: Writer) -> Value:
        """As an i32."""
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


def flat(index: Sequence[Index], shape: Sequence[int]) -> Index:
    total = Index()
    for i, n in zip(index, shape, strict=True):
        total = total * n + i
    return total


@dataclass
class Registers:
    values: Sequence[Value]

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
    """One array for all lanes, lanes `interleaved` element by element, or a base for each lane."""

    bases: Sequence[Value]
    dtype: np.dtype
    lanes: int
    interleaved: bool = False

    @property
    def element(self) -> str:
        return "i8" if self.dtype.kind == "b" else element_type(self.dtype)

    def _advance(self, w: Writer, pointer: Value, by: Value, stride: int) -> Value:
        if by.name == "0":
            return pointer
        text = f"getelementptr [{stride} x {self.element}], {pointer}, {by}"
        return w.pure(text, "ptr", 0, pointer, by)

    def _pointers(self, w: Writer, place: Index) -> list[Value]:
        """One pointer if the lanes are together, and else one for each."""
        stride, pointers = self.lanes if self.interleaved else 1, list(self.bases)
        if own := tuple(term for term in place.terms if term.value.width):
            offsets, pointers = Index(0, own).value(w), pointers * (self.lanes // len(pointers))
            for i, pointer in enumerate(pointers):
                pointer = self._advance(w, pointer, i64(i * self.interleaved), 1)
                how = "zext" if all(term.factor > 0 for term in own) else "sext"
                pointers[i] = self._advance(
                    w, pointer, w.cast(how, w.lane(offsets, i), "i64"), stride
                )
        offset = None
        for value, _, factor in sorted(place.terms, key=lambda term: term.value.level):
            if not value.width:
                term = w.apply("mul", "i", value, i64(factor))
                offset = w.apply("add", "i", offset, term) if offset else term
        for by in (offset or i64(0), i64(place.start)):
            pointers = [self._advance(w, pointer, by, stride) for pointer in pointers]
        return pointers

    def _read(self, w: Writer, pointer: Value, width: int) -> Value:
        text = f"load {vector_type(self.element, width)}, {pointer}, align {self.dtype.itemsize}"
        return w.do(text, self.element, width)

    def load(self, w: Writer, places: Sequence[Index]) -> list[Value]:
        found: dict[Index, Value] = {}
        wanted, run = set(places), _CHUNK // self.dtype.itemsize
        in_chunks = not self.interleaved and run <= 4 and self.lanes % run == 0
        for place in sorted(dict.fromkeys(places), key=lambda place: place.start):
            if place in found:
                continue
            pointers, neighbours = self._pointers(w, place), [place + i for i in range(run)]
            if len(pointers) == 1:
                found[place] = self._read(w, pointers[0], self.lanes * self.interleaved)
            elif in_chunks and wanted.issuperset(neighbours):
                chunks = [self._read(w, pointer, run) for pointer in pointers]
                found.update(zip(neighbours, _transposed(w, chunks), strict=True))
            else:
                found[place] = w.pack([self._read(w, pointer, 0) for pointer in pointers])
        if self.dtype.kind == "b":
            return [w.apply("ne", "u", found[place], Value("0", "i8")) for place in places]
        return [found[place] for place in places]

    def store(self, w: Writer, place: Index, value: Value) -> None:
        pointers, value = self._pointers(w, place), w.cast("zext", value, self.element)
        if len(pointers) == 1:
            parts = [w.spread(value, self.lanes * self.interleaved)]
        else:
            parts = [w.lane(value, i) for i in range(self.lanes)]
        for part, pointer in zip(parts, pointers, strict=True):
            w.do(f"store {part}, {pointer}, align {self.dtype.itemsize}")


def _transposed(w: Writer, chunks: list[Value]) -> list[Value]:
    """From a few neighbouring elements for each lane, to a vector of lanes for each element."""
    run, lanes = chunks[0].width, len(chunks)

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

    rows = [joined(chunks[i::run]) for i in range(run)]
    for _ in range(run // 2):
        rows = [
            zipped(rows[i], rows[i + run // 2], half) for i in range(run // 2) for half in (0, 1)
        ]
    return rows
