"""Spreading trials over devices, in blocks and with XLA's options for each kind of device."""

from __future__ import annotations

import contextlib
import functools
import platform
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from cbwk_jax.core.keys import keys_as_words, words_as_keys
from cbwk_jax.core.machine import device_memory, usable_cores
from cbwk_jax.runners.host import in_threads, is_tracing

# A round is many tiny products. XLA's defaults suit large ones: they hand each to a library
# and a pool of threads, which costs more than the arithmetic. Measured on x86-64 only.
_FOR_TINY_PRODUCTS: dict[str, Any] = {
    "xla_cpu_experimental_ynn_fusion_type": "",
    "xla_cpu_multi_thread_eigen": False,
}
# Autotuning picks kernels by timing, so results would differ between processes. Without it, Triton
# has no kernel for the smallest products, so cuBLAS does them all.
_FOR_THE_SAME_BITS = {"xla_gpu_autotune_level": 0, "xla_gpu_enable_triton_gemm": False}
_AXIS = "trials"
# The bytes that a block should touch on a CPU, and a block's fewest and most trials on a CPU and on
# a GPU. cuBLAS may refuse a batch of 2¹⁶.
CORE_CACHE, _CPU_BLOCK, _GPU_BLOCK = 2**20, (8, 128), (1, 2**15)
_UNREPORTED_CARD = 2**34  # bytes assumed for a GPU that does not report its memory


@functools.cache
def compiler_options(device: Any) -> dict[str, Any] | None:
    """XLA's options for this device, or None for its defaults. No global setting changes."""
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


def use_all_cores() -> int:
    """Give JAX one CPU device per core, and return how many.

    Only a scan inside your own `jit` or `vmap` needs it to use every core. Call this before any
    JAX computation; it is harmless with a GPU, and when called again.
    """
    cores = usable_cores()
    try:
        jax.config.update("jax_num_cpu_devices", cores)
    except RuntimeError:
        raise RuntimeError(
            "use_all_cores() must come before the first JAX computation; "
            "restart Python and call it right after the imports"
        ) from None
    return cores


def is_debugging() -> bool:
    return jax.config.values["jax_disable_jit"] or jax.debug_nans.value or jax.debug_infs.value


def choose_devices(devices: Sequence[Any] | None, n_trials: int, *inputs: Any) -> tuple[Any, ...]:
    """By default a lone CPU is listed once for each core, unless JAX is tracing these `inputs`."""
    chosen = tuple(jax.devices() if devices is None else devices)
    is_lone_cpu = devices is None and len(chosen) == 1 and on_cpu(chosen)
    if is_lone_cpu and not is_tracing(inputs) and not is_debugging():
        chosen *= usable_cores()
    if not chosen or not all(isinstance(device, jax.Device) for device in chosen):
        raise ValueError(f"devices must be some of jax.devices(), got {devices!r}")
    # Across processes, every one of them has to take part.
    return chosen if spans_processes(chosen) else chosen[:n_trials]


def on_cpu(devices: Sequence[Any]) -> bool:
    return devices[0].platform == "cpu"


def spans_processes(devices: Sequence[Any]) -> bool:
    return len({device.process_index for device in devices}) > 1


def _power_of_two(n: int) -> int:
    return 1 << (max(n, 1).bit_length() - 1)


def card_room(devices: Sequence[Any]) -> int:
    """A quarter of the fullest GPU's free bytes, rounded down so that recompiling is rare.

    All processes must get the same number, so with several it ignores the memory in use.
    """
    reports = (device_memory(d) for d in devices if d.process_index == jax.process_index())
    free = (report[not spans_processes(devices)] for report in reports if report)
    return _power_of_two(min(free, default=_UNREPORTED_CARD) // 4)


def largest_block(bytes_per_trial: int, devices: Sequence[Any]) -> int:
    """As many trials as fit a core's cache, or fill a GPU."""
    room = CORE_CACHE if on_cpu(devices) else card_room(devices)
    fewest, most = _CPU_BLOCK if on_cpu(devices) else _GPU_BLOCK
    return min(max(_power_of_two(room // bytes_per_trial), fewest), most)


def spread(
    work: Callable[..., Any],
    inputs: Any,
    options: Any,
    n_trials: int,
    devices: tuple[Any, ...],
) -> Any:
    """Run `work(inputs, positions, options)` on each device's share of `range(n_trials)`.

    Results have trials on axis 2, padded to fill the devices. They are NumPy arrays, unless
    the caller is tracing.
    """
    inputs = keys_as_words(inputs)
    positions = np.arange(-(-n_trials // len(devices)) * len(devices), dtype=np.int32)
    if is_tracing(inputs):
        return _jitted(None)(inputs, positions, work, options, devices)
    if len({*devices}) < len(devices):
        return _in_threads(inputs, np.split(positions, len(devices)), work, options, devices[0])
    inputs = _replicate((inputs, positions), devices)
    results = _jitted(devices[0])(*inputs, work, options, devices)
    # Collect only once all are done: a CPU device aborts if it waits long in a collective.
    if spans_processes(devices):
        return multihost_utils.process_allgather(jax.block_until_ready(results), tiled=True)
    return jax.device_get(results)


def _in_threads(inputs: Any, shares: list[np.ndarray], work: Any, options: Any, cpu: Any) -> Any:
    """One thread for each share. A CPU device runs the programs of different threads at once."""
    (inputs, placed), x64 = _replicate((inputs, shares), [cpu]), jax.enable_x64.value
    compiled = _jitted(cpu).lower(inputs, placed[0], work, options, (cpu,)).compile()
    results = [None] * len(shares)

    def play(i: int) -> None:
        with jax.enable_x64(x64):
            results[i] = jax.device_get(compiled(inputs, placed[i]))

    in_threads(lambda _: play, range(len(shares)), len(shares))
    return jax.tree.map(lambda *parts: np.concatenate(parts, axis=2), *results)


@functools.cache
def _jitted(device: Any) -> Any:
    """Only the outermost `jit` may set compiler options, so a traced call names no device."""
    options = device and compiler_options(device)
    return jax.jit(_spread, static_argnums=(2, 3, 4), compiler_options=options)


def _spread(
    inputs: Any,
    positions: jax.Array,
    work: Callable[..., Any],
    options: Any,
    devices: tuple[Any, ...],
) -> Any:
    def share(inputs: Any, positions: jax.Array) -> Any:
        with jax.default_matmul_precision("highest"):  # a GPU would round products to TF32
            return work(words_as_keys(inputs), positions, options)

    if len(devices) > 1:
        share = jax.shard_map(
            share,
            mesh=Mesh(np.array(devices), (_AXIS,)),
            in_specs=(PartitionSpec(), PartitionSpec(_AXIS)),
            out_specs=PartitionSpec(None, None, _AXIS),
            check_vma=False,
        )
    return share(inputs, positions)


def _replicate(tree: Any, devices: Sequence[Any]) -> Any:
    everywhere = NamedSharding(Mesh(np.array(devices), (_AXIS,)), PartitionSpec())
    if not on_cpu(devices) and not spans_processes(devices):
        return jax.device_put(tree, everywhere)

    def place(leaf: Any) -> jax.Array:
        # From a view on the host, CPU devices share one copy of a large table.
        host = np.asarray(leaf, jnp.result_type(leaf))
        return jax.make_array_from_callback(host.shape, everywhere, lambda _: host)

    return jax.tree.map(place, tree)
