"""The target for one run on a CPU: scalar code on the arrays where they lie.

The function is `work(addresses, n, scratch)`, as for lanes.
"""

from __future__ import annotations

from cbwk_jax.kernel.graph import Node
from cbwk_jax.kernel.ir import Value, Writer
from cbwk_jax.kernel.plan import Plan, lifetimes, overlaid
from cbwk_jax.kernel.render import Renderer
from cbwk_jax.kernel.threads import Strided

_LINE = 64  # bytes


class Alone(Renderer):
    plain_tile = 8

    def __init__(self, plan: Plan) -> None:
        super().__init__(plan, 0, 16, Writer())
        lives, inputs = lifetimes(plan), {plan.buffers[x] for x in plan.inputs}
        sizes = {
            buffer: -(-buffer.holder.size * buffer.holder.dtype.itemsize // _LINE) * _LINE
            for buffer in lives
            if buffer not in inputs
        }
        self.starts = overlaid(sizes, lives)
        self.scratch_bytes = max((self.starts[b] + size for b, size in sizes.items()), default=0)

    def module(self) -> str:
        """The arrays are arguments of an inner function, where they can be declared apart."""
        names = [f"%array{i}" for i in range(len(self.plan.inputs))]
        for x, name in zip(self.plan.inputs, names, strict=True):
            self.homes[self.plan.buffers[x]] = self._table(Value(name, "ptr"), x)
        self._run(self.plan.main)
        arguments = ", ".join(f"ptr noalias {name}" for name in [*names, "%scratch"])
        loads = (
            f"{x}.at = getelementptr ptr, ptr %addresses, i64 {i}\n{x} = load ptr, ptr {x}.at"
            for i, x in enumerate(names)
        )
        head = "define internal void @work(ptr %addresses, i64 %n, ptr %scratch) {"
        call = f"call void @alone({arguments})"
        return "\n".join([self.w.function("@alone", arguments), head, *loads, call, "ret void\n}"])

    def _allocate(self, x: Node) -> Strided:
        start = self.starts[self.plan.buffers[x]]
        return self._table(
            self.w.do(f"getelementptr i8, ptr %scratch, i64 {start}", "ptr", level=0), x
        )

    def _table(self, base: Value, x: Node) -> Strided:
        return Strided(base, x.dtype, x.shape, x.dtype.itemsize, x.dtype.itemsize)
