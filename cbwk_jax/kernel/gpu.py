"""A program as PTX, and launching it from inside `jit` through XLA's custom call."""

from __future__ import annotations

import functools
import re
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from cbwk_jax.kernel.graph import Unsupported
from cbwk_jax.kernel.native import llvm_binding
from cbwk_jax.kernel.plan import Plan
from cbwk_jax.kernel.program import Program
from cbwk_jax.kernel.threads import MOST_NEAR_BYTES, WARP, InThreads

OLDEST_CARD = 8.0  # the driver compiles this PTX for any later one
_ENTRY = """
@near = external addrspace(3) global [0 x i8], align 16
declare i32 @llvm.nvvm.read.ptx.sreg.ctaid.x()
declare i32 @llvm.nvvm.read.ptx.sreg.tid.x()
define ptx_kernel void @play({parameters}) "denormal-fp-math-f32"="preserve-sign" {{
  %block.32 = call i32 @llvm.nvvm.read.ptx.sreg.ctaid.x()
  %thread.32 = call i32 @llvm.nvvm.read.ptx.sreg.tid.x()
  %block = zext i32 %block.32 to i64
  %thread = zext i32 %thread.32 to i64
  %near = addrspacecast ptr addrspace(3) @near to ptr
  call void @thread(i64 %block, i64 %thread, ptr %near, {arguments})
  ret void
}}"""


class GpuKernel:
    """A program with a thread for each run. Arguments that are not `shared` lead with the runs.

    A warp may take `room` bytes of shared memory. With less, more warps run at once.
    """

    def __init__(
        self, program: Program, shared: Sequence[bool], room: int = MOST_NEAR_BYTES
    ) -> None:
        renderer = InThreads(Plan(program.graph, shared, vectors=None), room)
        self.source, self.reads, self.writes = renderer.module(), renderer.reads, renderer.writes
        self.near_bytes, self.far_bytes = renderer.near_bytes, renderer.far_bytes
        self.program, self.shared = program, shared

    def check(self, device: Any) -> None:
        """Raise `Unsupported` unless it can run there."""
        capability = str(getattr(device, "compute_capability", ""))
        if not re.fullmatch(r"\d+\.\d+", capability) or float(capability) < OLDEST_CARD:
            raise Unsupported(
                f"the kernel needs a CPU, or an NVIDIA card of compute capability {OLDEST_CARD} "
                f"or more, and the device is {device.device_kind}"
            )
        if called := re.search(r"declare \w+ @(\w+)\(", self.source):  # the C library's
            raise Unsupported(f"the kernel has no `{called[1]}` on a GPU")

    @property
    def used_parameters(self) -> list[int]:
        """XLA passes all operands, then all results. What is written is among both."""
        n_read, n_written = 1 + len(self.reads), len(self.writes)
        return [*range(n_read), *range(n_read + n_written, n_read + 2 * n_written + 1)]

    @functools.cached_property
    def ptx(self) -> str:
        llvm, used = llvm_binding(), self.used_parameters
        entry = _ENTRY.format(
            parameters=", ".join(f"ptr %p{i}" for i in range(used[-1] + 1)),
            arguments=", ".join(f"ptr %p{i}" for i in used),
        )
        target = llvm.Target.from_triple("nvptx64-nvidia-cuda")
        machine = target.create_target_machine(f"sm_{10 * OLDEST_CARD:.0f}", opt=2)
        module = llvm.parse_assembly(self.source + entry, llvm.create_context())
        module.triple, module.data_layout = target.triple, str(machine.target_data)
        module.verify()
        passes = llvm.create_new_module_pass_manager()
        passes.add_always_inliner_pass()
        passes.add_instruction_combine_pass()
        passes.add_simplify_cfg_pass()
        passes.run(module, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options()))
        return machine.emit_assembly(module)

    def __call__(self, arrays: Sequence[Array]) -> list[Array]:
        """The results, for arguments in the program's order."""
        n_runs = len(arrays[self.shared.index(False)])
        n_blocks = -(-n_runs // WARP)

        def operand(x: Any) -> Array:
            """The code trusts its addresses, so a mistake must stop here."""
            if x.kind == "const":
                return jnp.asarray(np.frombuffer(x.detail, x.dtype))
            shape = x.shape if self.shared[x.detail] else (n_runs, *x.shape)
            if jnp.shape(arrays[x.detail]) != shape:
                raise TypeError(f"argument {x.detail} should have shape {list(shape)}")
            return jnp.asarray(arrays[x.detail], x.dtype)

        operands = [jnp.int32(n_runs), *map(operand, (*self.reads, *self.writes))]
        far = jax.ShapeDtypeStruct((n_blocks, max(self.far_bytes // 4, 1)), np.uint32)
        written = self.launch(operands, far)
        results = list(arrays[: len(self.program.graph.main.ends)])
        for x, array in zip(self.writes, written, strict=True):
            results[x.detail] = array
        return results

    def launch(self, operands: list[Array], far: Any) -> Sequence[Array]:
        """The last operands are overwritten in place, and returned."""
        first = 1 + len(self.reads)
        text = self.ptx.replace("\\", "\\\\").replace('"', '\\"').replace("\n", "\\n")
        launch = f"""{{
            name = "play", kernel_type = "ptx", kernel_data = "{text}",
            grid_x = {far.shape[0]}, grid_y = 1, grid_z = 1,
            block_x = {WARP}, block_y = 1, block_z = 1, shared_mem_bytes = {self.near_bytes}
        }}"""
        call = jax.ffi.ffi_call(
            "__gpu$xla.gpu.ptx",
            [*(jax.ShapeDtypeStruct(x.shape, x.dtype) for x in operands[first:]), far],
            input_output_aliases={first + i: i for i in range(len(self.writes))},
            custom_call_api_version=2,
            legacy_backend_config=launch,
        )
        return call(*operands)[:-1]
