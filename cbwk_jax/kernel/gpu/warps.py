"""What a GPU's two layouts share: the function for one thread, its arithmetic, and its memory.

A block is one warp. The function is `thread(block, thread, near, *pointers)`. `near` is the block's
shared memory, and what does not fit there goes to `far`, in global memory. The pointers are to the
number of runs, to each of `reads`, to each of `writes`, and to `far`.

Instructions that only a GPU has are called as `@gpu.*`. `launch.py` defines them for a card, and
the tests define them for a CPU.
"""

from __future__ import annotations

import math

from cbwk_jax.kernel.graph import Node, literal
from cbwk_jax.kernel.planning.plan import SMALL, Buffer, Plan, lifetimes, rounded_up
from cbwk_jax.kernel.rendering.ir import Value, Writer, i64
from cbwk_jax.kernel.rendering.memory import Index, Registers
from cbwk_jax.kernel.rendering.render import Renderer, StoredArray
from cbwk_jax.kernel.rendering.strided import Strided

WARP = 32
WORD, WIDEST_LOAD = 4, 16  # bytes: a bank of shared memory, and the alignment of XLA's arrays
MOST_NEAR_BYTES = 99 * 1024  # for a block, which every card from Ampere on allows
BLOCK, THREAD, NEAR = Value("%block", "i64"), Value("%thread", "i64"), Value("%near", "ptr")
_EXACT = {"fma": "fma", "max": "maximum", "min": "minimum"}  # as LLVM names them


class _GpuWriter(Writer):
    """Uses exact intrinsics, since LLVM could otherwise round differently in each layout."""

    def apply(self, op: str, kind: str, *args: Value) -> Value:
        if kind != "f" or op not in _EXACT:
            return super().apply(op, kind, *args)
        element = args[0].element
        suffix = "f32" if element == "float" else "f64"
        return self.call(f"llvm.{_EXACT[op]}.{suffix}", element, 0, *args)


def _busy_buffers(plan: Plan) -> list[Buffer]:
    """The buffers that deserve fast memory, the busiest first. Other inputs are used in place."""

    def is_worth_a_copy(x: Node) -> bool:
        return x in plan.varying and plan.buffers[x].traffic > 4 * x.size > 4 * SMALL

    idle = {plan.buffers[x] for x in plan.inputs if not is_worth_a_copy(x)}
    busy = (b for b in dict.fromkeys(plan.buffers.values()) if b.holder.size and b not in idle)
    return sorted(busy, key=lambda buffer: -buffer.traffic / buffer.holder.size)


