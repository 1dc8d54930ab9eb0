"""Writing LLVM IR as text. A value is a scalar, or a vector with an element for each lane.

An instruction without side effects is written once, in the outermost loop that has its operands. No
instruction carries a fast-math flag.
"""

from __future__ import annotations

import contextlib
import itertools
import struct
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

# By the operands' kind: float, signed, then unsigned or boolean.
_INSTRUCTIONS = {
    "add": ("fadd", "add", "add"),
    "sub": ("fsub", "sub", "sub"),
    "mul": ("fmul", "mul", "mul"),
    "div": ("fdiv", "sdiv", "udiv"),
    "rem": ("frem", "srem", "urem"),
    "eq": ("fcmp oeq", "icmp eq", "icmp eq"),
    "ne": ("fcmp une", "icmp ne", "icmp ne"),
    "lt": ("fcmp olt", "icmp slt", "icmp ult"),
    "le": ("fcmp ole", "icmp sle", "icmp ule"),
    **{op: (op, op, op) for op in ("and", "or", "xor", "shl", "lshr", "ashr")},
}
_INTRINSICS = {"abs": "fabs", "fma": "fmuladd"}
_INTRINSICS |= {op: op for op in ("sqrt", "floor", "ceil", "rint", "round", "copysign")}


class Value(NamedTuple):
    """`width` is 0 for a scalar. `level` is the depth of the loop that defines it."""

    name: str
    element: str
    width: int = 0
    level: int = 0

    @property
    def type(self) -> str:
        return vector_type(self.element, self.width)

    def __str__(self) -> str:
        return f"{self.type} {self.name}"


def vector_type(element: str, width: int) -> str:
    return f"<{width} x {element}>" if width else element


def element_type(dtype: np.dtype) -> str:
    if dtype.kind == "f":
        return "float" if dtype.itemsize == 4 else "double"
    return "i1" if dtype.kind == "b" else f"i{8 * dtype.itemsize}"


def constant(number: Any, dtype: Any) -> Value:
    dtype = np.dtype(dtype)
    if dtype.kind == "f":  # LLVM spells both kinds of float as the bits of a double
        return Value(f"0x{struct.pack('>d', dtype.type(number)).hex()}", element_type(dtype))
    if dtype.kind == "c":
        number = dtype.type(number).view(np.int64)
    return Value(str(int(number)), element_type(dtype))


def i64(number: int) -> Value:
    return Value(str(number), "i64")


def _suffix(element: str, width: int) -> str:
    return (f"v{width}" if width else "") + {"float": "f32", "double": "f64"}.get(element, element)


@dataclass
class LoopBody:
    """The body of a loop that is being written. `label` names its last basic block so far."""

    label: str
    lines: list[str] = field(default_factory=list)
    known: dict[Any, Any] = field(default_factory=dict)


@dataclass
class Loop:
    """Its `values` change from pass to pass. The body sets `next` and `again`."""

    values: list[Value]
    next: Sequence[Value] = ()
    again: Value | None = None


