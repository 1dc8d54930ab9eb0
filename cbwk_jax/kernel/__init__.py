"""A compiler from a jaxpr to native code that runs many lanes at once. See docs/kernel.md."""

from cbwk_jax.kernel.gpu.launch import GpuKernel, GpuProgram
from cbwk_jax.kernel.graph import KernelFault, Refused, Unsupported
from cbwk_jax.kernel.program import KernelCall, Program

__all__ = [
    "KernelCall",
    "GpuKernel",
    "GpuProgram",
    "KernelFault",
    "Program",
    "Refused",
    "Unsupported",
]
