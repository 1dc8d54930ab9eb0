"""Compiling a program to PTX in one layout, and launching it from `jit` by XLA's custom call."""

from __future__ import annotations

import functools
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from cbwk_jax.kernel.cache import cached
from cbwk_jax.kernel.cpu.native import llvm_binding
from cbwk_jax.kernel.gpu import layouts
from cbwk_jax.kernel.gpu.warps import WARP, InWarps
from cbwk_jax.kernel.graph import Node, Refused
from cbwk_jax.kernel.program import Program

_OLDEST_CARD = 8.0  # a compute capability; the driver compiles this PTX for any later card
_ON_A_CARD = """
define internal float @gpu.divide(float %x, float %y) alwaysinline {
  %z = call float asm "div.full.ftz.f32 $0, $1, $2;", "=f,f,f"(float %x, float %y) #0
  ret float %z
}
define internal float @gpu.reciprocal(float %x) alwaysinline {
  %z = call float asm "rcp.approx.ftz.f32 $0, $1;", "=f,f"(float %x) #0
  ret float %z
}
define internal float @gpu.sqrt(float %x) alwaysinline {
  %z = call float asm "sqrt.approx.ftz.f32 $0, $1;", "=f,f"(float %x) #0
  ret float %z
}
define internal void @gpu.barrier(i32 %threads) alwaysinline convergent {
  call void asm sideeffect "bar.warp.sync $0;", "r,~{memory}"(i32 %threads) convergent
  ret void
}
attributes #0 = { memory(none) nounwind willreturn }
"""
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


def _as_ptx(rendered: InWarps) -> str:
    """PTX whose entry `play` calls the rendered function `thread`."""
    # XLA passes all operands and then all results, so a written array appears twice.
    n_read, n_written = 1 + len(rendered.reads), len(rendered.writes)
    used = [*range(n_read), *range(n_read + n_written, n_read + 2 * n_written + 1)]
    llvm = llvm_binding()
    entry = _ENTRY.format(
        parameters=", ".join(f"ptr %p{i}" for i in range(used[-1] + 1)),
        arguments=", ".join(f"ptr %p{i}" for i in used),
    )
    target = llvm.Target.from_triple("nvptx64-nvidia-cuda")
    machine = target.create_target_machine(f"sm_{10 * _OLDEST_CARD:.0f}", opt=2)
    module = llvm.parse_assembly(rendered.source + _ON_A_CARD + entry, llvm.create_context())
    module.triple, module.data_layout = target.triple, str(machine.target_data)
    module.verify()
    passes = llvm.create_new_module_pass_manager()
    passes.add_always_inliner_pass()
    passes.add_sroa_pass()  # this turns unrolled arrays into registers
    passes.add_instruction_combine_pass()
    passes.add_simplify_cfg_pass()
    passes.run(module, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options()))
    return machine.emit_assembly(module)


class GpuProgram:
    """A program in every layout, all of which give the same bits.

    An argument that is not `shared` has a leading axis of runs.
    """

    def __init__(self, program: Program, shared: Sequence[bool]) -> None:
        self.program, self.shared = program, tuple(shared)
        self.layouts = {group: GpuKernel(program, self.shared, group) for group in layouts.GROUPS}

    @functools.cached_property
    def _group_for_many_runs(self) -> int:
        return layouts.group_for_many_runs(self.program.graph, self.shared)

    def kernel(self, n_runs: float) -> GpuKernel:
        """The kernel whose layout suits a launch of `n_runs` runs."""
        return self.layouts[self._group_for_many_runs if n_runs >= layouts.MANY_RUNS else WARP]