class InWarps(Renderer):
    """Each run has `group` threads. Each block needs `near_bytes` and `far_bytes` of memory."""

    plain_tile = 16

    def __init__(self, plan: Plan, group: int, accumulators: int) -> None:
        super().__init__(plan, 0, accumulators, _GpuWriter())
        self.group, self.far_bytes = group, 0
        used = [x for x in plan.inputs if x.size]
        self.reads = [x for x in used if x not in plan.written]
        self.writes = [x for x in used if x in plan.written]
        self._busy, self._lives = _busy_buffers(plan), lifetimes(plan)
        self._place_in_warp = self.w.apply("div", "u", THREAD, i64(group))

    def render(self) -> None:
        """Write the IR to `source`. Only then is `far_bytes` known."""
        w, arrays = self.w, [*self.reads, *self.writes]
        first_run = w.apply("mul", "i", BLOCK, i64(WARP // self.group))
        run = w.apply("add", "i", first_run, self._place_in_warp)
        n_runs = w.do("load i32, ptr %n_runs", "i32")
        self._unknown_zero = w.apply("lshr", "u", n_runs, Value("31", "i32"))
        with w.only_if(w.apply("lt", "i", run, w.cast("zext", n_runs, "i64"))):
            rows = {x: self._open(x, Value(f"%array{i}", "ptr"), run) for i, x in enumerate(arrays)}
            self._run(self.plan.main)
            for x in self.writes:
                if self._memory(x) is not rows[x]:
                    self._move(x, self._memory(x), rows[x])
        pointers = ["near", "n_runs", *(f"array{i}" for i in range(len(arrays))), "far"]
        arguments = ", ".join([str(BLOCK), str(THREAD), *(f"ptr %{name}" for name in pointers)])
        text = w.function("@thread", arguments, "alwaysinline convergent")
        self.source = text.replace("%far_bytes", str(self.far_bytes))

    # Memory

    def _is_copied(self, buffer: Buffer) -> bool:
        """Whether the kernel works on a copy of this input."""
        raise NotImplementedError

    def _move(self, x: Node, source: StoredArray, target: StoredArray) -> None:
        """Copy between an input and its working copy, in either direction."""
        raise NotImplementedError

    def _near_layout(self, buffers: list[Buffer]) -> tuple[dict[Buffer, int], int]:
        """Where each buffer would start in shared memory, and the bytes that a warp would need."""
        raise NotImplementedError

    def _fill_near(self, buffers: list[Buffer]) -> None:
        """Put as many of these buffers in shared memory as fit, the earlier ones first."""
        chosen = buffers
        if self._near_layout(buffers)[1] > MOST_NEAR_BYTES:
            chosen = []
            for buffer in buffers:
                if self._near_layout([*chosen, buffer])[1] <= MOST_NEAR_BYTES:
                    chosen.append(buffer)
        self._near, self.near_bytes = self._near_layout(chosen)

    def _moved(self, pointer: Value, count: Value, size: Value | int, start: int = 0) -> Value:
        """pointer + count · size + start, in bytes."""
        by = self.w.apply("mul", "i", count, i64(size) if isinstance(size, int) else size)
        for step in (by, i64(start)):
            pointer = self.w.pure(f"getelementptr i8, {pointer}, {step}", "ptr", 0, pointer, step)
        return pointer

    def _far(self, n_bytes: int) -> Value:
        """Allocate in the block's part of `far`. `render` fills in that part's size at the end."""
        start = self.far_bytes
        self.far_bytes += rounded_up(n_bytes, WARP * WORD)
        return self._moved(Value("%far", "ptr"), BLOCK, Value("%far_bytes", "i64"), start)

    def _table(self, base: Value, x: Node) -> Strided:
        return Strided(base, x.dtype, x.shape, x.dtype.itemsize, WIDEST_LOAD, is_constant=True)

    def _open(self, x: Node, array: Value, run: Value) -> Strided:
        """Return this run's row of an input, and set up the place where it is worked on."""
        row, buffer = self._table(array, x), self.plan.buffers[x]
        if x in self.plan.varying:
            row.base = self._moved(array, run, x.size * x.dtype.itemsize)
            row.alignment = math.gcd(WIDEST_LOAD, x.size * x.dtype.itemsize)
        row.is_constant = x not in self.plan.written
        if self._is_copied(buffer):
            self._move(x, row, self._memory(x))
        elif row.is_constant and x.size <= SMALL:
            self.homes[buffer] = Registers(row.load(self.w, [*map(Index, range(x.size))]), x.shape)
        else:
            self.homes[buffer] = row
        return row

    # Arithmetic

    def _map(self, x: Node, *args: Value) -> Value:
        """Division and the square root of float32 take the card's fast instructions."""
        if x.detail not in ("div", "sqrt") or args[0].element != "float":
            return super()._map(x, *args)
        operand = args[-1] if literal(x.args[-1]) is not None else self._opaque(args[-1])
        if x.detail == "sqrt":
            return self._approximate("sqrt", operand)
        if literal(x.args[0]) == 1:
            return self._approximate("reciprocal", operand)
        return self._approximate("divide", args[0], operand)

    def _approximate(self, name: str, *args: Value) -> Value:
        text = f"call float @gpu.{name}({', '.join(map(str, args))})"
        return self.w.pure(text, "float", 0, *args)

    def _opaque(self, x: Value) -> Value:
        """The same number, hidden from constant folding.

        Unrolling may reveal a constant to `ptxas` in only one layout, and `ptxas` need not round
        its root or reciprocal as the card does.
        """
        bits = self.w.apply("or", "u", self.w.cast("bitcast", x, "i32"), self._unknown_zero)
        return self.w.cast("bitcast", bits, "float")
