"""From a layout's LLVM IR to PTX, which the driver compiles for the card."""

from __future__ import annotations

from collections.abc import Sequence

from cbwk_jax.kernel.native import llvm_binding

OLDEST_CARD = 8.0  # the driver compiles this PTX for any later one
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


def as_ptx(source: str, used: Sequence[int]) -> str:
    """Its entry is `play`, which passes the parameters at the `used` positions on to `thread`."""
    llvm = llvm_binding()
    entry = _ENTRY.format(
        parameters=", ".join(f"ptr %p{i}" for i in range(used[-1] + 1)),
        arguments=", ".join(f"ptr %p{i}" for i in used),
    )
    target = llvm.Target.from_triple("nvptx64-nvidia-cuda")
    machine = target.create_target_machine(f"sm_{10 * OLDEST_CARD:.0f}", opt=2)
    module = llvm.parse_assembly(source + _ON_A_CARD + entry, llvm.create_context())
    module.triple, module.data_layout = target.triple, str(machine.target_data)
    module.verify()
    passes = llvm.create_new_module_pass_manager()
    passes.add_always_inliner_pass()
    passes.add_sroa_pass()  # this turns unrolled arrays into registers
    passes.add_instruction_combine_pass()
    passes.add_simplify_cfg_pass()
    passes.run(module, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options()))
    return machine.emit_assembly(module)
