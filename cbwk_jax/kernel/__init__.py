"""A compiler from a jaxpr to native code that computes many runs, or *lanes*, at once.

See docs/reference/kernel.md, and docs/reference/gpu.md for GPUs.
"""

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
