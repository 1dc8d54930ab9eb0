"""XLA's options for this package's own programs. They change no global setting."""

from __future__ import annotations

import contextlib
import functools
import platform
from typing import Any

import jax

# A round is many tiny products. XLA's defaults suit large ones: they hand each to a library
# and a pool of threads, which costs more than the arithmetic. Measured on x86-64 only.
_FOR_TINY_PRODUCTS: dict[str, Any] = {
    "xla_cpu_experimental_ynn_fusion_type": "",
    "xla_cpu_multi_thread_eigen": False,
}
# Autotuning picks kernels by timing, so results would differ between processes. Without it, Triton
# has no kernel for the smallest products, so cuBLAS does them all.
_FOR_THE_SAME_BITS = {"xla_gpu_autotune_level": 0, "xla_gpu_enable_triton_gemm": False}


@functools.cache
def compiler_options(device: Any) -> dict[str, Any] | None:
    """The options for this device, or None where XLA's defaults should stand."""
    if device.platform == "gpu":
        return _known(_FOR_THE_SAME_BITS)
    if device.platform != "cpu" or platform.machine().lower() not in ("x86_64", "amd64"):
        return None
    return _known(_FOR_TINY_PRODUCTS)


@functools.cache
def quick_options() -> dict[str, Any] | None:
    """Options that compile quickly, for a program that runs only a few times."""
    return _known({"xla_backend_optimization_level": 0, "xla_cpu_use_fusion_emitters": False})


def _known(options: dict[str, Any]) -> dict[str, Any] | None:
    """The options that this XLA accepts. It renames them at times, which must not fail a run."""
    nothing, known = jax.jit(lambda: 0).lower(), {}
    for name, value in options.items():
        with contextlib.suppress(jax.errors.JaxRuntimeError):
            nothing.compile({name: value})
            known[name] = value
    return known or None
