"""Spreading trials over devices, and cutting each device's share into blocks."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from cbwk_jax.core.machine import device_memory, usable_cores
from cbwk_jax.engine.compiling import compiler_options
from cbwk_jax.engine.host import is_tracing

AXIS = "trials"
# The bytes that a block should touch on a CPU, and its fewest and most trials on each device.
# cuBLAS may refuse a batch of 2¹⁶.
_CORE_CACHE, _CPU_BLOCK, _GPU_BLOCK = 2**20, (8, 128), (1, 2**15)
_UNREPORTED_CARD = 2**34


def use_all_cores() -> int:
    """Give JAX one CPU device per core, and return how many.

    The kernel needs no such line; the scan uses further cores poorly without it. Call this
    before any JAX computation; it is harmless with a GPU, and when called again.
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


def choose_devices(devices: Sequence[Any] | None, n_trials: int) -> tuple[Any, ...]:
    chosen = tuple(jax.devices() if devices is None else devices)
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
    """A quarter of the least free memory, rounded down so that few changes in it compile anew.

    Processes must agree on it, so across them it leaves out what is in use.
    """
    reports = (device_memory(d) for d in devices if d.process_index == jax.process_index())
    free = (report[not spans_processes(devices)] for report in reports if report)
    return _power_of_two(min(free, default=_UNREPORTED_CARD) // 4)


def largest_block(bytes_per_trial: int, devices: Sequence[Any]) -> int:
    """As many trials as fit a core's cache, or fill a GPU."""
    room = _CORE_CACHE if on_cpu(devices) else card_room(devices)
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
    if is_tracing(inputs):
        return _jitted(None)(inputs, work, options, n_trials, devices)
    results = _jitted(devices[0])(_replicate(inputs, devices), work, options, n_trials, devices)
    # Collect only once all are done: a CPU device aborts if it waits long in a collective.
    if spans_processes(devices):
        return multihost_utils.process_allgather(jax.block_until_ready(results), tiled=True)
    return jax.device_get(results)


@functools.cache
def _jitted(device: Any) -> Callable[..., Any]:
    """Only the outermost `jit` may set compiler options, so a traced call names no device."""
    options = device and compiler_options(device)
    return jax.jit(_spread, static_argnums=(1, 2, 3, 4), compiler_options=options)


def _spread(
    inputs: Any,
    work: Callable[..., Any],
    options: Any,
    n_trials: int,
    devices: tuple[Any, ...],
) -> Any:
    def share(inputs: Any, positions: jax.Array) -> Any:
        with jax.default_matmul_precision("highest"):  # a GPU would round products to TF32
            return work(inputs, positions, options)

    if len(devices) > 1:
        share = jax.shard_map(
            share,
            mesh=Mesh(np.array(devices), (AXIS,)),
            in_specs=(PartitionSpec(), PartitionSpec(AXIS)),
            out_specs=PartitionSpec(None, None, AXIS),
            check_vma=False,
        )
    return share(inputs, jnp.arange(-(-n_trials // len(devices)) * len(devices), dtype=jnp.int32))


def _replicate(tree: Any, devices: Sequence[Any]) -> Any:
    everywhere = NamedSharding(Mesh(np.array(devices), (AXIS,)), PartitionSpec())
    if not on_cpu(devices) and not spans_processes(devices):
        return jax.device_put(tree, everywhere)

    def place(leaf: Any) -> jax.Array:
        # From a view on the host, CPU devices share one copy of a large table.
        host = np.asarray(leaf, jnp.result_type(leaf))
        return jax.make_array_from_callback(host.shape, everywhere, lambda _: host)

    return jax.tree.map(place, tree)
