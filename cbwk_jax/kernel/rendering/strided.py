"""An array that scalar code reads and writes, an element at a time."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from cbwk_jax.kernel.rendering.ir import Value, Writer, element_type, i64
from cbwk_jax.kernel.rendering.memory import Index


@dataclass
class Strided:
    """An array in memory whose elements are `stride` bytes apart."""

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
        """An element's pointer and alignment, with which LLVM can merge neighbouring loads."""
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