class GpuKernel:
    """A program with `group` threads for each run."""

    def __init__(self, program: Program, shared: Sequence[bool], group: int) -> None:
        self.program, self.shared, self.group = program, shared, group

    @property
    def layout(self) -> str:
        return f"{'a thread' if self.group == 1 else f'{self.group} threads'} for each run"

    @property
    def key(self) -> tuple[Any, ...]:
        """What its PTX depends on, besides this package."""
        return self.program.hash, self.shared, self.group, llvm_binding().llvm_version_info

    @functools.cached_property
    def rendered(self) -> InWarps:
        found = layouts.renderer_for(self.program.graph, self.shared, self.group)
        found.render()
        return found

    @functools.cached_property
    def ptx(self) -> str:
        return cached(("ptx", *self.key), lambda: _as_ptx(self.rendered).encode()).decode()

    def check(self, device: Any) -> None:
        """Raise `Refused` unless the kernel can run on this device."""
        if compute_capability(device) < _OLDEST_CARD:
            raise Refused(
                f"the kernel needs a CPU, or an NVIDIA card of compute capability {_OLDEST_CARD} "
                f"or more, and the device is {device.device_kind}"
            )
        if called := re.search(r"declare \w+ @(\w+)\(", self.rendered.source):  # a libm function
            raise Refused(f"the kernel has no `{called[1]}` on a GPU")

    def __call__(self, arrays: Sequence[Array]) -> list[Array]:
        """Run the program on arguments in its own order, and return the results."""
        reads, writes = self.rendered.reads, self.rendered.writes
        n_runs = len(arrays[self.shared.index(False)])
        n_blocks = -(-n_runs * self.group // WARP)

        def operand(x: Node) -> Array:
            """An input, validated here because the kernel does not check addresses."""
            if x.kind == "const":
                return jnp.asarray(np.frombuffer(x.detail, x.dtype))
            shape = x.shape if self.shared[x.detail] else (n_runs, *x.shape)
            if jnp.shape(arrays[x.detail]) != shape:
                raise TypeError(f"argument {x.detail} should have shape {list(shape)}")
            return jnp.asarray(arrays[x.detail], x.dtype)

        operands = [jnp.int32(n_runs), *map(operand, (*reads, *writes))]
        far = jax.ShapeDtypeStruct((n_blocks, max(self.rendered.far_bytes // 4, 1)), np.uint32)
        written = self.launch(operands, far)
        results = list(arrays[: len(self.program.graph.main.ends)])
        for x, array in zip(writes, written, strict=True):
            results[x.detail] = array
        return results

    def launch(self, operands: list[Array], far: Any) -> Sequence[Array]:
        """Launch the kernel. It overwrites the last operands in place, and they are returned."""
        first = 1 + len(self.rendered.reads)
        text = self.ptx.replace("\\", "\\\\").replace('"', '\\"').replace("\n", "\\n")
        launch = f"""{{
            name = "play", kernel_type = "ptx", kernel_data = "{text}",
            grid_x = {far.shape[0]}, grid_y = 1, grid_z = 1, block_x = {WARP}, block_y = 1,
            block_z = 1, shared_mem_bytes = {self.rendered.near_bytes}
        }}"""
        call = jax.ffi.ffi_call(
            "__gpu$xla.gpu.ptx",
            [*(jax.ShapeDtypeStruct(x.shape, x.dtype) for x in operands[first:]), far],
            input_output_aliases={first + i: i for i in range(len(operands) - first)},
            custom_call_api_version=2,
            legacy_backend_config=launch,
        )
        return call(*operands)[:-1]


def compute_capability(device: Any) -> float:
    """The card's compute capability, or 0 for a device that is not NVIDIA's."""
    stated = str(getattr(device, "compute_capability", ""))
    return float(stated) if re.fullmatch(r"\d+\.\d+", stated) else 0


def card_and_driver(device: Any) -> tuple[Any, ...]:
    """Identify the card and its driver, whose version ends the name of the loaded libcuda."""
    driver = re.findall(r"\S*/libcuda\.so\S*", Path("/proc/self/maps").read_text())
    return device.device_kind, device.client.platform_version, sorted({*driver})