class Writer:
    """Writes one function. With `wide_flags`, loops carry boolean vectors as i32 masks.

    On a processor without mask registers, LLVM would otherwise pack and unpack them in every pass.
    """

    def __init__(self, wide_flags: bool = False) -> None:
        self._wide_flags = wide_flags
        self.blocks = [LoopBody("entry")]
        self.globals: dict[str, None] = {}
        self._numbers = itertools.count()

    @property
    def level(self) -> int:
        return len(self.blocks) - 1

    def function(self, name: str, arguments: str, attribute: str = "noinline") -> str:
        head = f"define internal void {name}({arguments}) {attribute} {{"
        return "\n".join([*self.globals, head, "entry:", *self.blocks[0].lines, "ret void", "}"])

    def do(self, text: str, element: str = "", width: int = 0, level: int | None = None) -> Value:
        """Append an instruction to the current loop, or to the enclosing loop at `level`."""
        level = self.level if level is None else level
        value = Value(f"%v{next(self._numbers)}", element, width, level)
        self.blocks[level].lines.append(f"{value.name} = {text}" if element else text)
        return value

    def pure(self, text: str, element: str, width: int, *operands: Value) -> Value:
        level = max([x.level for x in operands])
        known = self.blocks[level].known
        if text not in known:
            known[text] = self.do(text, element, width, level)
        return known[text]

    def _carried(self, x: Value) -> Value:
        if not (self._wide_flags and x.width and x.element == "i1"):
            return x
        mask = self.cast("sext", x, "i32")
        return self.pure(f"freeze {mask}", "i32", x.width, mask)  # or LLVM would undo the cast

    def _restored(self, carried: Sequence[Value], like: Sequence[Value]) -> list[Value]:
        return [
            x if x.element == own.element else self.apply("lt", "i", x, constant(0, np.int32))
            for x, own in zip(carried, like, strict=True)
        ]

    @contextlib.contextmanager
    def loop(self, firsts: Sequence[Value], enter: Value | None = None) -> Iterator[Loop]:
        """One or more passes, or none if `enter` is false. Afterwards `values` are final."""
        n, outer, starts = next(self._numbers), self.blocks[-1], list(map(self._carried, firsts))
        self.blocks.append(block := LoopBody(f"loop{n}"))
        phis = [x._replace(name=f"%v{n}.{i}", level=self.level) for i, x in enumerate(starts)]
        yield (loop := Loop(self._restored(phis, firsts)))
        ends = list(map(self._carried, loop.next))
        self.blocks.pop()
        edges = [
            f"phi {a.type} [{a.name}, %{outer.label}], [{b.name}, %{block.label}]"
            for a, b in zip(starts, ends, strict=True)
        ]
        outer.lines += [
            f"br {enter}, label %loop{n}, label %after{n}" if enter else f"br label %loop{n}",
            f"loop{n}:",
            *(f"{x.name} = {edge}" for x, edge in zip(phis, edges, strict=True)),
            *block.lines,
            f"br {loop.again}, label %loop{n}, label %after{n}",
            f"after{n}:",
        ]
        outer.label = f"after{n}"
        if enter:
            lasts = [self.do(e, x.element, x.width) for e, x in zip(edges, starts, strict=True)]
            loop.values = self._restored(lasts, firsts)
        else:
            loop.values = [x._replace(level=min(x.level, self.level)) for x in loop.next]

    @contextlib.contextmanager
    def count(self, n: Value, firsts: Sequence[Value] = (), step: int = 1) -> Iterator[Loop]:
        """A loop whose first value counts from 0 up to `n`. The body sets `next` for the rest."""
        with self.loop([i64(0), *firsts]) as loop:
            yield loop
            after = self.do(f"add nuw nsw {loop.values[0]}, {step}", "i64")
            loop.next = [after, *loop.next]
            loop.again = self.do(f"icmp ult {after}, {n.name}", "i1")

    @contextlib.contextmanager
    def only_if(self, test: Value) -> Iterator[None]:
        with self.loop([], enter=test) as once:
            yield
            once.again = Value("false", "i1")

    def spread(self, x: Value, width: int) -> Value:
        if x.width == width:
            return x
        if x.name[0] not in "%@":
            return Value(f"splat ({x})", x.element, width)
        return self.shuffle(self.pack([x]), None, [0] * width)

    def pack(self, scalars: Sequence[Value]) -> Value:
        packed = Value("poison", scalars[0].element, len(scalars))
        for i, x in enumerate(scalars):
            packed = self.pure(f"insertelement {packed}, {x}, i32 {i}", *packed[1:3], packed, x)
        return packed

    def lane(self, x: Value, i: int) -> Value:
        return self.pure(f"extractelement {x}, i32 {i}", x.element, 0, x) if x.width else x

    def shuffle(self, a: Value, b: Value | None, picks: Sequence[int]) -> Value:
        b, mask = b or a._replace(name="poison"), ", ".join(f"i32 {i}" for i in picks)
        text = f"shufflevector {a}, {b}, <{len(picks)} x i32> <{mask}>"
        return self.pure(text, a.element, len(picks), a, b)

    def cast(self, how: str, x: Value, element: str) -> Value:
        if x.element == element:
            return x
        return self.pure(f"{how} {x} to {vector_type(element, x.width)}", element, x.width, x)

    def call(self, name: str, element: str, width: int, *args: Value) -> Value:
        """Call a function that has no side effects."""
        result, types = vector_type(element, width), ", ".join(x.type for x in args)
        self.globals[f"declare {result} @{name}({types}) memory(none) nounwind willreturn"] = None
        text = f"call {result} @{name}({', '.join(map(str, args))})"
        return self.pure(text, element, width, *args)

    def gather(self, element: str, base: Value, offsets: Value, alignment: int) -> Value:
        width = offsets.width
        places = self.do(f"getelementptr {element}, {base}, {offsets}", "ptr", width)
        name = f"@llvm.masked.gather.{_suffix(element, width)}.v{width}p0"
        mask, result = vector_type("i1", width), vector_type(element, width)
        self.globals[f"declare {result} {name}({places.type}, i32, {mask}, {result})"] = None
        given = f"{places}, i32 {alignment}, {mask} splat (i1 true), {result} poison"
        return self.do(f"call {result} {name}({given})", element, width)

    def scatter(self, values: Value, base: Value, offsets: Value, alignment: int) -> None:
        width, element = offsets.width, values.element
        places = self.do(f"getelementptr {element}, {base}, {offsets}", "ptr", width)
        name = f"@llvm.masked.scatter.{_suffix(element, width)}.v{width}p0"
        mask = vector_type("i1", width)
        self.globals[f"declare void {name}({values.type}, {places.type}, i32, {mask})"] = None
        self.do(f"call void {name}({values}, {places}, i32 {alignment}, {mask} splat (i1 true))")

    def any(self, flags: Value) -> Value:
        name = f"llvm.vector.reduce.or.{_suffix('i1', flags.width)}"
        return self.call(name, "i1", 0, flags) if flags.width else flags

    def select(self, test: Value, a: Value, b: Value) -> Value:
        width = max(test.width, a.width, b.width)
        a, b = self.spread(a, width), self.spread(b, width)
        return self.pure(f"select {test}, {a}, {b}", a.element, width, test, a, b)

    def apply(self, op: str, kind: str, *args: Value) -> Value:
        """One of the graph's operations, on operands of this NumPy kind."""
        if op in ("max", "min"):
            return self._extreme(op, kind, *args)
        width = max([x.width for x in args])
        a, *rest = args = tuple(self.spread(x, width) for x in args)
        if kind == "c":
            return self._add_pairs(*args)
        if op in _INSTRUCTIONS:
            how = _INSTRUCTIONS[op]["fi".find(kind)]
            element = "i1" if "cmp" in how else a.element
            return self.pure(f"{how} {a}, {rest[0].name}", element, width, *args)
        if op == "neg":
            return self.pure(f"fneg {a}", a.element, width, a)
        if op in _INTRINSICS:
            name = f"llvm.{_INTRINSICS[op]}.{_suffix(a.element, width)}"
            return self.call(name, a.element, width, *args)
        name = op + "f" * (a.element == "float")  # call the C library for each lane
        each = [
            self.call(name, a.element, 0, *(self.lane(x, i) for x in args))
            for i in range(width or 1)
        ]
        return self.pack(each) if width else each[0]

    def _add_pairs(self, a: Value, b: Value) -> Value:
        n = 2 * max(a.width, 1)
        parts = (self.pure(f"bitcast {x} to <{n} x float>", "float", n, x) for x in (a, b))
        total = self.apply("add", "f", *parts)
        return self.pure(f"bitcast {total} to {a.type}", a.element, a.width, total)

    def _extreme(self, op: str, kind: str, a: Value, b: Value) -> Value:
        """`max` or `min`, propagating NaN. The operand of the outer loop gets the test for NaN."""
        b, a = sorted((a, b), key=lambda x: x.level)
        beats = self.apply("lt", kind, *((a, b) if op == "max" else (b, a)))
        best = self.select(beats, b, a)
        if kind != "f":
            return best
        bits = "i32" if a.element == "float" else "i64"
        nan = self.spread(self.cast("sext", self.apply("ne", kind, b, b), bits), best.width)
        either = self.apply("or", "u", self.cast("bitcast", best, bits), nan)
        return self.cast("bitcast", either, a.element)

    def _saturated(self, x: Value, old: np.dtype, new: np.dtype) -> Value:
        """Float to integer as in XLA, with NaN as 0. LLVM's intrinsic is not vectorised on x86."""
        least, most = np.iinfo(new).min, np.iinfo(new).max
        low, past = (constant(float(end), old) for end in (least, most + 1))
        inside = self.cast("fptosi" if new.kind == "i" else "fptoui", x, element_type(new))
        outside = self.select(self.apply("le", "f", x, low), constant(least, new), constant(0, new))
        found = self.select(self.apply("lt", "f", low, x), inside, outside)
        return self.select(self.apply("le", "f", past, x), constant(most, new), found)

    def convert(self, x: Value, old: np.dtype, new: np.dtype) -> Value:
        element, wider = element_type(new), new.itemsize > old.itemsize or old.kind == "b"
        if new.kind == "f":
            from_float = "fpext" if wider else "fptrunc"
            return self.cast({"f": from_float, "i": "sitofp"}.get(old.kind, "uitofp"), x, element)
        if old.kind == "f":
            return self._saturated(x, old, new)
        return self.cast(("sext" if old.kind == "i" else "zext") if wider else "trunc", x, element)
