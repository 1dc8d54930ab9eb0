"""Compiling LLVM IR to machine code, and loading that into this process."""

from __future__ import annotations

import ctypes
import functools
import os
import platform
from collections.abc import Callable
from typing import Any, NamedTuple

from cbwk_jax.kernel.cpu.lanes import Vectors
from cbwk_jax.kernel.graph import Unsupported

# Like XLA, a kernel treats subnormal numbers as 0, whichever thread calls it.
_ENTRY = {
    "x86_64": """
        declare void @llvm.x86.sse.stmxcsr(ptr)
        declare void @llvm.x86.sse.ldmxcsr(ptr)
        define void @entry(ptr %addresses, i64 %n, ptr %scratch) {
          %before = alloca i32
          %during = alloca i32
          call void @llvm.x86.sse.stmxcsr(ptr %before)
          store i32 u0x9FC0, ptr %during
          call void @llvm.x86.sse.ldmxcsr(ptr %during)
          call void @work(ptr %addresses, i64 %n, ptr %scratch)
          call void @llvm.x86.sse.ldmxcsr(ptr %before)
          ret void
        }""",
    "aarch64": """
        declare i64 @llvm.aarch64.get.fpcr()
        declare void @llvm.aarch64.set.fpcr(i64)
        define void @entry(ptr %addresses, i64 %n, ptr %scratch) {
          %before = call i64 @llvm.aarch64.get.fpcr()
          call void @llvm.aarch64.set.fpcr(i64 u0x1000000)
          call void @work(ptr %addresses, i64 %n, ptr %scratch)
          call void @llvm.aarch64.set.fpcr(i64 %before)
          ret void
        }""",
}
_SIGNATURE = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64, ctypes.c_void_p)
OPTIMISATION = 2  # the level of LLVM's code generator


class Target(NamedTuple):
    triple: str
    processor: str
    features: str

    @property
    def architecture(self) -> str:
        return self.triple.partition("-")[0].replace("arm64", "aarch64")

    @property
    def vectors(self) -> Vectors:
        has = self.features.split(",")
        if "+avx512vl" in has:
            # Before Sapphire Rapids, Intel's microcode slows gathers; AMD's are slow too.
            return Vectors(16, 32, gathers="+avx512fp16" in has, masks=True)
        if "+avx" in has:
            return Vectors(8, 16)
        return Vectors(4, 32 if self.architecture == "aarch64" else 16)


@functools.cache
def llvm_binding() -> Any:
    import llvmlite.binding as llvm

    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    return llvm


@functools.cache
def host() -> Target:
    llvm = llvm_binding()
    features = llvm.get_host_cpu_features().flatten()
    target = Target(llvm.get_process_triple(), llvm.get_host_cpu_name(), features)
    if os.name != "posix" or target.architecture not in _ENTRY:
        raise Unsupported(
            f"the kernel has no target for {platform.system()} on {platform.machine()}"
        )
    return target


def machine_code(work: str, target: Target) -> bytes:
    """An object file whose `entry` calls the function `work`."""
    llvm = llvm_binding()
    # Some processors' defaults would split 512-bit vectors in two.
    features = target.features + ",-prefer-256-bit" * (target.architecture == "x86_64")
    # The loader may put code and constants any distance apart, which needs the JIT's code model.
    machine = llvm.Target.from_triple(target.triple).create_target_machine(
        target.processor, features, OPTIMISATION, "default", "jitdefault", jit=True
    )
    module = llvm.parse_assembly(work + _ENTRY[target.architecture], llvm.create_context())
    module.triple, module.data_layout = target.triple, str(machine.target_data)
    module.verify()
    # The renderer has done the hoisting, tiling and unrolling, so little is left to tidy.
    passes = llvm.create_new_module_pass_manager()
    passes.add_instruction_combine_pass()
    passes.add_simplify_cfg_pass()
    passes.run(module, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options()))
    return machine.emit_object(module)


def settings(target: Target) -> tuple[Any, ...]:
    """What machine code depends on, besides its program and this package."""
    return target, target.vectors, OPTIMISATION, llvm_binding().llvm_version_info


def load(code: bytes) -> Callable[[int, int, int], None]:
    """Load an object file until the returned function is dropped. Calls release the GIL."""
    llvm = llvm_binding()
    llvm.check_jit_execution()
    machine = llvm.Target.from_triple(host().triple).create_target_machine()
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), machine)
    engine.add_object_file(llvm.ObjectFileRef.from_data(code))
    engine.finalize_object()
    function = _SIGNATURE(address := engine.get_function_address("entry"))
    function.address, function.owners = address, (engine, code)  # type: ignore[attr-defined]
    return function


def with_arguments(function: Any, addresses: int, n: int, scratch: int) -> Callable[[], None]:
    """Bind the arguments once, since ctypes takes longer to convert them than an agent's step.

    The caller must keep a reference to `function`.
    """
    pointer = ctypes.c_void_p.from_param
    untyped = ctypes.CFUNCTYPE(None)(function.address)
    given = pointer(addresses), ctypes.c_int64.from_param(n), pointer(scratch)
    return functools.partial(untyped, *given)
